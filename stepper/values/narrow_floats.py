"""Rounds float32 arrays to what a narrower dtype holds. The results are float32 again."""

from __future__ import annotations

import numpy as np

from stepper.errors import StepperError, import_extra
from stepper.values.dtypes import Array, DType, float_info

NARROW_TYPES = ("float16", "bfloat16")

#: Arrays are worked on in pieces that stay in the processor's cache.
_PIECE = 1 << 16
#: Below this many elements, numpy's own conversion is the quicker.
_SMALL = 1 << 10
_EXPONENT, _SIGN = np.uint32(0x7F800000), np.uint32(0x80000000)


def narrow_type(name: str) -> DType:
    """The dtype of one of `NARROW_TYPES`."""
    if name not in NARROW_TYPES:
        raise StepperError(f"Convert to {' or '.join(map(repr, NARROW_TYPES))}, not {name!r}.")
    return np.dtype(import_extra("ml_dtypes", "onnx").bfloat16 if name == "bfloat16" else name)


def rounded(array: Array, dtype: DType) -> Array:
    """The values after a cast to `dtype`, with Inf for those that are too large."""
    with np.errstate(all="ignore"):
        if dtype != np.float16 or array.size < _SMALL:
            return array.astype(dtype).astype(np.float32)
        flat, result = array.reshape(-1), np.empty(array.size, np.float32)
        for start in range(0, array.size, _PIECE):
            _round_to_half(flat[start : start + _PIECE], result[start : start + _PIECE])
    return result.reshape(array.shape)


def _round_to_half(values: Array, out: Array) -> None:
    """Several times as fast as numpy's conversion, which goes element by element.

    Adding a number that is 2**13 times as large pushes 13 of float32's 23 bits off the end.
    """
    bits = values.view(np.uint32)
    powers = (bits & _EXPONENT).view(np.float32)
    large = np.flatnonzero(powers >= 2.0**15) if powers.max() >= 2.0**15 else None
    np.maximum(powers, 2.0**-14, out=powers)
    powers *= 1.5 * 2**13
    np.add(values, powers, out=out)
    out -= powers
    # A zero keeps its sign.
    signed = out.view(np.uint32)
    signed |= bits & _SIGN
    if large is not None:
        out[large] = values[large].astype(np.float16)


def clamped(array: Array, dtype: DType) -> Array:
    """Round as `rounded` does, but no nonzero finite number becomes Inf or 0.

    Converters to half precision treat constants in this way.
    """
    info, result = float_info(dtype), np.asarray(rounded(array, dtype), order="C")
    flat, out = array.reshape(-1), result.reshape(-1)
    for start in range(0, array.size, _PIECE):
        old, new = flat[start : start + _PIECE], out[start : start + _PIECE]
        for lost, limit in ((new == 0, info.smallest_subnormal), (np.isinf(new), info.max)):
            at = np.flatnonzero(lost)
            at = at[old[at] != new[at]]
            new[at] = np.copysign(float(limit), old[at])
    return result


def shortened(array: Array, dtype: DType) -> Array:
    """The values rounded to `dtype`'s precision, but with float32's range."""
    with np.errstate(all="ignore"):
        fractions, exponents = np.frexp(array)
        return np.asarray(np.ldexp(rounded(np.asarray(fractions), dtype), exponents))
