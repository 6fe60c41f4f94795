"""A value's range and health, in bounded memory whatever its size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.values.arrays import arrays_in, chunks_of, is_opaque
from stepper.values.dtypes import Array, is_text, widened


def chunks(value: Value) -> Iterator[Array]:
    """A value's numbers in flat pieces. Complex ones count by their magnitude."""
    for array in arrays_in(value):
        for chunk in () if is_text(array.dtype) else map(widened, chunks_of(array)):
            yield np.abs(chunk) if chunk.dtype.kind == "c" else chunk


@dataclass
class Extent:
    """The counts of one or more values, and the range of their finite elements."""

    elements: int = 0
    finite: int = 0
    zeros: int = 0
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0
    low: float = math.inf
    high: float = -math.inf

    @property
    def infs(self) -> int:
        """How many elements are infinite, of either sign."""
        return self.positive_infs + self.negative_infs

    @property
    def largest(self) -> float:
        """The size of the largest finite element, of either sign."""
        return max(abs(float(self.low)), abs(float(self.high))) if self.finite else 0.0

    @property
    def is_all_zero(self) -> bool:
        """Whether there are elements, and each is 0."""
        return 0 < self.zeros == self.elements

    def __add__(self, other: Extent) -> Extent:
        return Extent(
            self.elements + other.elements,
            self.finite + other.finite,
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.positive_infs + other.positive_infs,
            self.negative_infs + other.negative_infs,
            min(float(self.low), float(other.low)),
            max(float(self.high), float(other.high)),
        )


@dataclass
class Statistics(Extent):
    """The mean and the deviation too are those of the finite elements."""

    mean: float = 0.0
    deviation: float = 0.0


def extent(value: Value) -> Extent:
    """Count a value's zeros, NaNs and Infs, and find the range of its finite elements."""
    if is_opaque(value):
        raise StepperError(f"Only its framework can look into a {value!r}.")
    found = Extent(sum(array.size for array in arrays_in(value)))
    for chunk in chunks(value):
        found.zeros += int(np.count_nonzero(chunk == 0))
        finite = chunk[np.isfinite(chunk)]
        if finite.size < chunk.size:
            found.nans += int(np.count_nonzero(np.isnan(chunk)))
            found.positive_infs += int(np.count_nonzero(chunk == np.inf))
            found.negative_infs += int(np.count_nonzero(chunk == -np.inf))
        if finite.size:
            found.finite += finite.size
            found.low, found.high = min(found.low, finite.min()), max(found.high, finite.max())
    return found


def statistics(value: Value) -> Statistics:
    """A value's `extent`, with its mean and deviation."""
    found = Statistics(**vars(extent(value)))
    # In units of the largest element, so that sums of huge float64 values do not overflow.
    unit = found.largest

    def scaled() -> Iterator[Array]:
        return (chunk[np.isfinite(chunk)].astype(np.float64) / unit for chunk in chunks(value))

    if unit:
        mean = sum(float(chunk.sum()) for chunk in scaled()) / found.finite
        squares = sum(float(np.square(chunk - mean).sum()) for chunk in scaled())
        found.mean, found.deviation = mean * unit, math.sqrt(squares / found.finite) * unit
    return found


def histogram(value: Value, found: Statistics, bins: int) -> tuple[Array, Array]:
    """The counts of the finite elements, and the edges of their bins."""
    low, high = float(found.low), float(found.high)
    shares = np.linspace(0, 1, (bins if low < high else 1) + 1)
    edges = np.maximum.accumulate(low * (1 - shares) + high * shares)
    counts = sum(np.histogram(chunk.astype(np.float64), edges)[0] for chunk in chunks(value))
    return np.asarray(counts), edges
