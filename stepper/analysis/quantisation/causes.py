"""Why a layer is noisy, and what is wrong with one that rounding does not explain."""

from __future__ import annotations

from contextlib import suppress
from itertools import product

import numpy as np

from stepper.analysis.diff.bodies import Unrolled
from stepper.analysis.diff.comparison import Comparison
from stepper.analysis.diff.layouts import closest_layout
from stepper.analysis.diff.weights import constants_of, own_name, shown
from stepper.analysis.quantisation.codes import QuantGrid
from stepper.analysis.quantisation.layers import Layers, RankedLayer
from stepper.analysis.quantisation.match import Segments
from stepper.analysis.quantisation.segments import Segment, nodes_between
from stepper.analysis.tolerance import Limits
from stepper.closure import upstream
from stepper.engine.traits import settings_of
from stepper.errors import StepperError
from stepper.graph import Node, Tensor
from stepper.values.dtypes import Array, is_float

# Ops that differ only in how they take their operands.
_PRODUCTS = {"gemm", "linear", "matmul"}
# Rounding leaves a weight half a step off at most. Methods that adjust weights go a little further.
_MOST_STEPS = 0.9


def rounding_cause(segments: Segments, ranked: RankedLayer) -> str:
    """In words, which rounding makes most of a layer's noise: a weight's, an input's or its own."""
    layer, noise, row = ranked
    if row["weight_share"] > row["activation_share"]:
        weight = max(layer.segment.weights, key=lambda tensor: np.size(segments.stored(tensor)))
        coded = segments.codes.weights[weight]
        kind = f"{coded.bits} bits" if coded.bits else np.asarray(segments.value(weight)).dtype.name
        return f"its weight {weight.name} is rounded to {kind}"
    is_result = layer.end in segments.codes.written and noise.of_activations >= 2 * noise.of_inputs
    grids = {t: segments.grid_of(t) for t in ([layer.end] if is_result else layer.rounded.values())}
    known = {tensor: grid for tensor, grid in grids.items() if grid is not None}
    if not known:
        return "it rounds its activations"
    sizes = {t: np.abs(segments.real(t)).mean(dtype=float) or 1e-30 for t in known}
    tensor = max(known, key=lambda t: known[t].scale.max() / sizes[t])
    grid, what = known[tensor], "its result" if is_result else "its input"
    right = segments.reference_value(tensor)
    span = f"{what} runs from {right.min():.3g} to {right.max():.3g}"
    if row["clipped_share"] > 0.5 and np.abs(grid.clipped(right) - right).max() > grid.scale.max():
        least, greatest = grid.bounds
        return f"{span}, and is clipped to between {least.min():z.3g} and {greatest.max():.3g}"
    spacing = f"in steps of {grid.scale.max():.3g}"
    if is_result and tensor is not layer.segment.end:
        return f"its result is rounded {spacing} by {tensor.node.name}"
    return f"{span}, {spacing}"


def fault_cause(layers: Layers, segment: Segment) -> str | None:
    """In words, how a faulty segment differs from the reference, if the evidence shows that."""
    if wiring := _other_inputs(layers.segments, segment):
        return wiring
    if not segment.rounds:
        return _as_diff_finds_it(layers.segments, segment)
    return (
        misread_codes(layers.segments, segment)
        or _other_op(layers, segment)
        or _other_attribute(layers, segment)
        or _other_weight(layers, segment)
    )


def _other_inputs(segments: Segments, segment: Segment) -> str | None:
    """Describes an input that the reference's nodes do not take, if the segment has one."""
    reference, end = segments.reference, segments.matches[segment.end].theirs
    behind = upstream([end])
    for tensor in segment.inputs:
        theirs = segments.matches[tensor].theirs
        if not any(equal.node in behind for equal in reference.equals(theirs)):
            value = f"the value of the reference's {theirs.name}"
            return f"it takes {tensor.name}, which has {value}, and that does not lead here"
    return None


def _as_diff_finds_it(segments: Segments, segment: Segment) -> str | None:
    """The cause that a plain `diff` gives for a segment in which nothing is quantised."""
    reference, theirs = segments.reference, segments.matches[segment.end].theirs
    nodes = nodes_between(reference, [segments.matches[t].theirs for t in segment.inputs], theirs)
    with suppress(StepperError):
        expected = Unrolled(reference, nodes or [theirs.node], [theirs], None).call
        actual = Unrolled(segments, segment.nodes, [segment.end], None).call
        return Comparison(expected, actual, Limits()).report.cause
    return None


def misread_codes(segments: Segments, segment: Segment) -> str | None:
    """Describes any codes that are read with another scale or zero point than they were written."""
    ops = filter(None, map(segments.codes.ops.get, segment.nodes))
    for coded in (coded for op in ops for coded in op.takes):
        if (written := segments.grid_of(coded.codes)) is None:
            continue
        read = segments.codes.grid(segments.run.root, coded)
        parts = {"zero point": (read.zero_point, written.zero_point)}
        if coded.scale is not None:
            parts["scale"] = read.scale, written.scale
        for name, (used, right) in parts.items():
            if used.size == right.size == 1 and not np.isclose(used, right, 1e-3, 0):
                return (
                    f"it reads {coded.codes.name} with the {name} {used.item():.6g}, "
                    f"but that was written with {right.item():.6g}"
                )
    return None


def _other_op(layers: Layers, segment: Segment) -> str | None:
    codes, theirs = layers.segments.codes, layers.segments.their_nodes(segment)
    word = codes.op_kind(segment.core)
    is_unlike = (
        len(segment.parts) == len(theirs) == 1 and not {word, theirs[0].op_kind} <= _PRODUCTS
    )
    if is_unlike and not segment.is_conversion and word != theirs[0].op_kind:
        return f"it is {segment.core.op} where the reference has {theirs[0].op}"
    return None


def _other_attribute(layers: Layers, segment: Segment) -> str | None:
    segments, ours, theirs = layers.segments, segment.core, layers.their_core(segment)
    mine, right = settings_of(ours), settings_of(theirs)
    names = [*mine | right] if ours.op == theirs.op else [name for name in mine if name in right]
    for name in names if segments.codes.op_kind(ours) == theirs.op_kind else ():
        if (actual := shown(mine.get(name))) != (expected := shown(right.get(name))):
            return f"its attribute {own_name(ours, name)} is {actual}, not {expected}"
    return None


def _other_weight(layers: Layers, segment: Segment) -> str | None:
    segments, nodes = layers.segments, layers.segments.their_nodes(segment)
    # A batch norm that is folded in changes a weight all over, and rightly so.
    if any(node.op_kind in ("batch_norm", "mul") for node in nodes[1:]):
        return None
    theirs = [c for c in constants_of(segments.reference, nodes) if is_float(c.array.dtype)]
    for weight, right in product(segment.weights, theirs):
        grid, codes = _grid_of_weight(segments, segment, weight), np.asarray(segments.value(weight))
        if grid is None or not right.is_weight or codes.size != right.array.size:
            continue
        real = grid.decode(codes)
        expected = closest_layout(right.array, real)
        if expected.shape == real.shape and (text := _offset(grid, real, expected)):
            return f"the weight {weight.name} is {text} from the reference's {right.name}"
        is_alike = right.array.shape == real.shape and _takes_alike(
            segments, segment, weight, right.node
        )
        if is_alike and _offset(grid, real, right.array):
            return f"the weight {weight.name} is the reference's {right.name}, transposed"
    return None


def _takes_alike(segments: Segments, segment: Segment, weight: Tensor, theirs: Node) -> bool:
    """Whether a segment's weight must have the layout that it has in the reference's node."""
    is_same_format = type(segments.backend) is type(segments.reference.backend)
    is_same_op = segments.codes.op_kind(segment.core) == theirs.op_kind and theirs.op_kind in (
        "conv",
        "matmul",
    )
    # As it is stored, or as real values.
    taken = (
        t.node.inputs[0] if segments.codes.is_conversion(t.node) else t for t in segment.core.inputs
    )
    return is_same_format and is_same_op and weight in taken


def _grid_of_weight(segments: Segments, segment: Segment, weight: Tensor) -> QuantGrid | None:
    coded = segments.codes.weights[weight]._replace(codes=weight)
    if coded.bits or is_float(np.asarray(segments.value(weight)).dtype):
        return None
    op = segments.codes.ops.get(segment.core)
    if op is not None and coded in op.takes[2:] and coded.scale is None:
        # A bias is added to sums of products, and has their scale.
        first, second = (segments.codes.grid(segments.run.root, each) for each in op.takes[:2])
        return QuantGrid((first.scale * second.scale).ravel(), np.zeros(()), np.dtype(np.int32))
    if coded.scale is None:
        # An integer product is scaled afterwards, by the input's scale times the weight's.
        factors = [t for node in segment.nodes if node.op_kind == "mul" for t in node.inputs]
        scales = [t for f in factors if f in segments.codes.static for t in f.node.inputs]
        of_inputs = {
            segments.codes.written[t].scale for t in segment.inputs if t in segments.codes.written
        }
        stored = [scale for scale in scales if not scale.node.inputs and scale not in of_inputs]
        if len(stored) != 1 or weight not in segment.core.inputs[:2]:
            return None
        coded = coded._replace(scale=stored[0])
    with suppress(ValueError, IndexError):
        grid = segments.codes.grid(segments.run.root, coded)
        # The scales may be for the weight in another layout.
        grid.decode(np.asarray(segments.value(weight)))
        return grid
    return None


def _offset(grid: QuantGrid, real: Array, expected: Array) -> str | None:
    """How far a weight is off, in words, if that is further than rounding."""
    errors = (real - expected) / grid.scale
    shift, spread = float(np.median(errors)), float(np.sqrt(np.mean(np.square(errors))))
    if not spread > _MOST_STEPS:
        return None
    if errors.size > 8 and np.abs(errors - shift).max() <= 1:
        return f"shifted by {round(shift)} steps, as a wrong zero point would do,"
    return f"{spread:.3g} steps away, on average,"
