"""A value as text. Only the elements that are shown are formatted."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepper.analysis.modules.flow import DataFlow
from stepper.analysis.statistics import Statistics, chunks, extent
from stepper.graph import Tensor, Value
from stepper.values.arrays import (
    RaggedTensorValue,
    SparseTensorValue,
    all_finite,
    arrays_in,
    describe,
)
from stepper.values.dtypes import Array, dtype_name, is_float, is_numpys_own, is_text

#: Private-use characters that go around text to highlight. Output that has no colours drops them.
MARK, UNMARK = "\ue000", "\ue001"
Ranges = Sequence[tuple[float, float]]
_MOST_ITEMS = 8


@dataclass
class ArrayFormat:
    """The settings for printing arrays."""

    precision: int = 8
    edge_items: int = 3
    line_width: int = 100


def value_text(
    value: Value, style: ArrayFormat, everything: bool = False, ranges: Ranges = ()
) -> str:
    """A value as text, cut short unless `everything`, with elements in `ranges` marked."""

    def text(inner: Value) -> str:
        return value_text(inner, style, everything, ranges)

    if isinstance(value, np.ndarray):
        return _array_text(value, style, everything, ranges) if value.ndim else text(value[()])
    if isinstance(value, SparseTensorValue):
        return "\n".join(f"{name}:\n{text(part)}" for name, part in value._asdict().items())
    if isinstance(value, RaggedTensorValue):
        if everything or value.row_splits[-1] <= 1000:
            return str(value.to_list())
        return f"values:\n{text(value.values)}\nrow_splits:\n{text(value.row_splits)}"
    if isinstance(value, list | tuple):
        shown = value if everything else value[:_MOST_ITEMS]
        if not any(isinstance(item, dict) or getattr(item, "ndim", 0) for item in shown):
            brackets = "()" if isinstance(value, tuple) else "[]"
            return ", ".join(map(text, value)).join(brackets)
        items = [f"[{i}] {describe(item)}:\n{text(item)}" for i, item in enumerate(shown)]
        more = len(value) - len(shown)
        return "\n".join([*items, f"... and {more} more"] if more else items)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | bytes):
        return repr(value.item() if isinstance(value, np.generic) else value)
    return str(value)


def _array_text(array: Array, style: ArrayFormat, everything: bool, ranges: Ranges) -> str:
    def element(item: Any) -> str:
        return f"{MARK}{item!s}{UNMARK}" if any(a <= item <= b for a, b in ranges) else str(item)

    needs_formatter = (ranges and not is_text(array.dtype)) or not is_numpys_own(array.dtype)
    # Six elements along each of many axes would be more than the tensor's summary should be.
    edge_items = style.edge_items if sum(size > 2 for size in array.shape) <= 4 else 1
    body = np.array2string(
        array,
        max_line_width=style.line_width,
        precision=style.precision,
        suppress_small=False,
        separator=", ",
        prefix="array(",
        formatter={"all": element} if needs_formatter else {},
        threshold=sys.maxsize if everything else 1000,
        edgeitems=edge_items,
        floatmode="maxprec",
    )
    return f"array({body})"


def tensor_lines(
    heading: str, value: Value, style: ArrayFormat, everything: bool = False, ranges: Ranges = ()
) -> list[str]:
    """What `print_tensor` prints: a heading, the dtype and shape, and the value."""
    lines = [heading]
    if isinstance(value, np.ndarray | np.generic):
        lines += [f"  dtype: {dtype_name(value.dtype)}", f"  shape: {value.shape}"]
    else:
        lines += [f"  {describe(value)}"]
    if ranges:
        inside = total = 0
        for chunk in chunks(value):
            total += chunk.size
            inside += int(np.any([(a <= chunk) & (chunk <= b) for a, b in ranges], axis=0).sum())
        asked = ", ".join(f"[{low:g}, {high:g}]" for low, high in ranges)
        share = f"{inside / max(total, 1):.2%}"
        lines.append(f"  Highlighted({asked}): {inside} of {total} element(s) ({share})")
    return [*lines, "", value_text(value, style, everything, ranges)]


def preview(value: Value, most: int = 4) -> str:
    """A value's first few elements, for the end of a row."""
    if not isinstance(value, np.ndarray | np.generic):
        return ""

    def short(item: Any) -> str:
        return f"{item!r:.24}" if isinstance(item, str | bytes) else f"{item!s}"

    if not value.ndim:
        return short(value.flat[0])
    items = [f"{x:.4g}" if isinstance(x, np.floating) else short(x) for x in value.flat[:most]]
    return f"[{' '.join(items)}{' ...' if value.size > most else ''}]"


def summary(value: Value, most: int = 4) -> str:
    """A value's dtype, shape and first few elements, on one line."""
    return f"{describe(value)} {preview(value, most)}".rstrip()


def health(value: Value, tensor: Tensor, flow: DataFlow) -> str:
    """The Health column: the counts of NaNs and Infs, or that a gradient or an activation is 0."""
    if not all_finite(value):
        found = extent(value)
        counts = ((found.nans, "NaN"), (found.infs, "Inf"))
        return ", ".join(f"{count:,} {what}" for count, what in counts if count)
    floats = [array for array in arrays_in(value) if is_float(array.dtype) and array.size]
    if floats and not any(chunk.any() for chunk in chunks(floats)):
        if flow.is_gradient(tensor):
            return "zero gradient"
        if flow.is_activation(tensor) and sum(array.size for array in floats) > 1:
            return "all zeros"
    return "ok"


def statistics_lines(found: Statistics) -> list[str]:
    """A line for each of a value's statistics."""
    rows: list[tuple[str, object]] = [("elements", found.elements)]
    if found.finite:
        rows += [("min", found.low), ("max", found.high)]
        rows += [("mean", f"{found.mean:.7g}"), ("std", f"{found.deviation:.7g}")]
    signs = f" ({found.negative_infs} negative)" if found.infs else ""
    rows += [("zeros", found.zeros), ("NaN", found.nans), ("Inf", f"{found.infs}{signs}")]
    return [f"  {label + ':':<10}{value!s}" for label, value in rows]
