"""What kind a dtype is, the narrow ones of ml_dtypes included."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from stepper.errors import import_extra

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]


# ml_dtypes' types (bfloat16, float8, int4) have no numpy kind of their own, so names decide.
@cache
def is_float(dtype: DType) -> bool:
    """Whether a dtype is a real or complex floating-point one."""
    return dtype.name.startswith(("float", "bfloat", "complex"))


@cache
def is_integer(dtype: DType) -> bool:
    """Whether a dtype is a signed or unsigned integer."""
    return dtype.name.startswith(("int", "uint"))


def kind_of(dtype: DType) -> str:
    """numpy's letter for a dtype's kind, with bfloat16 among the floats."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def is_text(dtype: DType) -> bool:
    """Whether a dtype holds strings or bytes, as objects do here."""
    return dtype.kind in "OSUT"


def dtype_name(dtype: DType | None) -> str:
    """A dtype as the user sees it, or `?` if it is not known."""
    if dtype is None:
        return "?"
    return "string" if is_text(dtype) else dtype.name


def dtype_named(name: str) -> DType:
    """The dtype of this name, which may be one of ml_dtypes'."""
    if name in np.sctypeDict:
        return np.dtype(name)
    narrow: type[np.generic] = getattr(import_extra("ml_dtypes", "onnx"), name)
    return np.dtype(narrow)


def is_numpys_own(dtype: DType) -> bool:
    """Whether a dtype comes from numpy, and not from ml_dtypes."""
    return dtype.type.__module__ == "numpy"


def float_info(dtype: DType) -> np.finfo[Any]:
    """The limits and the precision of any floating-point dtype."""
    if is_numpys_own(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    info: np.finfo[Any] = ml_dtypes.finfo(dtype)
    return info


def widened(array: Array) -> Array:
    """The same numbers in a dtype that all of numpy's functions take."""
    if array.dtype == np.float16 or not is_numpys_own(array.dtype):
        if array.dtype.name.startswith("complex"):
            return array.astype(np.complex64)
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array
