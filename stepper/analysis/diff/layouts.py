"""Arrays that hold the same or nearly the same elements, perhaps in another shape or order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, permutations
from typing import SupportsInt, TypeAlias

import numpy as np

from stepper.analysis.tolerance import Tolerance, compare_arrays
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array, is_float, is_text, widened

_MOST_LAYOUTS = 24
_CHUNK = 1 << 20


def numbers(value: Value) -> Array | None:
    """A value as an array of numbers, or None for text, sequences and the like."""
    if isinstance(value, np.ndarray | np.generic) and not is_text(value.dtype):
        return np.asarray(value)
    return None


def layouts(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The ways in which an array's elements may lie in another shape, the plainest first."""
    if array.size != math.prod(shape):
        return
    yield array.reshape(shape)
    core, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if core.ndim == len(sizes) <= 5:
        orders = islice(permutations(range(core.ndim)), 1, None)
        turned = (core.transpose(order) for order in orders)
        fitting = (other.reshape(shape) for other in turned if other.shape == sizes)
        yield from islice(fitting, _MOST_LAYOUTS)


def distance(expected: Array, actual: Array) -> float:
    """From 0 for equal arrays to 1 for unrelated ones, and not swayed by a few huge elements."""
    if expected.shape != actual.shape:
        return 1.0
    step = expected.size // 4096 | 1
    a, b = (widened(array.flat[::step]).astype(np.complex128) for array in (expected, actual))
    with np.errstate(all="ignore"):
        relative = np.where(a == b, 0, np.abs(a - b) / (np.abs(a) + np.abs(b)))
    return float(np.nan_to_num(relative, nan=1.0).mean()) if a.size else 0.0


def closest_layout(expected: Array, actual: Array) -> Array:
    """`expected` in the layout that is nearest to `actual`, or as it is if none fits."""
    options = layouts(expected, actual.shape)
    return min(options, key=lambda option: distance(option, actual), default=expected)


def with_masks_of(actual: Array, expected: Array) -> Array:
    """`expected`, with `actual`'s elements wherever both are masked.

    One model masks with -Inf, another with its dtype's lowest number, and a third with -10000.
    """
    if expected.shape != actual.shape or not (is_float(expected.dtype) and is_float(actual.dtype)):
        return expected
    masked = widened(expected) <= -1e9
    if not masked.any():
        return expected
    return np.where(masked & (widened(actual) <= -9e3), widened(actual), widened(expected))


def magnitude(array: Array) -> float:
    """A number that is close for close arrays, in any layout, and that masks do not swamp."""
    flat, total = array.ravel("K"), 0.0
    for start in range(0, flat.size, _CHUNK):
        sizes = np.abs(widened(flat[start : start + _CHUNK])).astype(np.float32, copy=False)
        total += float(np.fmin(sizes, 1e4).sum(dtype=np.float64))
    return total / max(flat.size, 1)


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
