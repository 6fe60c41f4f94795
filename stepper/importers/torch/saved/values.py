"""Saves torch's values and makes them again, with every bit and stride as it was."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped]
import torch

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.torch import private
from stepper.importers.torch.layouts import Layout, assemble, is_dense
from stepper.importers.torch.saved.records import Dense, Plain, Sparse, ValueRecord
from stepper.importers.torch.tensors import numpy_dtype, sharing, to_numpy, typical_layout
from stepper.saving.folder import DamagedError
from stepper.saving.literals import NotALiteralError, from_literal, to_literal
from stepper.text import size_text

#: The kinds of torch's constants that ops take, such as `torch.float32`.
CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def name_of(constant: object) -> str:
    """The name of a constant such as `torch.float32`, without the `torch.`."""
    return str(constant).removeprefix("torch.")


def constant_named(name: str, kind: type | tuple[type, ...] = CONSTANTS) -> Any:
    """The constant that `name_of` named. This avoids `getattr`, which could import a module."""
    if not isinstance(found := vars(torch).get(name), kind):
        raise DamagedError(f"torch has no constant {name!r:.40}")
    return found


def describe(layout: Layout, entry: str | None = None) -> Dense:
    """The record of a layout. `entry` is where `stored.npz` has the elements, if it does."""
    dtype, shape, strides, offset, device, is_conjugate, is_negated = layout
    place = (*shape,), (*strides,), offset
    return Dense(name_of(dtype), *place, str(device), is_conjugate, is_negated, entry)


def describe_example(example: Any) -> ValueRecord | None:
    """The record of a tensor's usual layout, which a fed or injected value must be given."""
    if isinstance(example, Layout):
        return describe(example)
    if isinstance(example, torch.Tensor):
        return describe(typical_layout(example)) if is_dense(example) else None
    return None if example is None else Plain(0)


class ValueWriter:
    """Collects the values for `stored.npz`, each once."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[str, torch.Tensor]] = {}

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[tuple[str, Value]]:
        return ((entry, to_numpy(tensor)) for entry, tensor in self._tensors.values())

    def add_dense(self, tensor: torch.Tensor) -> Dense:
        """Add a dense tensor to the archive, and return its record."""
        entry, _ = self._tensors.setdefault(id(tensor), (str(len(self._tensors)), tensor))
        return describe(Layout.of(tensor), entry)

    def add(self, value: Value, *, has_entry: bool = False) -> ValueRecord:
        """Add any value, and return its record.

        `has_entry` says that `inputs.npz` or `variables.npz` has a dense tensor's elements already.
        """
        if not isinstance(value, torch.Tensor):
            return Plain(to_literal(value))
        if is_dense(value) and not value.is_meta:
            return describe(Layout.of(value)) if has_entry else self.add_dense(value)
        if private.is_zero_tensor(value):
            return self.add_dense(torch.zeros(value.shape, dtype=value.dtype, device=value.device))
        if value.layout is torch.sparse_coo:
            parts = private.sparse_parts(value)
        elif value.layout in _COMPRESSED_ROWS:
            parts = [value.crow_indices(), value.col_indices(), value.values()]
        elif value.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [value.ccol_indices(), value.row_indices(), value.values()]
        else:
            raise NotALiteralError("nested, quantized, MKL-DNN or meta tensor")
        layout: Any = name_of(value.layout)
        is_coalesced = value.is_sparse and value.is_coalesced()
        return Sparse(layout, (*value.shape,), (*map(self.add_dense, parts),), is_coalesced)


class ValueReader:
    """Makes values from their records, on the CPU where their own device is missing."""

    def __init__(self, stored: dict[str, Value]) -> None:
        #: The devices that the CPU stands in for.
        self.missing_devices: set[str] = set()
        self._stored = stored
        self._made: dict[str, torch.Tensor] = {}
        self._memory = psutil.virtual_memory().total

    def device(self, name: str) -> torch.device:
        """The device of this name or, if this machine lacks it, the CPU."""
        device, here = torch.device(name), torch.accelerator.current_accelerator()
        is_here = here is not None and device.type == here.type
        if device.type in ("cpu", "meta") or (
            is_here and (device.index or 0) < torch.accelerator.device_count()
        ):
            return device
        self.missing_devices.add(name)
        return torch.device("cpu")

    def layout(self, record: Dense) -> Layout:
        """The layout in a record. It is refused if it could not fit in this machine's memory."""
        if len(record.shape) != len(record.strides):
            raise DamagedError("a tensor's sizes and strides differ in number")
        layout = Layout(
            constant_named(record.dtype, torch.dtype),
            record.shape,
            record.strides,
            record.offset,
            self.device(record.device),
            record.is_conjugate,
            record.is_negated,
        )
        if (size := layout.bytes.stop - layout.bytes.start) > self._memory:
            raise StepperError(
                f"it has a tensor that spans {size_text(min(size, 1 << 70))}, which is more than "
                "this machine's memory"
            )
        return layout

    def example(self, record: ValueRecord | None) -> Any:
        """The layout that `describe_example` saved, or 0 for any Python number."""
        return self.layout(record) if isinstance(record, Dense) else record and 0

    def value(self, record: ValueRecord, array: Value = None) -> Value:
        """The value of a record. `array` has the elements of a tensor that has no `entry`."""
        if isinstance(record, Plain):
            return from_literal(record.value)
        if isinstance(record, Sparse):
            return self._sparse(record)
        if record.entry is None:
            return self._dense(record, array)
        if record.entry not in self._made:
            self._made[record.entry] = self._dense(record, self._stored.pop(record.entry))
        return self._made[record.entry]

    def _dense(self, record: Dense, array: Value) -> torch.Tensor:
        layout = self.layout(record)
        fits = isinstance(array, np.ndarray) and array.shape == layout.shape
        if not fits or array.dtype != numpy_dtype(layout.dtype):
            raise DamagedError("an array is missing, or is not of the type that the graph says")
        # A few numbers of a big table, such as one column, need not take the table's room.
        if len(layout.bytes) > max(1 << 28, 1024 * math.prod(layout.shape)):
            return sharing(array, layout.dtype).to(layout.device, copy=True)
        return assemble(layout, [(layout, sharing(array, layout.dtype))])

    def _sparse(self, record: Sparse) -> torch.Tensor:
        parts = [*map(self.value, record.parts)]
        if record.layout == "sparse_coo":
            indices, values = parts
            return torch.sparse_coo_tensor(
                indices,
                values,
                record.shape,
                check_invariants=True,
                is_coalesced=record.is_coalesced,
            )
        compressed, plain, values = parts
        layout = constant_named(record.layout)
        return torch.sparse_compressed_tensor(
            compressed, plain, values, record.shape, layout=layout, check_invariants=True
        )
