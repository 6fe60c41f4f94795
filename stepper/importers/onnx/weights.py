"""Weights as arrays, read when first needed. Those in big external files are mapped, not copied."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, external_data_helper, numpy_helper
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.importers.onnx.exchange import from_ortvalue
from stepper.importers.onnx.types import array_from_bytes
from stepper.values.dtypes import Array
from stepper.values.files import protect

#: How the location of a weight begins that `read_model` has set apart.
APART = "#"
#: A smaller file is read whole, since each map holds a file open and a model may have thousands.
_WORTH_MAPPING = 1 << 20


def is_apart(proto: TensorProto) -> bool:
    """Whether a weight is in its model's own file, and only called external by `read_model`."""
    return any(entry.value.startswith(APART) for entry in proto.external_data)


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
        """As `reader`, for a weight that the program may have replaced."""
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
