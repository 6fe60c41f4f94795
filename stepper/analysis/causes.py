"""An origin in words: its first bad element, the inputs that gave it, and why."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stepper.analysis.origins import (
    DIVIDES,
    ELEMENTWISE,
    OVERFLOWS,
    argument_tensors,
    is_elementwise,
    made_here,
    result_tensors,
)
from stepper.analysis.report import Report, Site, called
from stepper.errors import OpError
from stepper.frame import Frame
from stepper.graph import Node, Role, Tensor, Value
from stepper.run import Run
from stepper.values import Array, arrays_in, describe, is_float, is_text, widened

_SUMS = {"sum", "mean", "matmul", "gemm", "linear", "addmm", "mm", "bmm", "conv", "conv2d", "addn"}


def explain(run: Run, site: Site, *, deliberate: bool = False) -> Report:
    """Run as far as the site once more, and say what it does there."""
    node, expose = site.node, run.runtime.expose
    injected = run.context.overrides.get(site.path, {})
    for tensor in filter(injected.__contains__, node.outputs):
        report = _held(site, tensor, expose(injected[tensor]), "injected value", deliberate)
        if report is not None:
            return report
    found: list[Report] = []

    def look(
        frame: Frame, ran: Node, arguments: Sequence[Value], results: Sequence[Value]
    ) -> Sequence[Value]:
        if ran is not node or frame.path != site.path:
            return results
        if node in frame.schedule.idle or node.role is not Role.OP or deliberate:
            what = "feed" if node in frame.schedule.idle else _SOURCES.get(node.role, "output")
            reports = (
                _held(site, t, expose(v), what, deliberate)
                for t, v in zip(node.outputs, results, strict=False)
            )
            found.extend(report for report in reports if report is not None)
            return results
        slot, masks = min(made_here(frame, node, arguments, results).items())
        array, mask = next(
            p for p in zip(arrays_in(expose(results[slot])), masks, strict=True) if p[1].any()
        )
        inputs = {
            t: expose(v)
            for t, v in zip(argument_tensors(node), arguments, strict=True)
            if t is not None
        }
        found.append(_made(site, result_tensors(node)[slot], array, _first(mask), inputs))
        return results

    with suppress(OpError):
        # An origin that only `why` reaches may lie outside what the fetches need.
        run.trial(look, muted=True).advance(lambda frame, ran: found, site.outermost)
    return found[0]


_SOURCES = {Role.CONSTANT: "weight", Role.VARIABLE: "variable"}


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _held(site: Site, tensor: Tensor, value: Value, what: str, infinite: bool) -> Report | None:
    for array in arrays_in(value):
        if is_float(array.dtype) and (mask := (np.isinf if infinite else np.isnan)(array)).any():
            word = "Inf" if infinite else "NaN"
            summary = f"{word} comes from {called(site.node)}."
            report = Report.at(site, "inf" if infinite else "nan", summary, tensor)
            count = f"{np.count_nonzero(mask):,} of {mask.size:,} elements"
            report.cause = f"the {what} {tensor.name} holds {word} in {count}"
            report.index = list(_first(mask))
            return report
    return None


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
    by_element = is_elementwise(node)
    elements: dict[Tensor, float] = {}
    for source, value in inputs.items():
        if by_element and isinstance(value, np.ndarray | np.generic) and not is_text(value.dtype):
            with suppress(ValueError):
                element = np.broadcast_to(widened(np.asarray(value)), array.shape)[index]
                elements[source], report.inputs[source.name] = element.real, str(element)
        report.inputs.setdefault(source.name, _range_of(value))
    operands = [elements[source] for source in node.inputs if source in elements]
    report.cause = _cause(node, operands, [*inputs.values()], is_nan, array.dtype.name)
    if (
        node.forward is not None
        and node.word not in ELEMENTWISE
        and 0 in operands
        and not report.cause
    ):
        report.cause = f"the gradient of {node.forward.op} is not finite at 0"
    return report


def _range_of(value: Value) -> str:
    array = next(arrays_in(value), None)
    if array is None or not array.size or is_text(array.dtype) or array.dtype.kind == "c":
        return describe(value)
    numbers = widened(array)
    numbers = numbers[numbers == numbers]
    if not numbers.size:
        return f"{describe(value)}, all NaN"
    return f"{describe(value)}, from {numbers.min()!s} to {numbers.max()!s}"


def _cause(
    node: Node, operands: list[float], inputs: list[Value], is_nan: bool, dtype: str
) -> str | None:
    word = node.word
    infinite = any(np.isinf(a).any() for a in arrays_in(inputs) if is_float(a.dtype))
    if word.removeprefix("_") in ("softmax", "logsoftmax", "log_softmax") and infinite:
        positive = any(np.isposinf(widened(a)).any() for a in arrays_in(inputs[:1]))
        return "a row holds +Inf" if positive else "a row is wholly masked: every element is -Inf"
    if word in _SUMS:
        return (
            "adds Inf to -Inf, or multiplies it by 0"
            if is_nan and infinite
            else f"overflows {dtype}"
        )
    if not operands:
        return None
    first, last = operands[0], operands[-1]
    if is_nan and np.isinf(operands).any():
        return {"div": "Inf / Inf", "mul": "0 * Inf", "add": "Inf - Inf", "sub": "Inf - Inf"}.get(
            word
        )
    if word in ("log", "log2", "log10", "log1p"):
        return f"log of {'a negative number' if is_nan else '0'}"
    if word in ("sqrt", "rsqrt"):
        return "square root of a negative number" if is_nan else "division by 0"
    # Some frameworks keep a plain number among the attributes, so it is not an operand.
    if word in DIVIDES and (last == 0 or (len(operands) == 1 and _has_zero(node))):
        return "0 / 0" if is_nan and word == "div" else "division by 0"
    if word == "pow" and (is_nan or first == 0):
        return "a negative number to a fractional power" if is_nan else "0 to a negative power"
    if word in ("acos", "asin", "acosh", "atanh"):
        return f"{first} is outside the domain of {word}"
    return f"overflows {dtype}" if not is_nan and word in {*OVERFLOWS, "cast"} else None


def _has_zero(node: Node) -> bool:
    return any(type(value) in (int, float) and value == 0 for value in node.attrs.values())
