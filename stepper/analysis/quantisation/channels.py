"""Finds the small channels that an output's large ones hide, such as scores beside boxes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepper.analysis.quantisation.noise import is_signal
from stepper.values.dtypes import Array, widened

# Channels are of another scale if a gap this wide sets them apart, and chance would seldom make it.
_GAP, _ODDS = 8, 300
# With this many elements a channel's scale is known, and this far below the largest needs no gap.
_MANY, _FAR_BELOW = 16, 30
# Channels this far below the largest are dead: float32 could not add them to it.
_DEAD = 1e-7


class Channels(NamedTuple):
    """Some places along one axis."""

    axis: int
    indices: Array

    def of(self, array: Array) -> Array:
        """Those channels of an array."""
        return array.take(self.indices, self.axis)


def small_channels(array: Array) -> Iterator[Channels]:
    """Each group of channels that is of one scale, and far below the largest."""
    array = widened(array)
    values = np.where(is_signal(array), array, 0)
    for axis in sorted({min(1, array.ndim - 1), array.ndim - 1}) if array.size > 1 else ():
        rows = np.moveaxis(values, axis, 0).reshape(array.shape[axis], -1)
        counts = np.count_nonzero(rows, axis=1)
        sizes = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1) / np.maximum(counts, 1))
        left = np.argsort(-sizes)[: np.count_nonzero(sizes > _DEAD * sizes.max())]
        groups = []
        while left.size:
            # Probabilities share the scale of 1, however small some of them are.
            are_probabilities = rows[left].min() >= 0 and rows[left].max() <= 1
            end = left.size if are_probabilities else _end_of_scale(sizes[left], counts[left])
            groups.append(Channels(axis, np.sort(left[:end])))
            left = left[end:]
        yield from groups[1:]


def _end_of_scale(sizes: Array, counts: Array) -> int:
    """How many of these channels, largest first, are of the first one's scale."""
    gaps = sizes[:-1] / sizes[1:]
    elements_below = np.cumsum(counts[::-1])[::-1][1:]
    is_apart = (gaps >= _GAP) & (elements_below * np.log(gaps) >= np.log(_ODDS))
    is_far = (sizes[1:] * _FAR_BELOW <= sizes[0]) & (counts[1:] >= _MANY)
    ends = np.flatnonzero(is_apart | is_far)
    return int(ends[0]) + 1 if ends.size else sizes.size
