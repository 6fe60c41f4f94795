"""Weights as arrays, read when first needed. Those in external files are mapped, not copied."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, external_data_helper, numpy_helper

from stepper.errors import StepperError
from stepper.importers.onnx.types import numpy_dtype
from stepper.values.dtypes import Array
from stepper.values.files import protect


class Weights:
    def __init__(self, model_path: Path | None, apart: Mapping[str, Array]) -> None:
        """`apart` has the bytes that were read from the model's own file, by location."""
        self._apart = apart
        self._model_path = model_path
        if model_path is not None:
            protect(model_path, "the model that is open")
        self._mapped = cache(lambda path: np.asarray(np.memmap(path, np.uint8, "r")))

    def reader(self, proto: TensorProto | SparseTensorProto) -> Callable[[], Array]:
        """A function that gives the array. A bad external location is refused at once."""
        if isinstance(proto, SparseTensorProto):
            values, indices = self.reader(proto.values), self.reader(proto.indices)
            return lambda: _dense(values(), indices(), tuple(proto.dims))
        if not external_data_helper.uses_external_data(proto):
            return lambda: numpy_helper.to_array(proto)
        for entry in proto.external_data:
            if entry.key == "location" and entry.value in self._apart:
                return partial(_decode, proto, self._apart[entry.value])
        path, start, end = self._locate(proto)
        return lambda: _decode(proto, self._mapped(path)[start:end] if end > start else b"")

    def embed(self, proto: TensorProto) -> None:
        """Bring an external tensor's bytes into its message."""
        if external_data_helper.uses_external_data(proto):
            proto.CopyFrom(numpy_helper.from_array(self.reader(proto)(), proto.name))

    def _locate(self, proto: TensorProto) -> tuple[Path, int, int]:
        model = self._model_path
        if model is None:
            raise StepperError(
                f"The weight {proto.name} is in an external file. Load the model by its path."
            )
        try:
            info = external_data_helper.ExternalDataInfo(proto)
            path = (model.parent / info.location).resolve()
        except ValueError as error:
            raise StepperError(f"The weight {proto.name} has a bad location: {error}") from error
        # A model that is itself a link, as in Hugging Face's cache, has two folders.
        folders = (model.parent.resolve(), model.resolve().parent)
        if Path(info.location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise StepperError(
                f"The weight {proto.name} is in {info.location}, outside the model's folder."
            )
        if not path.is_file():
            raise StepperError(f"The weight {proto.name} is in {info.location}, which is missing.")
        protect(path, "a file of the open model's weights")
        size, start = path.stat().st_size, info.offset or 0
        end = size if info.length is None else start + info.length
        if not start <= end <= size:
            raise StepperError(
                f"{info.location} is cut off: it ends before the weight {proto.name}."
            )
        return path, start, end


def _decode(proto: TensorProto, data: Array | bytes) -> Array:
    dtype, count = numpy_dtype(proto.data_type), math.prod(proto.dims)
    if dtype is not None and len(data) >= count * dtype.itemsize and not _is_packed(dtype.name):
        return np.frombuffer(data, dtype, count).reshape(proto.dims)
    packed = TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=bytes(data))
    return numpy_helper.to_array(packed)


def _is_packed(dtype_name: str) -> bool:
    return dtype_name.startswith(("float4", "float6")) or dtype_name.endswith(("int2", "int4"))


def _dense(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
