"""When two values are the same but for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from stepper.graph import Value
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue, arrays_in
from stepper.values.dtypes import Array, DType, float_info, is_float, is_text, widened

#: `atol` is at most this share of a tensor's scale, or it would swallow one that is small all over.
SHARE_OF_SCALE = 0.02
#: In a deep model, rounding can take this share of an output up to this many times the tolerance.
TAIL_SHARE, TAIL_SIZE = 0.01, 3
_SAMPLE = 4096
_CHUNK = 1 << 20


class Tolerance(NamedTuple):
    """Elements agree if `|a - b| <= atol + rtol * (|a| + scale)`. The looser compares greater."""

    rtol: float
    atol: float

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


def scale_of(array: Array) -> float:
    """The size of a tensor's larger elements, leaving out zeros, outliers and masks."""
    # An odd stride does not fall in step with the usual sizes of axes.
    sample = widened(array.flat[:: array.size // _SAMPLE | 1])
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if sample.size and sample.dtype.kind == "f":
        # A mask is a huge negative number, with nothing like it on the positive side.
        sample = sample[sample > np.float64(-max(1e3, 100 * float(sample.max())))]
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
    floor = None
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
                floor = floor or tolerance.atol + tolerance.rtol * scale_of(expected)
                a = a.astype(np.result_type(a, b, np.float32), copy=False)
                excess = np.abs(a - b) / (floor + tolerance.rtol * np.abs(a))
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
