"""Reads ONNX's files: a model, its weights and its test data.

A weight becomes an array when it is first needed. Those in big external files are mapped.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import SparseTensorProto, TensorProto, external_data_helper, numpy_helper
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.importers.onnx.types import array_from_bytes, from_ortvalue
from stepper.text import counted
from stepper.values.dtypes import Array
from stepper.values.files import protect

#: How the made-up location of a weight from the model's own file begins. See `read_model`.
_INLINE = "#"
#: A smaller file is read whole, since each map holds a file open and a model may have thousands.
_WORTH_MAPPING = 1 << 20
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
_READERS: dict[str, tuple[Any, Callable[[Any], Value]]] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


def is_apart(proto: TensorProto) -> bool:
    """Whether a weight is in its model's own file, and only called external by `read_model`."""
    return any(entry.value.startswith(_INLINE) for entry in proto.external_data)


class Weights:
    """Finds the values of one model's weights: in the model, in files, or in a program's memory."""

    def __init__(
        self,
        model_path: Path | None = None,
        files: Mapping[str, Array] | None = None,
        added: Mapping[str, Array] | None = None,
        shared: Mapping[str, OrtValue] | None = None,
    ) -> None:
        """`files` has bytes by location. `added` and `shared` replace the model's own, by name."""
        self.model_path = model_path and model_path.absolute()
        if model_path is not None:
            protect(model_path, "the model that is open")
        self._files = dict(files or {})
        self._added = added or {}
        self._shared = shared or {}
        self._mapped: dict[Path, os.stat_result] = {}
        #: Those of the files that have been opened, as the model names them.
        self.locations: list[str] = []

    def named(self, name: str, proto: TensorProto | SparseTensorProto) -> Callable[[], Array]:
        """A function that gives a weight's array, which is the program's own if it replaced it."""
        if name in self._shared:
            return partial(from_ortvalue, self._shared[name])
        return (lambda: self._added[name]) if name in self._added else self.reader(proto)

    def reader(self, proto: TensorProto | SparseTensorProto) -> Callable[[], Array]:
        """A function that gives the array. An external file is opened, or refused, at once."""
        if isinstance(proto, SparseTensorProto):
            values, indices = self.reader(proto.values), self.reader(proto.indices)
            return cache(lambda: _dense(values(), indices(), tuple(proto.dims)))
        if not external_data_helper.uses_external_data(proto):
            return cache(lambda: numpy_helper.to_array(proto))
        return cache(partial(array_from_bytes, self._bytes(proto), proto.data_type, proto.dims))

    def embed(self, proto: TensorProto) -> None:
        """Bring an external tensor's bytes into its message."""
        if external_data_helper.uses_external_data(proto):
            proto.CopyFrom(numpy_helper.from_array(self.reader(proto)(), proto.name))

    def check_unchanged(self) -> None:
        """Refuse to go on if a mapped file was written to. One that was removed stays readable."""
        for path, then in self._mapped.items():
            now = path.stat() if path.exists() else then
            is_changed = (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size)
            if is_changed and os.path.samestat(now, then):
                raise StepperError(
                    f"{path} was written to while its model was open, so the weights are not "
                    "known. Save new weights under another name."
                )

    def _bytes(self, proto: TensorProto) -> Array:
        try:
            info = external_data_helper.ExternalDataInfo(proto)
            location = os.path.normpath(info.location)
            if location not in self._files:
                self._files[location] = self._open(self._locate(proto.name, info.location))
                self.locations.append(location)
        except StepperError:
            raise
        except ValueError as error:
            raise StepperError(f"The weight {proto.name} has a bad location: {error}") from error
        data, start = self._files[location], info.offset or 0
        end = len(data) if info.length is None else start + info.length
        if not start <= end <= len(data):
            raise StepperError(
                f"{info.location} is cut off: it ends before the weight {proto.name}."
            )
        return data[start:end]

    def _open(self, path: Path) -> Array:
        status = path.stat()
        if status.st_size < _WORTH_MAPPING:
            return np.fromfile(path, np.uint8)
        self._mapped[path] = status
        return np.asarray(np.memmap(path, np.uint8, "r"))

    def _locate(self, weight: str, location: str) -> Path:
        model = self.model_path
        if model is None:
            raise StepperError(
                f"The weight {weight} is in an external file. Load the model by its path."
            )
        path = (model.parent / location).resolve()
        # A model that is itself a link, as in Hugging Face's cache, has two folders.
        folders = (model.parent.resolve(), model.resolve().parent)
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise StepperError(f"The weight {weight} is in {location}, outside the model's folder.")
        if not path.is_file():
            raise StepperError(f"The weight {weight} is in {location}, which is missing.")
        protect(path, "a file of the open model's weights")
        return path


def _dense(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


# Models


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model without its big weights, and their bytes by the made-up locations that it has.

    Parsing the whole message would copy each weight three times: into bytes, into the message and
    out of it. So the weights' bytes are found by walking protobuf's wire format, and copied once.
    The model then refers to them as if they were in external files.
    """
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
    """A message's bytes without the big fields at the path `way`, which go into `apart`."""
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
            location = f"{_INLINE}{len(apart)}"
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


# Test data


def read_test_data(
    folder: Path, inputs: Sequence[Tensor], types: Mapping[Tensor, onnx.TypeProto]
) -> dict[Tensor, Value]:
    """The feeds in one of ONNX's `test_data_set_N` folders.

    `input_N.pb` is the input whose name it holds, or else the one at that position.
    """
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
