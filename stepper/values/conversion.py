"""Converts what the user gives to a tensor's dtype, or says why it does not fit."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepper.errors import StepperError
from stepper.graph import Shape, Tensor, Value
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue, shape_text
from stepper.values.dtypes import (
    Array,
    DType,
    is_float,
    is_integer,
    is_numpys_own,
    is_text,
    widened,
)


def convert(value: Any, dtype: DType | None, text: type[str | bytes] = str) -> Array:
    """A new C-ordered array of `dtype`. Floats may be rounded; any other change is an error."""
    if type(value) is np.ndarray and value.dtype == dtype and not is_text(value.dtype):
        return value.copy()
    try:
        # As objects, numbers mixed in with text stay numbers, and trailing NULs survive.
        given = np.asarray(value, object if dtype is not None and is_text(dtype) else None)
    except (ValueError, TypeError) as error:
        raise StepperError(f"it is not an array ({error})") from error
    if dtype is None:
        dtype = given.dtype
    if is_text(dtype):
        return _convert_text(given, text)
    if given.dtype == np.dtype("V1"):
        # np.save writes float8 and narrower types as bare bytes.
        if is_numpys_own(dtype) or dtype.itemsize != 1:
            raise StepperError(f"its bytes have no dtype, and are not {dtype.name}")
        return given.view(dtype).copy()
    if not (is_float(given.dtype) or is_integer(given.dtype) or given.dtype == bool):
        raise StepperError(f"{value!r:.60} is not a number that fits {dtype.name}")
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise StepperError(f"complex numbers do not fit {dtype.name}")
    wide = widened(given)
    with np.errstate(all="ignore"):
        converted = wide.astype(dtype, order="C")
        if is_float(dtype):
            changed = (np.isinf(wide) != np.isinf(converted)) | (
                np.isnan(wide) != np.isnan(converted)
            )
        else:
            changed = widened(converted) != wide
    if changed.any():
        raise StepperError(f"{wide[changed].flat[0]} does not fit {dtype.name}")
    return converted


def _convert_text(given: Array, text: type[str | bytes]) -> Array:
    converted = np.empty(given.shape, object)
    for position, item in enumerate(given.flat):
        if isinstance(item, str):
            converted.flat[position] = item.encode() if text is bytes else str(item)
        elif isinstance(item, bytes):
            converted.flat[position] = bytes(item) if text is bytes else item.decode()
        else:
            raise StepperError(f"{item!r:.60} is not text")
    return converted


def check_shape(shape: tuple[int, ...], declared: Shape | None) -> None:
    """Raise a `StepperError` unless a shape fits a declared one, in which sizes may be free."""
    if declared is None or shape == declared:
        return
    if len(shape) != len(declared) or any(
        isinstance(wanted, int) and wanted != size
        for size, wanted in zip(shape, declared, strict=True)
    ):
        raise StepperError(f"shape {shape} does not fit the declared shape {shape_text(declared)}")


def convert_for(
    tensor: Tensor, value: Any, replaced: Array | None, text: type[str | bytes]
) -> Value:
    """Convert a value to a tensor's form, dtype and shape, or raise a `StepperError`.

    `replaced` is the tensor's present value, if any. `text` is the type of the framework's strings.
    """
    dtype = replaced.dtype if tensor.dtype is None and replaced is not None else tensor.dtype
    shape = tensor.shape if tensor.declared else None
    if tensor.form == "sparse":
        sparse = _convert_sparse(value, tensor, dtype, text)
        check_shape(tuple(sparse.dense_shape.tolist()), shape)
        return sparse
    if tensor.form == "ragged":
        return _convert_ragged(value, dtype, text)
    array = convert(value, dtype, text)
    # A file's declarations can be stale, so the shape that the tensor really has always fits.
    if replaced is None or array.shape != replaced.shape:
        check_shape(array.shape, shape)
    return array


def _convert_sparse(
    value: Any, tensor: Tensor, dtype: DType | None, text: type[str | bytes]
) -> SparseTensorValue:
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise StepperError("a sparse value is (indices, values) or (indices, values, shape)")
    int64 = np.dtype(np.int64)
    indices, values = convert(value[0], int64), convert(value[1], dtype, text)
    if len(value) == 3:
        shape = convert(value[2], int64)
    elif tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape):
        shape = convert(tensor.shape, int64)
    else:
        raise StepperError("its shape is not declared, so give (indices, values, shape)")
    if not indices.size:
        indices = indices.reshape(0, shape.size)
    if values.ndim != 1 or indices.shape != (values.size, shape.size):
        raise StepperError(f"indices {indices.shape} do not match values {values.shape}")
    if ((indices < 0) | (indices >= shape)).any():
        raise StepperError(f"an index lies outside the shape {tuple(shape.tolist())}")
    return SparseTensorValue(indices, values, shape)


def _convert_ragged(value: Any, dtype: DType | None, text: type[str | bytes]) -> RaggedTensorValue:
    if not isinstance(value, RaggedTensorValue):
        raise StepperError("a ragged tensor takes a RaggedTensorValue")
    splits = convert(value.row_splits, np.dtype(np.int64))
    if isinstance(value.values, RaggedTensorValue):
        return RaggedTensorValue(_convert_ragged(value.values, dtype, text), splits)
    return RaggedTensorValue(convert(value.values, dtype, text), splits)
