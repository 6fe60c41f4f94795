"""Short texts for values, which fit a box of the diagram or a row of a table."""

from __future__ import annotations

from typing import Literal, NamedTuple

from stepper.analysis.statistics import Statistics, statistics
from stepper.graph import Value
from stepper.values.arrays import describe, is_opaque


class ValueSummary(NamedTuple):
    """A value's dtype and shape, and its range or else how much of it is not finite."""

    kind: str
    text: str = ""
    health: Literal["", "nan", "inf"] = ""


def summarize(value: Value) -> ValueSummary:
    """Summarize a value in numpy's form."""
    if value is None or is_opaque(value):
        return ValueSummary(describe(value))
    found = statistics(value)
    health: Literal["", "nan", "inf"] = "nan" if found.nans else "inf" if found.infs else ""
    return ValueSummary(
        describe(value), bad_counts(found) or range_text(found.low, found.high), health
    )


def bad_counts(found: Statistics) -> str:
    """Such as `3 NaN, 1 Inf`, or nothing if all is finite."""
    counts = {"NaN": found.nans, "Inf": found.infs}
    return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)


def range_text(low: float, high: float) -> str:
    """Such as `-1 to 0.25`, or nothing if there are no elements."""
    if low > high:
        return ""
    return number(low) if low == high else f"{number(low)} to {number(high)}"


def number(value: float) -> str:
    """A float to three digits, or a whole number under a million in full."""
    value = float(value)
    text = f"{value:z.0f}" if value.is_integer() and abs(value) < 1e6 else f"{value:.3g}"
    return text.replace("nan", "NaN").replace("inf", "Inf")
