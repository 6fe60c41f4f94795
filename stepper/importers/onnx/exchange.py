"""Between arrays and `OrtValue`s, also for the types that onnxruntime has no numpy form of."""

from __future__ import annotations

import ctypes
import math
import re
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.onnx.types import array_from_bytes, bits_of, is_packed
from stepper.values.dtypes import Array, is_numpys_own

_RAW_TYPES = re.compile(r"bfloat|float[468]e|int[24]\b")


def is_raw(type_name: str) -> bool:
    """Whether values of a type, such as `tensor(bfloat16)`, can only be exchanged as bytes."""
    return bool(_RAW_TYPES.search(type_name))


def to_ortvalue(array: Array) -> OrtValue:
    """An array of numbers as an `OrtValue`, sharing its memory where it can."""
    array = np.asarray(array, order="C")
    if is_numpys_own(array.dtype):
        return OrtValue.ortvalue_from_numpy(array)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    if not is_packed(array.dtype):
        return OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{array.itemsize}"), element
        )
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, element)
    write_into(value, array)
    return value


def write_into(value: OrtValue, array: Array) -> None:
    """Copy an array into an `OrtValue` of the same type and shape."""
    if is_numpys_own(array.dtype):
        value.update_inplace(np.asarray(array, order="C"))
    elif value.device_name() == "cpu":
        _bytes_of(value)[:] = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    else:
        value.update_inplace(to_ortvalue(array))


def from_ortvalue(value: OrtValue) -> Value:
    """A copy of what an `OrtValue` holds, in numpy's form."""
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise StepperError(
            f"onnxruntime does not show what an OrtValue of {value.data_type()} holds."
        )
    if not is_raw(value.data_type()):
        return np.array(value.numpy())
    if value.device_name() != "cpu":
        on_cpu = OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
        on_cpu.update_inplace(value)
        value = on_cpu
    return array_from_bytes(_bytes_of(value).copy(), value.element_type(), value.shape())


def _bytes_of(value: OrtValue) -> Array:
    bits = bits_of(helper.tensor_dtype_to_np_dtype(value.element_type()))
    size = (math.prod(value.shape()) * bits + 7) // 8
    memory: Any = (ctypes.c_char * size).from_address(value.data_ptr()) if size else bytearray()
    return np.frombuffer(memory, np.uint8)
