"""How a wrong value differs from the right one, as a report holds it."""

from __future__ import annotations

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.report import Gap
from stepper.analysis.tolerance import Difference, Tolerance, compare
from stepper.graph import Value
from stepper.values.arrays import arrays_in, describe


def gap_of(name: str, expected: Value, actual: Value, tolerance: Tolerance) -> Gap:
    """How the tensor of this name differs from the value that it should have."""
    return gap_from(name, expected, actual, compare(expected, actual, tolerance))


def gap_from(name: str, expected: Value, actual: Value, difference: Difference) -> Gap:
    """As `gap_of`, for values that have been compared."""
    if (index := difference.where) is None:
        shapes = describe(expected), describe(actual)
        detail = " with other keys, indices or shapes" * (shapes[0] == shapes[1])
        return Gap(tensor=name, expected=shapes[0], actual=shapes[1] + detail)
    size = sum(array.size for array in arrays_in(expected))
    gap = Gap(tensor=name, elements=difference.elements, of=size)
    left, right = numbers(expected), numbers(actual)
    if left is not None and right is not None:
        gap |= Gap(index=[*index], expected=str(left[index]), actual=str(right[index]))
    return gap
