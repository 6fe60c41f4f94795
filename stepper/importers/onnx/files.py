"""Reads a model file with its big weights set apart.

Parsing the whole message would copy each weight three times: into bytes, into the message and out
of it. So the weights' bytes are found by walking protobuf's wire format, and copied once.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from stepper.errors import StepperError
from stepper.importers.onnx.weights import APART
from stepper.values.dtypes import Array

#: The field numbers that lead from a model to its weights' bytes.
_WAY = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_BIG = 1 << 12
_ORT_FORMAT = b"ORTM"
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and the bytes of the weights that it now calls external, by their locations."""
    apart: dict[str, Array] = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:23] == b"version https://git-lfs":
            raise StepperError(f"{path} is a Git LFS pointer. Run: git lfs pull")
        try:
            slim = _without_weights(file, data, 0, len(data), _WAY, apart)
        except (LookupError, DecodeError):
            slim = data[:8]
    return parse_model(slim, str(path)), apart


def parse_model(data: bytes, what: str) -> onnx.ModelProto:
    """The model in these bytes, or an error that calls them `what`."""
    if data[4:8] == _ORT_FORMAT:
        raise StepperError(f"{what} is in onnxruntime's own format. Use the .onnx model behind it.")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not model.opset_import:
        raise StepperError(f"{what} is not an ONNX model, or it is cut off.")
    return model


def _without_weights(
    file: IO[bytes],
    data: mmap.mmap,
    start: int,
    end: int,
    way: tuple[int, ...],
    apart: dict[str, Array],
) -> bytes:
    pieces, stand_ins, kept_from = [], [], start
    for number, head, body, tail in _fields(data, start, end):
        if number != way[0] or tail - body < _BIG:
            continue
        pieces.append(data[kept_from:head])
        kept_from = tail
        if way[1:]:
            inner = _without_weights(file, data, body, tail, way[1:], apart)
            pieces += [_encoded(number << 3 | _SIZED), _encoded(len(inner)), inner]
        else:
            location = f"{APART}{len(apart)}"
            # Not through the map, whose pages would count as a second copy.
            file.seek(body)
            apart[location] = np.fromfile(file, np.uint8, tail - body)
            stand_in = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            stand_in.external_data.add(key="location", value=location)
            stand_ins.append(stand_in.SerializeToString())
    # Last, since a later field wins, and a weight that was once external says that it is not.
    return b"".join([*pieces, data[kept_from:end], *stand_ins])


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where its key begins, its value begins and it ends."""
    while position < end:
        head = position
        key, position = _varint(data, position)
        if key & 7 in (_VARINT, _SIZED):
            value, position = _varint(data, position)
            size = value if key & 7 == _SIZED else 0
        else:
            size = _FIXED_SIZES[key & 7]
        if key < 8 or position + size > end:
            raise DecodeError
        yield key >> 3, head, position, position + size
        position += size


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
