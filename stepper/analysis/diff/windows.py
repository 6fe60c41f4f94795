"""Finds a small array within a larger one, as one sample lies in a padded batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import SupportsInt, TypeAlias

import numpy as np

from stepper.analysis.tolerance import Tolerance, compare_arrays
from stepper.graph import Tensor
from stepper.values.dtypes import Array, is_float, widened

#: The index of a box of elements, with a slice for each axis.
Window: TypeAlias = tuple[slice, ...]

_PROBES = 6
_MOST_WINDOWS = 64


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A recorded tensor's shape, all of whose sizes are known."""
    return tuple(size for size in tensor.shape or () if isinstance(size, int))


def fits_in(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether an array of one shape can be a window of the other, or all of it."""
    return len(shape) == len(whole) and all(0 < a <= b for a, b in zip(shape, whole, strict=True))


def window_at(offsets: Iterable[SupportsInt], shape: Sequence[int]) -> Window:
    """The window of this shape that begins at these offsets."""
    return tuple(slice(int(at), int(at) + size) for at, size in zip(offsets, shape, strict=True))


def windows_with(part: Array, whole: Array, tolerance: Tolerance) -> Iterator[Window]:
    """The windows of `whole` that have the values of `part`, in order."""
    if not part.ndim or not fits_in(part.shape, whole.shape):
        return
    room = [b - a + 1 for a, b in zip(part.shape, whole.shape, strict=True)]
    # A few elements rule out nearly all offsets, and are tried at all of them at once.
    places = np.linspace(0, part.size - 1, _PROBES).astype(int)
    probes = widened(part.flat[places]).astype(np.complex128 if part.dtype.kind == "c" else float)
    largest = np.max(np.abs(probes), initial=0, where=np.isfinite(probes))
    slack = tolerance.atol + 16 * tolerance.rtol * largest if is_float(part.dtype) else 0
    possible = np.ones(room, bool)
    for place, probe in zip(places, probes, strict=True):
        shifted = widened(whole[window_at(np.unravel_index(place, part.shape), room)])
        with np.errstate(all="ignore"):
            possible &= (shifted == probe) | (np.abs(shifted - probe) <= slack)
        if not possible.any():
            return
    for offsets in islice(np.argwhere(possible), _MOST_WINDOWS):
        window = window_at(offsets, part.shape)
        if compare_arrays(whole[window], part, tolerance).excess <= 1:
            yield window
