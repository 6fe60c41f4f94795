"""Whether a narrow run's outputs agree with the float32 ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.gaps import gap_from
from stepper.analysis.report import Gap
from stepper.analysis.tolerance import (
    SHARE_OF_SCALE,
    TAIL_SHARE,
    TAIL_SIZE,
    Difference,
    Limits,
    Tolerance,
    compare,
    scale_of,
)
from stepper.engine.traits import traits_of
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array, DType, is_float, widened

#: A row or a channel has a scale of its own if it is this much smaller than the tensor's, over so
#: many elements that it cannot be chance.
_SMALL_CHANNEL, _FEWEST_ELEMENTS = 1 / 16, 8


class Outcome(NamedTuple):
    """How far a run's outputs are from the float32 ones."""

    #: The error as a multiple of what is allowed, so 1 or less is agreement.
    excess: float
    #: The mean square of all the errors in that unit, which is steadier than the largest.
    noise: float = math.inf
    #: The worst element, or else why the run gave no outputs.
    gap: Gap | None = None
    failure: str | None = None


class Expected:
    """An output's float32 value, and how far each of its elements may be from that."""

    def __init__(
        self, name: str, value: Value, parts: Sequence[Value], dtype: DType, limits: Limits
    ) -> None:
        """`parts` are the values that were joined to make it, if any were."""
        self._name = name
        self._value = value
        self._tolerance = limits.over(max(Tolerance.of_dtype(dtype), Tolerance.of([value])))
        self._has_tail = limits == Limits()
        self._allowed: Array | None = None
        if isinstance(value, np.ndarray) and is_float(value.dtype) and value.size:
            axis, ends = _joints(value, parts)
            pieces = np.split(widened(value), ends, axis) if ends else [widened(value)]
            allowed = [_allowed(each, self._tolerance, limits.atol is None) for each in pieces]
            self._allowed = np.concatenate(allowed, axis) if ends else allowed[0]

    def judge(self, actual: Value) -> Outcome:
        """How far another value of the output is off."""
        expected = self._value
        if self._allowed is None or np.shape(actual) != expected.shape:
            difference = compare(expected, actual, self._tolerance)
            noise = difference.excess**2
        else:
            left, right = widened(expected), widened(np.asarray(actual))
            with np.errstate(all="ignore"):
                errors = np.where(left == right, 0, np.abs(left - right) / self._allowed)
                errors[np.isnan(errors)] = np.inf
                noise = float(np.mean(np.square(errors), dtype=np.float64))
            where = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            difference = Difference(
                self._excess(errors.reshape(-1)), where, int(np.count_nonzero(errors > 1))
            )
        gap = gap_from(self._name, expected, actual, difference) if difference.excess else None
        return Outcome(difference.excess, noise, gap)

    def _excess(self, errors: Array) -> float:
        last = errors.size - 1 - int(TAIL_SHARE * errors.size * self._has_tail)
        return max(float(np.partition(errors, last)[last]), float(errors.max()) / TAIL_SIZE)


def parts_of(output: Tensor) -> Sequence[Tensor]:
    """The tensors that are joined to make an output, such as boxes and their scores."""
    node = output.node
    while node.word in ("identity", "cast") and node.inputs:
        node = node.inputs[0].node
    return node.inputs if traits_of(node).joins else ()


def _joints(whole: Array, parts: Sequence[Value]) -> tuple[int, list[int]]:
    """The axis along which the parts were joined, and where on it they meet."""
    shapes = [np.shape(part) for part in parts if np.ndim(part) == whole.ndim]
    for axis, size in enumerate(whole.shape):
        if sum(shape[axis] for shape in shapes) == size:
            return axis, np.cumsum([shape[axis] for shape in shapes[:-1]]).tolist()
    return 0, []


def _allowed(array: Array, tolerance: Tolerance, fits_atol: bool) -> Array:
    rtol, atol = tolerance
    sizes, scale = np.where(np.isfinite(array), np.abs(array), 0), scale_of(array)
    if fits_atol and scale:
        atol = min(atol, SHARE_OF_SCALE * scale)
    scales: Array = np.asarray(scale, sizes.dtype)
    for largest in _largest_by_channel(sizes):
        scales = np.where(largest < _SMALL_CHANNEL * scale, np.minimum(largest, scales), scales)
    return np.asarray(atol + rtol * sizes + rtol * scales)


def _largest_by_channel(sizes: Array) -> Iterator[Array]:
    for axis, count in enumerate(sizes.shape):
        if count > 1 and sizes.size >= count * _FEWEST_ELEMENTS:
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            yield sizes.max(others, keepdims=True)
