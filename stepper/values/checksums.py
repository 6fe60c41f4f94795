"""Hashes of values and files, by which they are compared without being kept."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from stepper.graph import Value
from stepper.values.arrays import arrays_in, map_arrays
from stepper.values.dtypes import Array, is_text


def checksum(value: Value) -> int:
    """A fast CRC of a numpy value's dtypes, shapes and bits, which is the same in any process."""
    crc = 0
    for piece in _bytes_of(arrays_in(value)):
        crc = zlib.crc32(piece, crc)
    return crc


def digest(values: Sequence[Value]) -> bytes:
    """A hash of numpy values that is safe as a key, since no two collide. Saved calls hold it."""
    arrays = list(arrays_in(values))
    # Sparse indices and row splits tell values apart too.
    map_arrays(arrays.append, [value for value in values if not isinstance(value, np.ndarray)])
    hashed = hashlib.blake2b()
    for piece in _bytes_of(arrays):
        hashed.update(piece)
    return hashed.digest()


def _bytes_of(arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    for array in arrays:
        yield f"{array.dtype}{array.shape}".encode()
        if is_text(array.dtype):
            yield repr(array.tolist()).encode()
        elif array.size:
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def file_digest(path: Path) -> str:
    """A file's SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
