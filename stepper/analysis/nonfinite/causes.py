"""Puts a fault into words: an origin's first bad element and why, or an index out of range."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stepper.analysis.nonfinite.origins import (
    argument_tensors,
    first_place,
    holds,
    in_float64,
    made_here,
    nan_attributes,
    operands_for,
    result_tensors,
)
from stepper.analysis.nonfinite.overflows import HiddenOverflow, hidden_overflow
from stepper.analysis.report import Report, Site, called, report_error
from stepper.analysis.statistics import chunks
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import settings_of, traits_of
from stepper.errors import OpError
from stepper.graph import Node, Role, Tensor, Value
from stepper.sources import SourceLine
from stepper.values.arrays import all_finite, arrays_in, describe
from stepper.values.dtypes import Array, float_info, is_float, is_integer, is_text, widened

WHOLLY_MASKED = "is wholly masked: every element is -Inf"


def explain(run: Run, site: Site, *, infinite: bool = False, path: Sequence[str] = ()) -> Report:
    """Run as far as the site once more, and say what it does there. `path` leads on to a result."""
    node, to_numpy = site.node, run.backend.to_numpy
    injected = run.context.overrides.get(site.path, {})
    for tensor in filter(injected.__contains__, node.outputs):
        report = _held(site, tensor, to_numpy(injected[tensor]), "injected value", infinite, path)
        if report is not None:
            return report
    found: list[Report] = []

    def look(frame: Frame, ran: Node) -> bool:
        if ran is not node or frame.path != site.path:
            return False
        results = [*map(to_numpy, frame.results(node))]
        if node in frame.schedule.idle or node.role is not Role.OP or infinite:
            what = "feed" if node in frame.schedule.idle else _SOURCES.get(node.role, "output")
            if node.role is Role.CONSTANT and np.shape(results[0]) == ():
                what = "constant"
            held = zip(node.outputs, results, strict=False)
            reports = (_held(site, t, v, what, infinite, path) for t, v in held)
            found.extend(report for report in reports if report is not None)
            return True
        if (overflow := hidden_overflow(frame, node)) is not None:
            found.append(_overflowed(site, overflow))
            return True
        slot, masks = min(made_here(frame, node).items())
        array, mask = next(
            p for p in zip(arrays_in(results[slot]), masks, strict=True) if p[1].any()
        )
        arguments = zip(argument_tensors(node), frame.arguments(node), strict=True)
        inputs = {
            t: to_numpy(v) for t, v in operands_for(node, slot, [*arguments]) if t is not None
        }
        index = first_place(mask)
        report = _made(site, result_tensors(node)[slot], array, index, inputs)
        if outside := index_out_of_range(frame, node):
            # Some look-ups give a NaN for it, where others fail.
            report.cause = outside[-1]
        elif not report.cause and _is_too_big(frame, node, slot, array, index):
            report.cause = f"overflows {array.dtype.name}"
        found.append(report)
        return True

    with suppress(OpError):
        # An origin that only `why` reaches may lie outside what the fetches need.
        run.trial(muted=True).advance(look, site.outermost)
    return found[0]


_MOST_INPUTS = 5
_SOURCES = {Role.CONSTANT: "weight", Role.VARIABLE: "variable"}


def _is_too_big(frame: Frame, node: Node, slot: int, array: Array, index: tuple[int, ...]) -> bool:
    """Whether float64 gives a number for this element, and one that its own dtype cannot hold."""
    wide = in_float64(frame.context.backend, node, frame.arguments(node), {})[slot : slot + 1]
    largest = float(float_info(array.dtype).max)
    return any(
        true.shape == array.shape and largest < abs(widened(true)[index]) < np.inf
        for true in arrays_in(wide)
    )


def _overflowed(site: Site, overflow: HiddenOverflow) -> Report:
    summary = f"Node {called(site.node)} overflows, and gives a wrong number in place of an Inf."
    report = Report.at(site, "inf", summary, site.node.outputs[0])
    report.index, report.cause = list(first_place(overflow.places)), overflow.cause
    return report


def _held(
    site: Site, tensor: Tensor, value: Value, what: str, infinite: bool, path: Sequence[str]
) -> Report | None:
    for array in arrays_in(value):
        if is_float(array.dtype) and (mask := (np.isinf if infinite else np.isnan)(array)).any():
            word = "Inf" if infinite else "NaN"
            summary = f"{word} comes from {called(site.node)}."
            report = Report.at(site, "inf" if infinite else "nan", summary, tensor)
            count = f"{np.count_nonzero(mask):,} of {mask.size:,} elements"
            report.cause = f"the {what} {tensor.name} holds {word} in {count}"
            if site.node.role is Role.CONSTANT and not infinite:
                report.cause = traits_of(site.node).nan or report.cause
            report.index = list(first_place(mask))
            if report.source is None and (line := _first_use(tensor, path)) is not None:
                report.source, report.cause = str(line), f"{report.cause} when this line takes it"
            return report
    return None


def _first_use(tensor: Tensor, path: Sequence[str]) -> SourceLine | None:
    """Data from outside a recorded program has no line, and often no name, of its own."""
    users = sorted(tensor.consumers, key=lambda node: (node.name not in path, node.rank))
    return next((node.source for node in users if node.source), None)


def _made(
    site: Site,
    tensor: Tensor | None,
    array: Array,
    index: tuple[int, ...],
    inputs: dict[Tensor, Value],
) -> Report:
    node, is_nan = site.node, bool(np.isnan(array[index]))
    summary = f"{'NaN' if is_nan else 'Inf'} starts at node {called(node)}."
    report = Report.at(site, "nan" if is_nan else "inf", summary, tensor)
    report.index = list(index)
    report.in_float16 = (not is_nan and array.dtype == np.float16) or None
    if node.op_kind == "collective":
        report.summary = (
            f"{'NaN' if is_nan else 'Inf'} was only received here, at node {called(node)}."
        )
        report.cause, report.was_received = "it came from another rank", True
        return report
    by_element = traits_of(node).elementwise
    elements: dict[Tensor, float] = {}
    for source, value in inputs.items():
        if by_element and isinstance(value, np.ndarray | np.generic) and not is_text(value.dtype):
            with suppress(ValueError):
                element = np.broadcast_to(widened(np.asarray(value)), array.shape)[index]
                elements[source], report.inputs[source.name] = element.real, str(element)
        report.inputs.setdefault(source.name, _range_of(value))
    if len(inputs) > _MOST_INPUTS:
        # A fused op takes many weights, and the healthy ones say nothing.
        dull = {
            t.name for t, value in inputs.items() if t.node.role in _SOURCES and all_finite(value)
        }
        report.inputs = {name: text for name, text in report.inputs.items() if name not in dull}
    operands = [elements[source] for source in node.inputs if source in elements]
    report.cause = _cause(node, operands, [*inputs.values()], is_nan, array)
    if (
        node.forward is not None
        and node.op_kind.endswith("slope")
        and 0 in operands
        and not report.cause
    ):
        report.cause = f"the gradient of {node.forward.op} is not finite at 0"
    divides_by_zero = node.op_kind == "div" and operands[1:] == [0]
    if divides_by_zero and report.cause and node.forward and traits_of(node.forward).steep_at_zero:
        report.cause += f", as the slope of {node.forward.op_kind} is infinite at 0"
    return report


def _range_of(value: Value) -> str:
    array = next(arrays_in(value), None)
    if array is None or not array.size or is_text(array.dtype) or array.dtype.kind == "c":
        return describe(value)
    # fmin and fmax pass over NaN.
    ends = np.array([(np.fmin.reduce(chunk), np.fmax.reduce(chunk)) for chunk in chunks(array)])
    low, high = np.fmin.reduce(ends[:, 0]), np.fmax.reduce(ends[:, 1])
    if np.isnan(low):
        return f"{describe(value)}, all NaN"
    return f"{describe(value)}, " + (str(low) if array.size == 1 else f"from {low!s} to {high!s}")


def _cause(
    node: Node, operands: list[float], inputs: list[Value], is_nan: bool, result: Array
) -> str | None:
    traits = traits_of(node)
    if is_nan and (named := nan_attributes(node)):
        return f"the plain number that it is given as `{named[0]}` is NaN"
    if is_nan and (too_few := _too_few(node, inputs, result.size)):
        return too_few
    if traits.picks_extreme and any(not array.size for array in arrays_in(inputs[:1])):
        return "the maximum or minimum of an empty tensor"
    if is_nan and _has_negative_variance(node, inputs):
        return "the stored variance is negative"
    dtype = result.dtype.name
    seen = [np.asarray(operands)] if operands else inputs
    if is_nan and holds(np.isinf, seen):
        is_high = holds(lambda array: array == np.inf, inputs[:1])
        row = "holds +Inf" if is_high else WHOLLY_MASKED
        return traits.nan_of_inf.format(row=row) or None
    words = traits.nan if is_nan else traits.inf
    # Some frameworks keep a plain number among the attributes, so it is not an operand.
    is_pole = bool(operands) and (operands[traits.pole or 0] == 0 or _has_zero(node))
    if (
        words
        and (operands or not traits.elementwise)
        and (is_nan or traits.pole is None or is_pole)
    ):
        return words.format(x=operands[0] if operands else None, op=node.op_kind)
    return f"overflows {dtype}" if traits.overflows and (traits.adds or not is_nan) else None


def _has_negative_variance(node: Node, inputs: list[Value]) -> bool:
    is_stored = len(node.inputs) == 5 and not settings_of(node).get("training")
    return node.op_kind == "batch_norm" and is_stored and holds(lambda array: array < 0, inputs[-1])


def _has_zero(node: Node) -> bool:
    return any(isinstance(value, int | float) and value == 0 for value in node.attrs.values())


def _too_few(node: Node, inputs: list[Value], results: int) -> str:
    """Says so if an average was taken of nothing."""
    arrays, least = list(arrays_in(inputs)), traits_of(node).averages
    if not (least and arrays):
        return ""
    ignored = node.attrs.get("ignore_index")
    labels = (array for array in arrays[1:2] if ignored is not None and is_integer(array.dtype))
    if any(array.size and (array == ignored).all() for array in labels):
        return f"every label is ignored (ignore_index is {ignored}), so the mean is of nothing"
    count = arrays[0].size // max(results, 1)
    if not count:
        return f"the {'mean' if least == 1 else 'variance'} of an empty tensor"
    is_biased = node.attrs.get("correction") == 0 or node.attrs.get("unbiased") is False
    return (
        "the variance of one element, which divides by 0" if count < least and not is_biased else ""
    )


# Failures, where the kernel's own message leaves out what matters


def explain_failure(run: Run, error: OpError) -> Report:
    """The report of a failure. For an index out of range, the call runs that far once more."""
    report = report_error(error)
    if traits_of(error.op).looks_up:
        trial = run.trial(muted=True)
        with suppress(OpError):
            trial.advance(target=error.path[0].node if error.path else error.op)
        frame = trial.frames[-1]
        if frame.path == error.path and (found := index_out_of_range(frame, error.op)):
            tensor, report.index, report.cause = found
            report.tensor = tensor.name
    return report


def index_out_of_range(frame: Frame, node: Node) -> tuple[Tensor, list[int], str] | None:
    """For a look-up that is about to run: its bad indices, the first one's place, and the cause."""
    if not (traits_of(node).looks_up and all(map(frame.has_value, node.inputs))):
        return None
    table, *rest = (frame.context.backend.to_numpy(frame.value(t)) for t in node.inputs)
    attrs, shape = node.attrs, getattr(table, "shape", ())
    for tensor, indices, axes in zip(node.inputs[1:], rest, _axes(node, shape, rest), strict=False):
        is_index = isinstance(indices, np.ndarray | np.generic) and is_integer(indices.dtype)
        if not (is_index and np.all((-len(shape) <= axes) & (axes < len(shape)))):
            continue
        sizes, counts = np.take(shape, axes), indices != attrs.get("ignore_index")
        outside = counts & ((indices >= sizes) | (indices < -sizes))
        # Some look-ups count negative indices from the end, and others refuse them.
        is_alone = len(attrs.get("axes", ())) < 2
        if outside.any() or (is_alone and (outside := counts & (indices < 0)).any()):
            place = first_place(np.asarray(outside))
            axis = np.broadcast_to(axes, indices.shape)[place]
            where = f"{tensor.name}{list(place)}" if place else tensor.name
            limit = f"{node.inputs[0].name} has the size {shape[axis]} on axis {axis}"
            cause = f"index {indices[place]} at {where} is out of range: {limit}"
            return tensor, list(place), cause
    return None


def _axes(node: Node, shape: tuple[int, ...], rest: list[Value]) -> Sequence[int | Array]:
    """For each input after the table that holds indices: their axis, or that of each column."""
    attrs, first = node.attrs, node.attrs.get("batch_dims", 0)
    if traits_of(node).by_coordinates:
        axes = (attrs.get("axes") or first + np.arange(count) for count in np.shape(rest[0])[-1:])
        return [*map(np.asarray, axes)]
    if node.op_kind == "label_loss":
        return [min(1, len(shape) - 1)]
    if named := attrs.get("axes") or [attrs[name] for name in ("axis", "dim") if name in attrs]:
        return named
    takes_axis = node.op_kind == "gather" and len(rest) == 2 and np.shape(rest[1]) == ()
    return [int(rest[1]) if takes_axis else first]
