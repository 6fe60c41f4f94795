"""When two values are the same but for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from stepper.graph import Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, DType, float_info, is_float, is_text, widened

_SAMPLE = 4096
_CHUNK = 1 << 20


class Tolerance(NamedTuple):
    """Elements agree if `|a - b| <= atol + rtol * (|a| + scale)`. The looser compares greater."""

    rtol: float
    atol: float

    @staticmethod
    def of(values: Iterable[Value]) -> Tolerance:
        """That of the narrowest dtype among these values."""
        return max((_for_dtype(a.dtype) for a in arrays_in(list(values))), default=EXACT)


EXACT = Tolerance(0.0, 0.0)
_BY_MANTISSA_BITS = (
    (52, Tolerance(1e-9, 1e-12)),
    (23, Tolerance(1e-4, 1e-6)),
    (10, Tolerance(1e-2, 1e-3)),
    (7, Tolerance(4e-2, 4e-3)),
    (0, Tolerance(0.25, 0.03)),
)


@cache
def _for_dtype(dtype: DType) -> Tolerance:
    if not is_float(dtype):
        return EXACT
    return next(limit for bits, limit in _BY_MANTISSA_BITS if float_info(dtype).nmant >= bits)


def scale_of(array: Array) -> float:
    """The size of a tensor's larger elements, leaving out zeros, outliers and masks."""
    # An odd stride does not fall in step with the usual sizes of axes.
    sample = widened(array.flat[:: array.size // _SAMPLE | 1])
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if sample.size and sample.dtype.kind == "f":
        # A mask is a huge negative number, with nothing like it on the positive side.
        sample = sample[sample > -max(1e3, 100 * float(sample.max()))]
    if not sample.size:
        return 0.0
    return float(np.sort(np.abs(sample))[math.ceil(0.9 * (sample.size - 1))])


class Difference(NamedTuple):
    #: The largest error as a multiple of what is allowed, so 1 or less is agreement.
    excess: float
    #: Where that is, if the shapes are equal.
    where: tuple[int, ...] | None = None
    elements: int = 0


def compare_arrays(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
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
    """As `compare_arrays`, for values of any kind."""
    left, right = list(arrays_in(expected)), list(arrays_in(actual))
    if len(left) != len(right):
        return Difference(math.inf)
    differences = (compare_arrays(a, b, tolerance) for a, b in zip(left, right, strict=True))
    return max(differences, key=lambda difference: difference.excess, default=Difference(0.0))
