"""Where a tensor's elements lie in its storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stepper.importers.torch import private

# Kernels choose their path, and so their rounding, by how their memory is aligned.
_ALIGNMENT = 64


class Layout(NamedTuple):
    """All that makes a tensor of a storage. Two tensors with the same one are the same value."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device
    #: Whether the elements read as the conjugates, or the negatives, of those in memory.
    is_conjugate: bool = False
    is_negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        """The layout of a dense tensor."""
        place = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return cls(tensor.dtype, *place, tensor.device, tensor.is_conj(), tensor.is_neg())

    @property
    def bytes(self) -> range:
        """From the first element's first byte to the last one's last."""
        start, item = self.offset * self.dtype.itemsize, self.dtype.itemsize
        if 0 in self.shape:
            return range(start, start)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return range(start, start + (last + 1) * item)

    def overlaps(self, other: Layout) -> bool:
        """Whether the two may share an element."""
        mine, theirs = self.bytes, other.bytes
        return max(mine.start, theirs.start) < min(mine.stop, theirs.stop)

    def covers(self, other: Layout) -> bool:
        """Whether every element of the other is sure to be one of these."""
        mine, theirs = self.bytes, other.bytes
        is_within = mine.start <= theirs.start and theirs.stop <= mine.stop
        return self == other or (is_within and self._has_no_gaps())

    def _has_no_gaps(self) -> bool:
        expected = 1
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step:
                if step != expected:
                    return False
                expected *= size
        return True

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A new tensor on a storage. Writing to it does not disturb autograd."""
        tensor = torch.empty(0, dtype=self.dtype, device=self.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        tensor = tensor.conj() if self.is_conjugate else tensor
        return private.negated_view(tensor) if self.is_negated else tensor


def write(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy a value into a tensor, also into one that repeats its elements along an axis."""
    if target.layout is torch.strided and 0 in target.stride():
        first = tuple(slice(None if step else 1) for step in target.stride())
        target, value = target[first], value.expand_as(target)[first]
    target.copy_(value)


def assemble(wanted: Layout, pieces: Sequence[tuple[Layout, torch.Tensor]]) -> torch.Tensor:
    """What a layout reads in new memory, once these values are written there in turn."""
    layouts = [wanted, *(layout for layout, _ in pieces)]
    if {layout.dtype for layout in layouts} == {wanted.dtype} and pieces:
        # A trial may have widened the values.
        layouts = [layout._replace(dtype=pieces[-1][1].dtype) for layout in layouts]
    start = min(layout.bytes.start for layout in layouts) // _ALIGNMENT * _ALIGNMENT
    size = max(layout.bytes.stop for layout in layouts) - start
    is_filled = any(piece.covers(layouts[0]) for piece in layouts[1:])
    memory = (torch.empty if is_filled else torch.zeros)(
        size, dtype=torch.uint8, device=wanted.device
    )
    result, *targets = (
        layout._replace(offset=layout.offset - start // layout.dtype.itemsize).over(
            memory.untyped_storage()
        )
        for layout in layouts
    )
    for target, (_, value) in zip(targets, pieces, strict=True):
        write(target, value)
    return result


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a layout. A sparse, nested or quantised one has not."""
    is_special = tensor.is_nested or tensor.is_quantized or private.is_zero_tensor(tensor)
    return tensor.layout is torch.strided and not is_special


def copy_in_place_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, for an op to write to."""
    if not is_dense(tensor):
        return tensor.clone()
    layout = Layout.of(tensor)
    is_plain = not layout.offset and len(layout.bytes) == math.prod(layout.shape) * tensor.itemsize
    return (
        tensor.clone()
        if is_plain and tensor.is_contiguous()
        else assemble(layout, [(layout, tensor)])
    )
