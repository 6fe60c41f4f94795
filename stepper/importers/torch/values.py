"""The part of a backend that handles torch's tensors, on whichever device they are."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepper.engine.backend import Backend
from stepper.engine.capabilities import FusedOps
from stepper.graph import Graph, Node, Tensor, Value
from stepper.importers.torch import ops
from stepper.importers.torch.layouts import copy_in_place_of, write
from stepper.importers.torch.private import TorchDispatchMode
from stepper.importers.torch.tensors import (
    check_ranges,
    dtype_of,
    from_numpy,
    is_finite,
    largest_difference,
    sharing,
    sparse_like,
    tensor_like,
    to_numpy,
)
from stepper.values.arrays import map_nested
from stepper.values.dtypes import Array


class TorchValues(Backend, FusedOps):
    """Values are torch's tensors, and Python's numbers."""

    text = str
    saved_as = "torch"

    def __init__(self, graph: Graph, examples: Mapping[Tensor, Any]) -> None:
        """`examples` says what each tensor is like, as `tensors.from_numpy` takes it."""
        super().__init__(graph)
        self.examples = examples

    def to_numpy(self, value: Value) -> Value:
        return to_numpy(value)

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        plain = map_nested(lambda v: to_numpy(v) if isinstance(v, torch.Tensor) else v, value)
        # A tensor that an analysis made has no example, so the value that it replaces is one.
        array, example = super().from_numpy(plain, tensor), self.examples.get(tensor, like)
        if isinstance(like, torch.Tensor) and like.is_sparse and like.shape == array.shape:
            return sparse_like(array, like)
        if example is None:
            # Its op failed, so nothing says what it would have been but its inputs.
            example = (
                like
                if like is not None
                else tensor_like(array, [self.examples[t] for t in tensor.node.inputs])
            )
            array = array.astype(dtype_of(example))
        check_ranges(array.shape, example)
        return from_numpy(array, example)

    def with_elements(self, value: Value, array: Array) -> Value:
        elements = sharing(array, value.dtype)
        if value.layout is not torch.strided:
            return elements.to(value.device).to_sparse(layout=value.layout)
        if elements.stride() == value.stride() and value.is_cpu and not value.storage_offset():
            return elements
        write(result := copy_in_place_of(value.detach()), elements)
        return result

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        return None if getattr(value, "is_nested", False) else super().shape_of(value)

    def device_of(self, value: Value) -> str:
        if not isinstance(value, torch.Tensor):
            return super().device_of(value)
        return f"{value.device.type}:{value.device.index or 0}"

    def all_finite(self, value: Value) -> bool:
        if not isinstance(value, torch.Tensor):
            return super().all_finite(to_numpy(value))
        return is_finite(value)

    def largest_difference(self, first: Value, second: Value) -> float:
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return super().largest_difference(to_numpy(first), to_numpy(second))
        return largest_difference(first, second)

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        assert node.compute is not None
        wide = [
            v.double() if torch.is_tensor(v) and v.is_floating_point() else v for v in arguments
        ]
        for position, array in known.items():
            wide[position] = torch.empty_like(wide[position]).copy_(torch.from_numpy(array))
        return [*map(to_numpy, node.compute(*wide))]

    def spill(self, value: Value, file: IO[bytes]) -> None:
        # Plain pickle cannot read back float8 or the wide unsigned types.
        try:
            torch.save(value, file)
        except RuntimeError as error:
            raise OSError(errno.EIO, "torch could not write it") from error

    def unspill(self, file: IO[bytes]) -> Value:
        return torch.load(file, weights_only=True)

    def inner_values(self, node: Node, arguments: Sequence[Value]) -> list[tuple[str, Value]]:
        return [] if node.compute is None else _inner_values(partial(node.compute, *arguments))


def _inner_values(call: Callable[[], object]) -> list[tuple[str, Value]]:
    """The kind and the result of each op inside a composite one, such as attention."""
    seen: list[tuple[str, Value]] = []

    class InnerOps(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                # A copy, since a later op may work in place.
                seen.append((ops.meaning(op), to_numpy(result.clone())))
            return result

    with sdpa_kernel(SDPBackend.MATH), InnerOps():  # type: ignore[no-untyped-call]
        call()
    return seen
