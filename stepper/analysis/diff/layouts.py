"""The same elements in another layout: reshaped, transposed, or as a slice of a larger array.

A converter turns NCHW into NHWC, a refactor joins q, k and v into one weight, and a padded batch
holds a single sample. A `TensorView` describes any of these.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple, SupportsInt, TypeAlias

import numpy as np

from stepper.analysis.tolerance import MASK_IF_MATCHED, Tolerance, compare_arrays, is_mask
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array, is_float, is_text, widened

#: The index of a box of elements, with a slice for each axis.
Window: TypeAlias = tuple[slice, ...]

_MOST_LAYOUTS = 24
_MOST_WINDOWS = 64
_PROBES = 6
_CHUNK = 1 << 20


class TensorView(NamedTuple):
    """A way to rearrange an array without a copy: slice it, then transpose it, then reshape it.

    Each step is optional, so `TensorView()` leaves an array as it is.
    """

    window: Window = ()
    #: The new order of the axes, as `numpy.transpose` takes it.
    axes: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None

    @property
    def is_identity(self) -> bool:
        """Whether it leaves an array as it is."""
        return self == TensorView()

    def of(self, value: Value) -> Value:
        """Apply it to a numpy array. Writing to the result of a slice changes that array."""
        value = value[self.window] if self.window else value
        value = value if self.axes is None else value.transpose(self.axes)
        return value if self.shape is None else value.reshape(self.shape)

    def label(self, name: str) -> str:
        """What to call this view of a tensor, such as `qkv.weight[0:8, 0:4]`."""
        slices = ", ".join(f"{each.start}:{each.stop}" for each in self.window)
        return f"{name}[{slices}]" if slices else name


def numbers(value: Value) -> Array | None:
    """A value as an array of numbers, or None for text, sequences and the like."""
    if isinstance(value, np.ndarray | np.generic) and not is_text(value.dtype):
        return np.asarray(value)
    return None


def views(source: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[TensorView]:
    """The views that turn an array of shape `source` into `shape`: a reshape, then transposes."""
    if math.prod(source) != math.prod(shape):
        return
    yield TensorView(shape=None if source == shape else shape)
    moving = [axis for axis, size in enumerate(source) if size != 1]
    ones = [axis for axis, size in enumerate(source) if size == 1]
    sizes = [size for size in shape if size != 1]
    if len(moving) == len(sizes) <= 5:
        orders = islice(permutations(moving), 1, None)
        fitting = (order for order in orders if [source[axis] for axis in order] == sizes)
        for order in islice(fitting, _MOST_LAYOUTS):
            yield TensorView(axes=(*order, *ones), shape=shape)


def layouts(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """An array in each of the `views` that give it this shape."""
    return (view.of(array) for view in views(array.shape, shape))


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
    masked = is_mask(widened(expected))
    if not masked.any():
        return expected
    return np.where(
        masked & is_mask(widened(actual), MASK_IF_MATCHED), widened(actual), widened(expected)
    )


def magnitude(array: Array) -> float:
    """A number that is close for close arrays, in any layout, and that masks do not swamp."""
    flat, total = array.ravel("K"), 0.0
    for start in range(0, flat.size, _CHUNK):
        sizes = np.abs(widened(flat[start : start + _CHUNK])).astype(np.float32, copy=False)
        total += float(np.fmin(sizes, 1e4).sum(dtype=np.float64))
    return total / max(flat.size, 1)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A recorded tensor's shape, all of whose sizes are known."""
    return tuple(size for size in tensor.shape or () if isinstance(size, int))


def fits_in(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether an array of `shape` can be a slice of one of shape `whole`, or all of it."""
    return len(shape) == len(whole) and all(0 < a <= b for a, b in zip(shape, whole, strict=True))


def window_at(offsets: Iterable[SupportsInt], shape: Sequence[int]) -> Window:
    """The window of this shape that begins at these offsets."""
    return tuple(slice(int(at), int(at) + size) for at, size in zip(offsets, shape, strict=True))


def windows_with(part: Array, whole: Array, tolerance: Tolerance) -> Iterator[Window]:
    """The slices of `whole` that have the values of `part`, in order."""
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
