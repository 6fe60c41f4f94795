"""Whether a narrow run's outputs agree with the float32 ones."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.judge import gap_from
from stepper.analysis.report import Gap
from stepper.analysis.tolerance import (
    SHARE_OF_SCALE,
    TAIL_SHARE,
    TAIL_SIZE,
    Limits,
    Signal,
    Tolerance,
    compare,
    scale_of,
)
from stepper.graph import Value
from stepper.values.dtypes import Array, DType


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

    def __init__(self, name: str, signal: Signal, dtype: DType, limits: Limits) -> None:
        self._name = name
        self._signal = signal
        self._has_tail = limits == Limits()
        rtol, atol = max(Tolerance.of_dtype(dtype), Tolerance.of([signal.expected]))
        if signal.floats is not None and (scale := scale_of(signal.floats)):
            atol = min(atol, SHARE_OF_SCALE * scale)
        self._tolerance = limits.over(Tolerance(rtol, atol))

    def judge(self, actual: Value) -> Outcome:
        """How far another value of the output is off."""
        expected, floats = self._signal.expected, self._signal.like(actual)
        if floats is None:
            difference = compare(expected, actual, self._tolerance)
            noise = difference.excess**2
        else:
            # Digits that are lost to an offset are not allowed for, since float32 would keep them.
            errors = self._signal.errors(floats, self._tolerance)
            excess = errors.excess.reshape(-1)
            with np.errstate(all="ignore"):
                noise = float(np.mean(np.square(excess), dtype=np.float64))
            difference = errors.difference()._replace(excess=self._but_for_the_tail(excess))
        gap = gap_from(self._name, expected, actual, difference) if difference.excess else None
        return Outcome(difference.excess, noise, gap)

    def _but_for_the_tail(self, excess: Array) -> float:
        last = excess.size - 1 - int(TAIL_SHARE * excess.size * self._has_tail)
        return max(float(np.partition(excess, last)[last]), float(excess.max()) / TAIL_SIZE)
