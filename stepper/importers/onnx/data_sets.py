"""Reads the inputs in one of ONNX's `test_data_set_N` folders."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, numpy_helper

from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.text import counted
from stepper.values.files import protect

_READERS: dict[str, tuple[Any, Callable[[Any], Value]]] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


def read_test_data(
    folder: Path, inputs: Sequence[Tensor], types: Mapping[Tensor, onnx.TypeProto]
) -> dict[Tensor, Value]:
    """`input_N.pb` is the input whose name it holds, or else the one at that position."""
    feeds = {}
    by_name = {tensor.name: tensor for tensor in inputs}
    for file in sorted(folder.glob("input_*.pb")):
        number = file.stem.removeprefix("input_")
        if not number.isdecimal() or int(number) >= len(inputs):
            raise StepperError(f"{file} is not one of the model's {counted(len(inputs), 'input')}.")
        protect(file, "a file of feeds that is open")
        tensor = inputs[int(number)]
        name, value = _read(file, types.get(tensor, onnx.TypeProto()))
        feeds[by_name.get(name, tensor)] = value
    if not feeds:
        raise StepperError(f"{folder} has no input_0.pb.")
    return feeds


def _read(file: Path, kind: onnx.TypeProto) -> tuple[str, Value]:
    plain = onnx.TensorProto, numpy_helper.to_array
    message, to_value = _READERS.get(kind.WhichOneof("value") or "", plain)
    try:
        proto = message.FromString(file.read_bytes())
        if any(map(external_data_helper.uses_external_data, _tensors_in(proto))):
            raise ValueError("its data is in another file")
        return proto.name, to_value(proto)
    except OSError as error:
        raise StepperError(f"Cannot read {file}: {error.strerror}.") from error
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise StepperError(f"{file} is not a whole ONNX value: {error}") from error


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(inner)
