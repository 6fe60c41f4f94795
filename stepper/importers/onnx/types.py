"""Converts between ONNX's types, numpy's arrays and onnxruntime's `OrtValue`s."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper, numpy_helper
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.graph import Form, Shape, Tensor, Value
from stepper.values.conversion import check_shape, convert
from stepper.values.dtypes import Array, DType, is_numpys_own

_FORMS: dict[str | None, Form] = {
    "sequence_type": "sequence",
    "map_type": "map",
    "optional_type": "optional",
}
_PACKED = re.compile(r"(?:float|u?int)([246])(?!\d)")
_RAW_TYPES = re.compile(r"bfloat|float[468]e|int[24]\b")


def numpy_dtype(element_type: int) -> DType | None:
    """The dtype of one of ONNX's element types, if it has one."""
    known = element_type in helper.get_all_tensor_dtypes()
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type)) if known else None


def bits_of(dtype: DType) -> int:
    """The bits in which ONNX stores one element."""
    narrow = _PACKED.match(dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize


def is_packed(dtype: DType) -> bool:
    """Whether ONNX stores elements in less than a byte each."""
    return _PACKED.match(dtype.name) is not None


def array_from_bytes(data: Array, element_type: int, shape: Sequence[int]) -> Array:
    """The tensor that ONNX stores as these bytes, sharing their memory unless they are packed."""
    dtype, count = numpy_dtype(element_type), math.prod(shape)
    if dtype is not None and len(data) >= count * dtype.itemsize and not is_packed(dtype):
        return np.frombuffer(data, dtype, count).reshape(shape)
    packed = TensorProto(data_type=element_type, dims=shape, raw_data=bytes(data))
    return numpy_helper.to_array(packed)


def _inner(kind: TypeProto) -> TypeProto | None:
    """The type of what a sequence, map or optional holds."""
    match kind.WhichOneof("value"):
        case "sequence_type":
            return kind.sequence_type.elem_type
        case "optional_type":
            return kind.optional_type.elem_type
        case "map_type":
            return kind.map_type.value_type
    return None


def dtype_of(kind: TypeProto) -> DType | None:
    """The dtype of a tensor, or of the tensors in a sequence, map or optional."""
    while (inner := _inner(kind)) is not None:
        kind = inner
    return numpy_dtype(kind.tensor_type.elem_type)


def shape_of(kind: TypeProto) -> Shape | None:
    """A tensor's shape, or that of the tensors in a sequence or an optional."""
    while not kind.HasField("map_type") and (inner := _inner(kind)) is not None:
        kind = inner
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    )


def declare(tensor: Tensor, kind: TypeProto) -> None:
    """Give a tensor the form, dtype and shape of a type."""
    tensor.form = _FORMS.get(kind.WhichOneof("value"), "dense")
    tensor.dtype, tensor.shape = dtype_of(kind), shape_of(kind)


def type_key(value: Value) -> Hashable:
    """Equal for values of the same ONNX type, shapes aside."""
    is_array = isinstance(value, np.ndarray)
    key: Hashable = value.dtype if is_array else type_of(value).SerializeToString()
    return key


def type_of(value: Value, element: int = TensorProto.FLOAT, *, shaped: bool = False) -> TypeProto:
    """A value's type. `element` stands in where a value is empty and cannot tell."""
    if value is None:
        return helper.make_optional_type_proto(helper.make_tensor_type_proto(element, None))
    if isinstance(value, list):
        held = type_of(value[0]) if value else helper.make_tensor_type_proto(element, None)
        return helper.make_sequence_type_proto(held)
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        key_type = TensorProto.STRING if isinstance(key, str) else TensorProto.INT64
        return helper.make_map_type_proto(key_type, type_of(_map_item(item)))
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_type_proto(element, value.shape if shaped else None)


def _map_item(item: Any) -> Value:
    # onnxruntime hands a map's float32 items out as Python floats.
    if isinstance(item, str):
        return np.array(item, object)
    return np.asarray(item, np.float32 if type(item) is float else None)


def fit(value: Any, kind: TypeProto) -> Value:
    """A private copy of the user's value, as onnxruntime takes a value of this type."""
    inner = _inner(kind)
    if inner is None:
        array = convert(value, dtype_of(kind))
        check_shape(array.shape, shape_of(kind))
        return array
    if kind.HasField("optional_type"):
        return None if value is None else fit(value, inner)
    if kind.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise StepperError("a sequence takes a list")
        return [fit(item, inner) for item in value]
    if not isinstance(value, dict):
        raise StepperError("a map takes a dict")
    keys = convert(list(value), numpy_dtype(kind.map_type.key_type)).tolist()
    return dict(zip(keys, convert(list(value.values()), dtype_of(inner)), strict=True))


# `OrtValue`s, also of the types that onnxruntime has no numpy form of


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
