"""Values in .npy and .npz files, with no pickle and no dtype lost.

An archive is a plain .npz. A value that .npy cannot hold as it is (text, bfloat16, a sequence, a
sparse tensor) is stored as plain arrays, and the entry `__stepper__` says how to put it together:
it is JSON of the form `{"version": 1, "values": {NAME: LAYOUT}}`.
"""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from stepper.errors import StepperError, import_extra
from stepper.graph import Value
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue
from stepper.values.dtypes import Array, is_numpys_own, widened
from stepper.values.files import protect, replacing

_INDEX = "__stepper__"
_VERSION = 1
_MAGIC = {".npy": np.lib.format.MAGIC_PREFIX, ".npz": b"PK"}


def plain_array(value: Value) -> Array:
    """The same elements in a dtype that .npy holds without pickling."""
    if not isinstance(value, np.ndarray | np.generic | str | bytes):
        raise StepperError("Only a dense tensor fits a .npy file. Use dump for the others.")
    array = np.asarray(value)
    if array.dtype == object:
        return np.array(array.tolist(), None if array.size else str).reshape(array.shape)
    return array if is_numpys_own(array.dtype) else widened(array)


def save_array(path: Path, value: Value) -> None:
    """Write one dense tensor as a .npy file."""
    array = plain_array(value)
    with replacing(path) as file:
        np.save(file, array, allow_pickle=False)


def save_archive(path: Path, values: Iterable[tuple[str, Value]]) -> int:
    """Write named values as a .npz file, one at a time, and return how many there were."""
    layouts, count = {}, 0
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def write(name: str, array: Array) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)

        for name, value in values:
            count += 1
            if layout := _take_apart(name, value, write):
                layouts[name] = layout
        if layouts:
            write(_INDEX, np.array(json.dumps({"version": _VERSION, "values": layouts})))
    return count


def _take_apart(name: str, value: Value, write: Callable[[str, Array], None]) -> dict[str, Any]:
    def parts(kind: str, items: Iterable[Value]) -> dict[str, Any]:
        layouts = [_take_apart(f"{name}#{i}", item, write) for i, item in enumerate(items)]
        return {"kind": kind, "parts": layouts}

    if value is None:
        return parts("none", ())
    if isinstance(value, SparseTensorValue):
        return parts("sparse", value)
    if isinstance(value, RaggedTensorValue):
        return parts("ragged", [value.values, value.row_splits])
    if isinstance(value, dict):
        return parts("map", [np.array(list(value)), np.array(list(value.values()))])
    if isinstance(value, list | tuple):
        return parts("sequence", value)
    if not isinstance(value, np.ndarray | np.generic | str | bytes | int | float):
        raise StepperError(f"{name} is a {type(value).__name__}, which cannot be saved.")
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    plain = plain_array(array)
    write(name, plain)
    if array.dtype == object:
        # numpy's own text types drop NULs at the end.
        cut = [len(a) - len(b) for a, b in zip(array.flat, plain.flat, strict=True)]
        return {"kind": "text", "nuls": cut if any(cut) else []}
    return {} if plain.dtype == array.dtype else {"kind": "narrow", "dtype": array.dtype.name}


def _put_together(name: str, layout: Mapping[str, Any], take: Callable[[str], Array]) -> Value:
    parts = [_put_together(f"{name}#{i}", p, take) for i, p in enumerate(layout.get("parts", ()))]
    match layout.get("kind"):
        case "none":
            return None
        case "sparse":
            return SparseTensorValue(*parts)
        case "ragged":
            return RaggedTensorValue(*parts)
        case "map":
            return dict(zip(parts[0].tolist(), parts[1].tolist(), strict=True))
        case "sequence":
            return parts
        case "narrow":
            return _narrowed(
                take(name), getattr(import_extra("ml_dtypes", "onnx"), layout["dtype"])
            )
        case "text":
            array = take(name).astype(object)
            for position, count in enumerate(layout["nuls"]):
                item = array.flat[position]
                array.flat[position] = item + ("\0" if isinstance(item, str) else b"\0") * count
            return array
    return take(name)


def _narrowed(array: Array, dtype: type[np.generic]) -> Array:
    if np.dtype(dtype).name == "bfloat16" and array.dtype == np.float32:
        # A cast would make all NaNs alike.
        return np.asarray(array.view(np.uint32) >> 16, np.uint16).view(dtype)
    return array.astype(dtype)


@contextmanager
def _reading(path: Path, suffix: str) -> Iterator[IO[bytes]]:
    """Open a .npy or .npz file, and check by its first bytes that it is one, whatever its name."""
    protect(path, "a file of feeds that is open")
    with _explaining_errors(path), path.expanduser().open("rb") as file:
        _check_format(path, file.peek(), suffix)
        yield file


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepperError(f"Cannot read {path}: {error.strerror or error}.") from error
    except StepperError:
        raise
    except MemoryError as error:
        raise StepperError(f"{path} declares an array too big for memory.") from error
    except (
        ValueError,
        EOFError,
        LookupError,
        TypeError,
        AttributeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        reason = "is cut off or damaged"
        if "Object arrays" in str(error):
            reason = "holds pickled objects, which stepper never loads"
        elif "not a valid dtype" in str(error):
            reason = "has a dtype that numpy cannot read back. Save it as float32"
        raise StepperError(f"{path} {reason}.") from error


def _check_format(path: Path, start: bytes, suffix: str) -> None:
    found = next((name for name, magic in _MAGIC.items() if start.startswith(magic)), None)
    if not start:
        raise StepperError(f"{path} is empty.")
    if found is None:
        writer = "np.save" if suffix == ".npy" else "np.savez"
        raise StepperError(f"{path} is not a {suffix} file. Write one with {writer}.")
    if found == ".npy" != suffix:
        raise StepperError(f"{path} holds one array with no name. Give it as --feed NAME={path}")
    if found == ".npz" != suffix:
        raise StepperError(f"{path} is an archive of named arrays. Give it with --feeds.")


def _read_array(file: IO[bytes]) -> Array:
    array = np.lib.format.read_array(file, allow_pickle=False)
    # np.save writes ml_dtypes' types as bare bytes, and bfloat16 alone has two of them.
    if array.dtype == np.dtype("V2"):
        array = array.view(import_extra("ml_dtypes", "onnx").bfloat16)
    return array


def load_array(path: Path) -> Array:
    """The array in a .npy file."""
    with _reading(path, ".npy") as file:
        return _read_array(file)


class Archive(Mapping[str, Value]):
    """The values of a .npz file. Each is read when it is asked for, and is not kept."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path, ".npz"):
            self._zip = zipfile.ZipFile(path.expanduser())
            entries = [name.removesuffix(".npy") for name in self._zip.namelist()]
            index = json.loads(self._take(_INDEX).item()) if _INDEX in entries else {}
            if index.get("version", _VERSION) > _VERSION:
                raise StepperError(f"{path} was written by a newer stepper.")
            layouts = index.get("values", {})
            whole = [e for e in entries if e != _INDEX and not _is_part(e, layouts)]
            self._layouts: dict[str, Any] = {name: {} for name in whole} | layouts

    def __getitem__(self, name: str) -> Value:
        layout = self._layouts[name]
        with _explaining_errors(self._path):
            return _put_together(name, layout, self._take)

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def _take(self, name: str) -> Array:
        with self._zip.open(f"{name}.npy") as entry:
            return _read_array(entry)


def load_archive(path: Path, wanted: Callable[[str], bool]) -> tuple[dict[str, Value], list[str]]:
    """Read the entries whose names are `wanted`. Returns them, and the other entries' names."""
    archive = Archive(path)
    values = {name: archive[name] for name in archive if wanted(name)}
    return values, [name for name in archive if name not in values]


def _is_part(entry: str, layouts: Mapping[str, Any]) -> bool:
    while "#" in entry:
        entry = entry.rpartition("#")[0]
        if "parts" in layouts.get(entry, ()):
            return True
    return False
