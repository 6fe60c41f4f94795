"""When two values are the same but for rounding, and what an error is measured against.

`compare` judges any two values at the scale of their larger elements. A model's output may carry
its information elsewhere too, so `diff`, quantisation and `precision` judge it by its `Signal`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stepper.engine.traits import MASK, settings_of, traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue, arrays_in
from stepper.values.dtypes import Array, DType, float_info, is_float, is_text, widened

#: `atol` is at most this share of a tensor's scale, or it would swallow one that is small all over.
SHARE_OF_SCALE = 0.02
#: In a deep model, rounding can take this share of an output up to this many times the tolerance.
TAIL_SHARE, TAIL_SIZE = 0.01, 3
#: A dtype's own rounding is about this share of its `rtol`.
ROUNDING_SHARE = 0.1
# Channels are of another scale if a gap this wide sets them apart, and chance would seldom make it.
_GAP, _ODDS = 8, 300
# With this many elements a channel's scale is known, and this far below the largest needs no gap.
_MANY, _FAR_BELOW = 16, 16
# Channels this far below the largest are dead: float32 could not add them to it.
_DEAD = 1e-7
# An axis that is longer than this runs over time or samples, and has no channels.
_MOST_CHANNELS = 1 << 20
# An offset is taken off if it makes a row this many times stronger. Merely positive rows reach 4.
_OFFSET_POWER = 5
# A class is clearly the best if it leads by this share of its row's spread.
_CLEAR_LEAD = 0.01
# In fewer rows than this, chance could change most choices, or make an offset.
_FEWEST_ROWS = 8
_SAMPLE = 4096
_CHUNK = 1 << 20


class Tolerance(NamedTuple):
    """Elements agree if `|a - b| <= atol + rtol * max(|a|, scale)`. The looser is greater."""

    rtol: float
    atol: float

    def allowed(self, expected: Array, scale: float | Array) -> Array:
        """The largest error that each of these elements may have."""
        return np.asarray(self.atol + self.rtol * np.maximum(np.abs(expected), scale))

    @staticmethod
    def of(values: Iterable[Value]) -> Tolerance:
        """That of the narrowest dtype among these values."""
        return max((Tolerance.of_dtype(a.dtype) for a in arrays_in(list(values))), default=EXACT)

    @staticmethod
    @cache
    def of_dtype(dtype: DType) -> Tolerance:
        """That of one dtype. All but floats are exact."""
        if not is_float(dtype):
            return EXACT
        return next(limit for bits, limit in _BY_MANTISSA_BITS if float_info(dtype).nmant >= bits)


EXACT = Tolerance(0.0, 0.0)
_BY_MANTISSA_BITS = (
    (52, Tolerance(1e-9, 1e-12)),
    (23, Tolerance(1e-4, 1e-6)),
    (10, Tolerance(1e-2, 1e-3)),
    (7, Tolerance(4e-2, 4e-3)),
    (0, Tolerance(0.25, 0.03)),
)


class Limits(NamedTuple):
    """Tolerances that the user chose over those of the dtypes."""

    rtol: float | None = None
    atol: float | None = None

    def over(self, tolerance: Tolerance) -> Tolerance:
        """A dtype's tolerance, with the parts that the user chose replaced."""
        rtol, atol = self
        return Tolerance(
            tolerance.rtol if rtol is None else rtol, tolerance.atol if atol is None else atol
        )


# Models write a huge negative number where they mean -Inf: -10000, -1e9 or the dtype's lowest. How
# huge it must be to count as a mask depends on what else is known, and on what a mistake costs.
#: The bound for an element that the other model has masked, which is good evidence by itself.
MASK_IF_MATCHED = -9e3
#: The bound for `precision`. It takes in -1e9 once scores are added to it, or it has been scaled.
#: There a mask only steers the search and words a reason, and a trial decides the verdict.
MASK_FOR_SEARCH = -1e8


def is_mask(array: Array, bound: float = MASK) -> Array:
    """Which elements are masks, -Inf among them. The default is safe to excuse an error by."""
    return np.asarray(array <= bound)


def is_ordinary(array: Array) -> Array:
    """Which elements of a widened array set its scale: those that are finite, and no masks.

    Here a mask is any negative number that is far from the largest element. Leaving one out only
    makes the scale smaller and the comparison stricter, so even -10000 counts.
    """
    finite = np.isfinite(array)
    if array.dtype.kind != "f" or not finite.any():
        return np.asarray(finite)
    largest = float(array.max(where=finite, initial=-np.inf))
    bound = max(1e3, 100 * largest, min(-10 * largest, -MASK))
    return np.asarray(finite & (array > np.float64(-bound)))


def scale_of(array: Array) -> float:
    """The size of a tensor's larger elements, leaving out zeros, outliers and masks."""
    # An odd stride does not fall in step with the usual sizes of axes.
    sample = widened(array.flat[:: array.size // _SAMPLE | 1])
    sample = sample[is_ordinary(sample) & (sample != 0)]
    if not sample.size:
        return 0.0
    return float(np.sort(np.abs(sample))[math.ceil(0.9 * (sample.size - 1))])


class Difference(NamedTuple):
    """How far a value is from the one that was expected."""

    #: The largest error as a multiple of what is allowed, so 1 or less is agreement.
    excess: float
    #: Where that is, if the shapes are equal.
    where: tuple[int, ...] | None = None
    #: How many elements are further off than is allowed.
    elements: int = 0


def compare_arrays(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    """How far two arrays are apart. NaN equals NaN, and unlike shapes are infinitely apart."""
    if expected.shape != actual.shape or is_text(expected.dtype) != is_text(actual.dtype):
        return Difference(math.inf)
    exact = not (is_float(expected.dtype) and is_float(actual.dtype))
    if is_float(expected.dtype) != is_float(actual.dtype):
        # Whole numbers are exact, as far as the other side can hold them.
        dtype = expected.dtype if is_float(expected.dtype) else actual.dtype
        with np.errstate(all="ignore"):
            expected, actual = (widened(array).astype(dtype) for array in (expected, actual))
    left, right = expected.reshape(-1), actual.reshape(-1)
    if is_text(left.dtype):
        left, right = (np.array([*map(_as_bytes, side)], object) for side in (left, right))
    scale = None
    worst, where, elements = 0.0, 0, 0
    for start in range(0, left.size, _CHUNK):
        a, b = left[start : start + _CHUNK], right[start : start + _CHUNK]
        if not is_text(a.dtype):
            a, b = widened(a), widened(b)
        with np.errstate(all="ignore"):
            same = (a == b) | ((a != a) & (b != b))
            if same.all():
                continue
            if exact:
                excess = np.where(same, 0.0, np.inf)
            else:
                scale = scale_of(expected) if scale is None else scale
                a = a.astype(np.result_type(a, b, np.float32), copy=False)
                excess = np.abs(a - b) / tolerance.allowed(a, scale)
                excess = np.where(same, 0.0, np.where(np.isnan(excess), np.inf, excess))
        elements += int(np.count_nonzero(excess > 1))
        if excess.max() > worst:
            worst, where = float(excess.max()), start + int(excess.argmax())
    index = tuple(map(int, np.unravel_index(where, expected.shape))) if expected.size else None
    return Difference(worst, index, elements)


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def compare(expected: Value, actual: Value, tolerance: Tolerance) -> Difference:
    """As `compare_arrays`, for values of any kind. Wrong elements are counted over all parts."""
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return compare_arrays(expected, actual, tolerance)
    (labels, left), (other_labels, right) = _parts(expected), _parts(actual)
    if labels != other_labels or len(left) != len(right):
        return Difference(math.inf)
    differences = [compare_arrays(a, b, tolerance) for a, b in zip(left, right, strict=True)]
    worst = max(differences, key=lambda difference: difference.excess, default=Difference(0.0))
    return worst._replace(elements=sum(difference.elements for difference in differences))


def _parts(value: Value) -> tuple[list[object], list[Array]]:
    """What says where a value's elements are, such as keys and indices, and the elements."""
    if isinstance(value, SparseTensorValue):
        return [value.indices.tolist(), value.dense_shape.tolist()], [value.values]
    if isinstance(value, RaggedTensorValue):
        labels, arrays = _parts(value.values)
        return [value.row_splits.tolist(), *labels], arrays
    if isinstance(value, Mapping):
        keys = sorted(value)
        items = [value[key] for key in keys]
        if all(map(np.isscalar, items)):
            return [keys], [np.array(items)]
        labels, arrays = _parts(items)
        return [keys, *labels], arrays
    if isinstance(value, list | tuple):
        parts = [*map(_parts, value)]
        return [x for labels, _ in parts for x in labels], [a for _, each in parts for a in each]
    return [], list(arrays_in(value))


# What an output's errors are measured against


class Channels(NamedTuple):
    """Some places along one axis."""

    axis: int
    indices: Array

    @property
    def key(self) -> tuple[slice | Array, ...]:
        """What picks them out of an array."""
        return (*[slice(None)] * self.axis, self.indices)


class Errors(NamedTuple):
    """How far each element of an array is off, and how far it may be."""

    sizes: Array
    allowed: Array

    @classmethod
    def between(cls, expected: Array, actual: Array, allowed: Array) -> Errors:
        """NaN equals NaN. Any other error that is no number is infinite."""
        with np.errstate(all="ignore"):
            same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
            sizes = np.where(same, 0, np.abs(expected - actual))
        sizes[np.isnan(sizes)] = np.inf
        return cls(sizes, np.where(np.isfinite(allowed), allowed, 0))

    @property
    def excess(self) -> Array:
        """Each error as a multiple of what is allowed."""
        with np.errstate(all="ignore"):
            zeros = np.zeros_like(self.sizes)
            return np.asarray(np.divide(self.sizes, self.allowed, zeros, where=self.sizes != 0))

    def difference(self) -> Difference:
        """The worst element, and how many are further off than is allowed."""
        excess = self.excess
        where = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        return Difference(float(excess[where]), where, int(np.count_nonzero(excess > 1)))


class Signal:
    """What carries the information in an output. Another value must be near in each respect:

    - as a whole;
    - in each group of `small_channels`, such as scores beside pixel boxes, at the group's scale;
    - without the mean along an axis, if that is most of it, as in GPT-2's logits or air pressures;
    - in its choices: where rows are scores for classes, most must keep their best class.
    """

    def __init__(
        self,
        expected: Value,
        *,
        has_channels: bool = True,
        has_rows: bool = True,
        class_axis: int | None = None,
        joined: Sequence[Value] = (),
    ) -> None:
        """Unless it `has_channels` or `has_rows`, no small channel or offset is looked for.

        `joined` has the values that were concatenated to make it, if any were.
        """
        self.expected = np.asarray(expected) if isinstance(expected, np.generic) else expected
        self.class_axis = class_axis
        self.small_channels: list[Channels] = []
        #: The axes along which elements share an offset that is over twice their spread, each
        #: with the scale of what is left without it.
        self.offset_axes: dict[int, float] = {}
        #: The value in a dtype that numpy computes with, if it is an array of real floats.
        self.floats = floats = _real_floats(self.expected)
        if floats is None:
            return
        self._ordinary = is_ordinary(floats)
        # Less than this share of an element may be the reference's own rounding.
        self._resolution = max(1e-5, 2 * float(float_info(self.expected.dtype).eps))
        if has_channels:
            values = np.where(self._ordinary, floats, 0)
            self.small_channels = [*_small_channels(values), *_small_pieces(values, joined)]
        for axis in _axes_of_rows(floats.shape, class_axis) if has_rows else ():
            sample = next(_blocks(floats.shape, axis))
            values, ordinary = floats[sample], self._ordinary[sample]
            centred = _centred(values, ordinary, axis)
            spread, whole = _mean_square(centred[ordinary]), _mean_square(values[ordinary])
            if self._resolution**2 * whole < spread < whole / _OFFSET_POWER:
                self.offset_axes[axis] = scale_of(centred)

    @classmethod
    def of(
        cls, output: Tensor, value_of: Callable[[Tensor], Value], expected: Value = None
    ) -> Signal:
        """That of a graph's output, whose `pieces_of` have the values that `value_of` gives.

        So has the output itself, unless another value is `expected`.
        """
        expected = value_of(output) if expected is None else expected
        joined = [*map(value_of, pieces_of(output))]
        shape = expected.shape if isinstance(expected, np.ndarray) else ()
        return cls(expected, class_axis=_class_axis(output.node, shape), joined=joined)

    def like(self, actual: Value) -> Array | None:
        """Another value as `floats` is, if both are such arrays and have one shape."""
        floats = _real_floats(actual)
        if floats is None or self.floats is None or floats.shape != self.floats.shape:
            return None
        return floats

    def without_offset(self, array: Array, axis: int) -> Array:
        """An array of the output's shape, less its mean along one axis."""
        return _centred(array, self._ordinary, axis)

    def lost_choices(self, actual: Array) -> Array | None:
        """Which elements were clearly their row's best and no longer are, if that is most rows."""
        floats, axis = self.floats, self.class_axis
        if floats is None or axis is None:
            return None
        best = floats.argmax(axis, keepdims=True)
        is_changed = best != actual.argmax(axis, keepdims=True)
        if 2 * np.count_nonzero(is_changed) <= _FEWEST_ROWS:
            return None
        ranked = np.partition(floats, -2, axis)
        first, second = ranked.take([-1], axis), ranked.take([-2], axis)
        with np.errstate(all="ignore"):
            spread = _centred(floats, self._ordinary, axis).std(axis, keepdims=True)
            is_clear = first - second > _CLEAR_LEAD * spread + self._resolution * np.abs(first)
        if 2 * np.count_nonzero(is_changed & is_clear) <= max(is_clear.size, _FEWEST_ROWS):
            return None
        lost = np.zeros(floats.shape, bool)
        np.put_along_axis(lost, best, is_changed & is_clear, axis)
        return lost

    def errors(self, actual: Array, tolerance: Tolerance, *, offset_share: float = 0) -> Errors:
        """Each element's error, in the respect in which it is furthest off.

        `offset_share` is the share of a row's offset that still counts towards the row's scale.
        """
        floats = self.floats
        assert floats is not None
        errors = Errors(np.empty_like(floats, np.result_type(floats, actual)), self._scales())
        for block in _blocks(floats.shape, None):
            allowed = tolerance.allowed(floats[block], errors.allowed[block])
            whole = Errors.between(floats[block], actual[block], allowed)
            errors.sizes[block], errors.allowed[block] = whole
        for axis, spread in self.offset_axes.items():
            for block in _blocks(floats.shape, axis):
                # A NaN is wrong already, and must not spread to its row through the mean.
                ordinary = self._ordinary[block] & np.isfinite(actual[block])
                a, b = (_centred(each[block], ordinary, axis) for each in (floats, actual))
                with np.errstate(all="ignore"):
                    scale = np.fmax(spread, offset_share * np.abs(floats[block] - a))
                centred = Errors.between(a, b, tolerance.allowed(a, scale))
                so_far = Errors(errors.sizes[block], errors.allowed[block])
                is_worse = centred.excess > so_far.excess
                for view, values in zip(so_far, centred, strict=True):
                    np.copyto(view, values, where=is_worse)
        if (lost := self.lost_choices(actual)) is not None:
            errors.sizes[lost] = np.inf
        return errors

    def _scales(self) -> Array:
        """The scale of each element: the tensor's, or that of its small channels."""
        floats = self.floats
        assert floats is not None
        scales = np.full_like(floats, scale_of(floats))
        for channels in self.small_channels:
            scales[channels.key] = np.minimum(scales[channels.key], scale_of(floats[channels.key]))
        return scales

    def compare(self, actual: Value, tolerance: Tolerance) -> Difference:
        """How far another value is off, in the respect in which it is furthest.

        A large offset costs a row some of its digits in any dtype, which is allowed for.
        """
        is_plain = not (self.small_channels or self.offset_axes)
        floats = self.like(actual)
        if floats is None or (is_plain and self.lost_choices(floats) is None):
            return compare(self.expected, actual, tolerance)
        return self.errors(floats, tolerance, offset_share=ROUNDING_SHARE).difference()


def pieces_of(output: Tensor) -> Sequence[Tensor]:
    """The tensors that are concatenated to make an output, such as boxes and their scores."""
    node = output.node
    while node.op_kind in ("identity", "cast") and node.inputs:
        node = node.inputs[0].node
    return node.inputs if traits_of(node).joins else ()


def _real_floats(value: Value) -> Array | None:
    if not (isinstance(value, np.ndarray | np.generic) and is_float(value.dtype) and value.size):
        return None
    floats = widened(np.asarray(value))
    return floats if floats.dtype.kind == "f" else None


def _axes_of_rows(shape: tuple[int, ...], class_axis: int | None) -> list[int]:
    """The axes along which an offset is looked for. An image has none: a flat one is all offset."""
    if class_axis is None and len(shape) == 4 and {shape[1], shape[3]} & {1, 3}:
        return []
    # Scores are worth only their differences, however few. Elsewhere few may be close by chance.
    usual = 1 if len(shape) > 3 else len(shape) - 1
    scores = usual if class_axis is None else class_axis % len(shape)
    return [a for a, size in enumerate(shape) if size >= _FEWEST_ROWS or (size > 1 and a == scores)]


def _blocks(shape: tuple[int, ...], whole_axis: int | None) -> Iterator[Any]:
    """Keys that cut a large array into even samples of itself, and leave one axis uncut."""
    axes = [a for a in range(len(shape)) if a != whole_axis]
    if not axes:
        yield ...
        return
    axis = max(axes, key=shape.__getitem__)
    count = min(shape[axis], math.ceil(math.prod(shape) / _CHUNK))
    yield from ((*[slice(None)] * axis, slice(first, None, count)) for first in range(count))


def _centred(array: Array, ordinary: Array, axis: int) -> Array:
    """Each row less the mean of its ordinary elements, and with 0 for the others."""
    with np.errstate(all="ignore"):
        total = array.sum(axis, np.float64, keepdims=True, where=ordinary)
        means = total / np.maximum(ordinary.sum(axis, keepdims=True), 1)
        return np.where(ordinary, array - means.astype(array.dtype), 0)


def _mean_square(array: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.square(array, dtype=np.float64).sum()) / max(array.size, 1)


def _small_channels(values: Array) -> Iterator[Channels]:
    """Along each axis, each group of channels that is of one scale and far below the largest."""
    for axis in (axis for axis, size in enumerate(values.shape) if 1 < size <= _MOST_CHANNELS):
        others = tuple(other for other in range(values.ndim) if other != axis)
        counts = np.count_nonzero(values, others) if others else (values != 0).astype(int)
        axes = range(values.ndim)
        squares = np.einsum(values, axes, values, axes, [axis], dtype=np.float64)
        sizes = np.sqrt(squares / np.maximum(counts, 1))
        is_probability = (values.min(others) >= 0) & (values.max(others) <= 1)
        left = np.argsort(-sizes)[: np.count_nonzero(sizes > _DEAD * sizes.max())]
        groups = []
        while left.size:
            # Probabilities share the scale of 1, however small some of them are.
            is_one_scale = is_probability[left].all()
            end = left.size if is_one_scale else _end_of_scale(sizes[left], counts[left])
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


def _small_pieces(values: Array, joined: Sequence[Value]) -> Iterator[Channels]:
    """The concatenated pieces that are far below the whole. One element is enough for that."""
    shapes = [np.shape(piece) for piece in joined if np.ndim(piece) == values.ndim]
    axes = (a for a, size in enumerate(values.shape) if sum(s[a] for s in shapes) == size)
    if (axis := next(axes, None)) is not None:
        ends = np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int)
        pieces = [Channels(axis, each) for each in np.split(np.arange(values.shape[axis]), ends)]
        sizes = [math.sqrt(_mean_square(values[piece.key])) for piece in pieces]
        largest = max(sizes)
        for piece, size in zip(pieces, sizes, strict=True):
            if _DEAD * largest < size <= largest / _GAP:
                yield piece


def _class_axis(node: Node, shape: tuple[int, ...]) -> int | None:
    """The axis of the classes, if this node's output looks like scores for some."""
    node = _before_reshapes(node)
    terms = [_before_reshapes(tensor.node) for tensor in node.inputs]
    is_bias = node.op_kind == "add" and any(t.role in (Role.CONSTANT, Role.VARIABLE) for t in terms)
    is_linear = any(
        n.op_kind in ("gemm", "linear", "matmul") for n in (terms if is_bias else [node])
    )
    if node.op_kind in ("softmax", "logsoftmax"):
        axis = int(settings_of(node).get("axis", -1))
    elif len(shape) == 2 or (len(shape) in (1, 3) and is_linear):
        axis = -1
    else:
        return None
    return axis if -len(shape) <= axis < len(shape) and shape[axis] > 1 else None


def _before_reshapes(node: Node) -> Node:
    while traits_of(node).layout and node.op_kind != "transpose" and node.inputs:
        node = node.inputs[0].node
    return node
