"""The dtypes of native tensors, which are numpy's and bfloat16, and the dtypes of Python values."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepper.errors import StepperError
from stepper.kernels.op import ANYTHING
from stepper.values.dtypes import DType, dtype_name, dtype_named, is_text, kind_of

float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
half, double = float16, float64
int8, int16 = np.dtype("int8"), np.dtype("int16")
int32, int64 = np.dtype("int32"), np.dtype("int64")
uint8, uint16 = np.dtype("uint8"), np.dtype("uint16")
uint32, uint64 = np.dtype("uint32"), np.dtype("uint64")
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")
bool = np.dtype("bool")
#: The elements are `bytes`.
string = np.dtype(object)


class DTypeError(StepperError, TypeError):
    """An operand has a dtype that its op, or another operand, does not allow."""


def as_dtype(given: Any) -> DType:
    """The dtype that `given` stands for: a name, a numpy type, or a Python type.

    >>> print(st.as_dtype("int64"), st.as_dtype(float))
    int64 float32
    """
    if given is float or given is int:
        return float32 if given is float else int32
    if isinstance(given, str) and given == "string":
        return string
    if isinstance(given, str) and given == "bfloat16":
        return dtype_named(given)
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and is_text(dtype):
        return string
    if dtype is None or kind_of(dtype) not in ANYTHING:
        raise DTypeError(f"{given!r:.60} is not a dtype that a native tensor can have.")
    return dtype.newbyteorder("=")


def natural_dtype(value: Any) -> DType:
    """The default dtype of a value: numpy's own, float32 for a float, and int32 for an integer."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise StepperError(f"{value!r:.60} has rows of different lengths.") from error
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind == array.dtype.kind:
        return as_dtype(first.dtype)
    if array.dtype == object and not isinstance(first, str | bytes):
        raise DTypeError(f"{value!r:.60} is not a tensor, a number, text, or a list of those.")
    if array.dtype.kind == "f":
        return float32
    if array.dtype.kind == "i" and (array == array.astype(int32)).all():
        return int32
    return as_dtype(array.dtype)


def as_index_dtype(given: Any) -> DType:
    """As `as_dtype`, but only int32 and int64 are accepted."""
    dtype = as_dtype(given)
    if dtype not in (int32, int64):
        raise DTypeError(f"Sizes and indices are int32 or int64, not {dtype_name(dtype)}.")
    return dtype
