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
class Statistics:
    """The range, mean and deviation are those of the finite elements."""

    elements: int = 0
    finite: int = 0
    zeros: int = 0
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    deviation: float = 0.0

    @property
    def infs(self) -> int:
        """How many elements are infinite, of either sign."""
        return self.positive_infs + self.negative_infs


def statistics(value: Value) -> Statistics:
    """Count a value's zeros, NaNs and Infs, and measure its finite elements."""
    if is_opaque(value):
        raise StepperError(f"Only its framework can look into a {value!r}.")
    found = Statistics(sum(array.size for array in arrays_in(value)))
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
    # In units of the largest element, so that sums of huge float64 values do not overflow.
    unit = max(abs(float(found.low)), abs(float(found.high))) if found.finite else 0.0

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
