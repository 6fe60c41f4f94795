"""Signal and noise as sums of squares, and their ratio in decibels."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import with_masks_of
from stepper.analysis.report.quantisation import EXACT_DB
from stepper.values.dtypes import Array, widened

_MASK = -1e9
_CHUNK = 1 << 20


class Powers(NamedTuple):
    """The sums of the squares of some values, and of their errors."""

    signal: float
    noise: float

    @property
    def ratio(self) -> float:
        """The noise as a share of the signal."""
        if not self.noise:
            return 0.0
        return self.noise / self.signal if self.signal else math.inf

    @property
    def db(self) -> float:
        """The signal-to-noise ratio."""
        limit = 10 ** (EXACT_DB / 10)
        return 0.0 - 10 * math.log10(min(max(self.ratio, 1 / limit), limit))


def is_signal(array: Array) -> Array:
    """Which elements are ordinary numbers, and not masks, NaNs or Infs."""
    return np.asarray(np.isfinite(array) & (array > _MASK))


def powers(expected: Array, actual: Array) -> Powers:
    """Masks and NaNs that both arrays have count as neither. Unlike shapes are all noise."""
    if expected.shape != actual.shape:
        return Powers(0.0, math.inf)
    left, right = expected.reshape(-1), actual.reshape(-1)
    signal = noise = 0.0
    for start in range(0, left.size, _CHUNK):
        a, b = (widened(side[start : start + _CHUNK]).astype(np.float64) for side in (left, right))
        with np.errstate(all="ignore"):
            errors = a - b
            if not (ordinary := is_signal(a)).all():
                a = with_masks_of(b, a)
                errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, a - b)
                a = a[ordinary]
            signal, noise = signal + float(a @ a), noise + float(errors @ errors)
    return Powers(signal, math.inf if math.isnan(noise) else noise)
