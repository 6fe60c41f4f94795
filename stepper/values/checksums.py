"""A number by which values in two processes can be told apart."""

from __future__ import annotations

import zlib

import numpy as np

from stepper.graph import Value
from stepper.values.arrays import arrays_in


def checksum(value: Value) -> int:
    """The CRC of a numpy value's dtypes, shapes and bits."""
    crc = 0
    for array in arrays_in(value):
        crc = zlib.crc32(f"{array.dtype}{array.shape}".encode(), crc)
        if array.dtype.kind in "OT":
            crc = zlib.crc32(ascii(array.tolist()).encode(), crc)
        elif array.size:
            crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc)
    return crc
