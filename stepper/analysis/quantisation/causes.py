"""Why a layer is noisy, and what is wrong with one that rounding does not explain."""

from __future__ import annotations

from contextlib import suppress
from itertools import product

import numpy as np

from stepper.analysis.diff.bodies import Unrolled
from stepper.analysis.diff.comparison import Comparison
from stepper.analysis.diff.layouts import closest_layout
from stepper.analysis.diff.weights import constants_of, own_name, shown
from stepper.analysis.quantisation.counterparts import nodes_between
from stepper.analysis.quantisation.grids import Grid
from stepper.analysis.quantisation.layers import Layers
from stepper.analysis.quantisation.ranking import Ranked
from stepper.analysis.quantisation.step import Step
from stepper.analysis.quantisation.steps import Steps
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


def rounding_cause(steps: Steps, ranked: Ranked) -> str:
    """The rounding that makes most of a layer's noise."""
    layer, noise, row = ranked
    if row["weight_share"] > row["activation_share"]:
        weight = max(layer.step.weights, key=lambda tensor: np.size(steps.stored(tensor)))
        coded = steps.codes.weights[weight]
        kind = f"{coded.bits} bits" if coded.bits else np.asarray(steps.value(weight)).dtype.name
        return f"its weight {weight.name} is rounded to {kind}"
    is_result = layer.end in steps.codes.written and noise.of_activations >= 2 * noise.of_inputs
    grids = {t: steps.grid_of(t) for t in ([layer.end] if is_result else layer.rounded.values())}
    known = {tensor: grid for tensor, grid in grids.items() if grid is not None}
    if not known:
        return "it rounds its activations"
    sizes = {t: np.abs(steps.real(t)).mean(dtype=float) or 1e-30 for t in known}
    tensor = max(known, key=lambda t: known[t].scale.max() / sizes[t])
    grid, what = known[tensor], "its result" if is_result else "its input"
    right = steps.right_value(tensor)
    span = f"{what} runs from {right.min():.3g} to {right.max():.3g}"
    if row["clipped_share"] > 0.5 and np.abs(grid.clipped(right) - right).max() > grid.scale.max():
        least, greatest = grid.bounds
        return f"{span}, and is clipped to between {least.min():z.3g} and {greatest.max():.3g}"
    spacing = f"in steps of {grid.scale.max():.3g}"
    if is_result and tensor is not layer.step.end:
        return f"its result is rounded {spacing} by {tensor.node.name}"
    return f"{span}, {spacing}"


def fault_cause(layers: Layers, step: Step) -> str | None:
    """What differs between a step and the reference's, if the evidence shows it."""
    if wiring := _other_inputs(layers.steps, step):
        return wiring
    if not step.rounds:
        return _as_diff_finds_it(layers.steps, step)
    return (
        misread_codes(layers.steps, step)
        or _other_op(layers, step)
        or _other_attribute(layers, step)
        or _other_weight(layers, step)
    )


def _other_inputs(steps: Steps, step: Step) -> str | None:
    """An input that has the value of a tensor which does not lead to this one in the reference."""
    reference, end = steps.reference, steps.pairs[step.end].tensor
    behind = upstream([end])
    for tensor in step.inputs:
        theirs = steps.pairs[tensor].tensor
        if not any(equal.node in behind for equal in reference.equals(theirs)):
            value = f"the value of the reference's {theirs.name}"
            return f"it takes {tensor.name}, which has {value}, and that does not lead here"
    return None


def _as_diff_finds_it(steps: Steps, step: Step) -> str | None:
    reference, theirs = steps.reference, steps.pairs[step.end].tensor
    nodes = nodes_between(reference, [steps.pairs[t].tensor for t in step.inputs], theirs)
    with suppress(StepperError):
        expected = Unrolled(reference, nodes or [theirs.node], [theirs], None).call
        actual = Unrolled(steps, step.nodes, [step.end], None).call
        return Comparison(expected, actual, Limits()).report.cause
    return None


def misread_codes(steps: Steps, step: Step) -> str | None:
    """Codes that a node takes with another scale or zero point than they were written with."""
    ops = filter(None, map(steps.codes.ops.get, step.nodes))
    for coded in (coded for op in ops for coded in op.takes):
        if (written := steps.grid_of(coded.codes)) is None:
            continue
        read = steps.codes.grid(steps.run.root, coded)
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


def _other_op(layers: Layers, step: Step) -> str | None:
    codes, theirs = layers.steps.codes, layers.steps.their_nodes(step)
    word = codes.word(step.core)
    is_unlike = len(step.parts) == len(theirs) == 1 and not {word, theirs[0].word} <= _PRODUCTS
    if is_unlike and not step.is_conversion and word != theirs[0].word:
        return f"it is {step.core.op} where the reference has {theirs[0].op}"
    return None


def _other_attribute(layers: Layers, step: Step) -> str | None:
    steps, ours, theirs = layers.steps, step.core, layers.their_core(step)
    mine, right = settings_of(ours), settings_of(theirs)
    names = [*mine | right] if ours.op == theirs.op else [name for name in mine if name in right]
    for name in names if steps.codes.word(ours) == theirs.word else ():
        if (actual := shown(mine.get(name))) != (expected := shown(right.get(name))):
            return f"its attribute {own_name(ours, name)} is {actual}, not {expected}"
    return None


def _other_weight(layers: Layers, step: Step) -> str | None:
    steps, nodes = layers.steps, layers.steps.their_nodes(step)
    # A batch norm that is folded in changes a weight all over, and rightly so.
    if any(node.word in ("batch_norm", "mul") for node in nodes[1:]):
        return None
    theirs = [c for c in constants_of(steps.reference, nodes) if is_float(c.array.dtype)]
    for weight, right in product(step.weights, theirs):
        grid, codes = _grid_of_weight(steps, step, weight), np.asarray(steps.value(weight))
        if grid is None or not right.is_weight or codes.size != right.array.size:
            continue
        real = grid.decode(codes)
        expected = closest_layout(right.array, real)
        if expected.shape == real.shape and (text := _offset(grid, real, expected)):
            return f"the weight {weight.name} is {text} from the reference's {right.name}"
        is_alike = right.array.shape == real.shape and _takes_alike(steps, step, weight, right.node)
        if is_alike and _offset(grid, real, right.array):
            return f"the weight {weight.name} is the reference's {right.name}, transposed"
    return None


def _takes_alike(steps: Steps, step: Step, weight: Tensor, theirs: Node) -> bool:
    """Whether a step's weight must have the layout that it has in the reference's node."""
    is_same_format = type(steps.backend) is type(steps.reference.backend)
    is_same_op = steps.codes.word(step.core) == theirs.word and theirs.word in ("conv", "matmul")
    # As it is stored, or as real values.
    taken = (t.node.inputs[0] if steps.codes.is_conversion(t.node) else t for t in step.core.inputs)
    return is_same_format and is_same_op and weight in taken


def _grid_of_weight(steps: Steps, step: Step, weight: Tensor) -> Grid | None:
    coded = steps.codes.weights[weight]._replace(codes=weight)
    if coded.bits or is_float(np.asarray(steps.value(weight)).dtype):
        return None
    op = steps.codes.ops.get(step.core)
    if op is not None and coded in op.takes[2:] and coded.scale is None:
        # A bias is added to sums of products, and has their scale.
        first, second = (steps.codes.grid(steps.run.root, each) for each in op.takes[:2])
        return Grid((first.scale * second.scale).ravel(), np.zeros(()), np.dtype(np.int32))
    if coded.scale is None:
        # An integer product is scaled afterwards, by the input's scale times the weight's.
        factors = [t for node in step.nodes if node.word == "mul" for t in node.inputs]
        scales = [t for f in factors if f in steps.codes.settled for t in f.node.inputs]
        of_inputs = {steps.codes.written[t].scale for t in step.inputs if t in steps.codes.written}
        stored = [scale for scale in scales if not scale.node.inputs and scale not in of_inputs]
        if len(stored) != 1 or weight not in step.core.inputs[:2]:
            return None
        coded = coded._replace(scale=stored[0])
    with suppress(ValueError, IndexError):
        grid = steps.codes.grid(steps.run.root, coded)
        # The scales may be for the weight in another layout.
        grid.decode(np.asarray(steps.value(weight)))
        return grid
    return None


def _offset(grid: Grid, real: Array, expected: Array) -> str | None:
    """How far a weight is off, in words, if that is further than rounding."""
    errors = (real - expected) / grid.scale
    shift, spread = float(np.median(errors)), float(np.sqrt(np.mean(np.square(errors))))
    if not spread > _MOST_STEPS:
        return None
    if errors.size > 8 and np.abs(errors - shift).max() <= 1:
        return f"shifted by {round(shift)} steps, as a wrong zero point would do,"
    return f"{spread:.3g} steps away, on average,"
