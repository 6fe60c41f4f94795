"""What a tape holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import ref as weak

import torch
from torch import Tensor

from stepper.importers.torch.layouts import Layout, write
from stepper.importers.torch.recording.numpy_reads import NansRead
from stepper.importers.torch.recording.schemas import OpFacts, given
from stepper.importers.torch.stores import GeneratorStore

#: A weak reference to a storage, or to a tensor that is not dense. It is never reused for another.
Key: TypeAlias = Any


#: A key, and then the fields of a `Layout` if there is one. A plain tuple is much quicker to make.
Ref: TypeAlias = tuple[Any, ...]


_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def ref_of(tensor: Tensor) -> Ref:
    """The reference to a tensor as it is now."""
    try:
        return (
            weak(tensor.untyped_storage()),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            tensor.device,
            tensor.is_conj(),
            tensor.is_neg(),
        )
    except RuntimeError:
        return (weak(tensor),)


def layout_in(ref: Ref) -> Layout | None:
    """The layout of the tensor that a reference stands for, if it is dense."""
    return Layout(*ref[1:]) if len(ref) > 1 and ref[1] not in _QUANTIZED else None


def refs_in(value: Any) -> Iterator[Ref]:
    """The references in a recorded argument or result."""
    if type(value) is tuple:
        yield value
    elif type(value) is list:
        for item in value:
            yield from refs_in(item)


@dataclass(eq=False, slots=True)
class Arrival:
    """Memory that the tape did not make, from when an op first took it."""

    ref: Ref
    tensor: Tensor
    storage: torch.UntypedStorage | None
    #: Whether a collective filled it, in which case it is that op's result.
    is_received: bool = False
    is_written: bool = False
    #: What each part held before it was first overwritten.
    saved: dict[Ref, Tensor] = field(default_factory=dict)

    def restore(self, storage: torch.UntypedStorage | None) -> None:
        """Put what was overwritten back, into the memory itself or into a copy of it."""
        for ref, contents in reversed(self.saved.items()):
            layout = layout_in(ref)
            write(
                self.tensor if layout is None or storage is None else layout.over(storage), contents
            )


class Entry(NamedTuple):
    """One op. Each tensor in its arguments and results is a `Ref`, and each sequence a list."""

    facts: OpFacts
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    #: What the tape's `locate` gave.
    place: Any
    module: torch.nn.Module | None
    #: Autograd's number for the op, and for the op that this one is part of the gradient of.
    number: int
    gradient_of: int | None
    has_grad_enabled: bool
    #: The generator that it drew from, and that one's state before.
    draw: tuple[GeneratorStore, Tensor] | None
    #: The written arguments as they were afterwards, if that can differ.
    outs: Any = None
    #: On an exact tape: some results' fingerprints, and what uninitialized memory happened to hold.
    fingerprints: dict[Ref, Tensor | None] | None = None
    garbage: Tensor | None = None
    error: Exception | None = None


class Mark(NamedTuple):
    """Something that Python did with a tensor, at this point of the tape."""

    kind: Literal[
        "argument", "output", "attribute", "loss", "differentiated", "gradient", "read", "scale"
    ]
    ref: Ref
    #: An argument's name, a returned attribute's path, or the method that read the tensor.
    name: str = ""
    place: Any = ()
    fingerprint: Tensor | None = None
    #: The NaNs that a read has handed to Python as plain numbers.
    nans: NansRead | None = None


def current(ref: Ref) -> Tensor | None:
    """What a reference to a dense tensor reads now, if the program still has that memory."""
    layout, storage = layout_in(ref), ref[0]()
    if layout is None or storage is None or layout.bytes.stop > storage.nbytes():
        return None
    return None if layout.device.type == "meta" else layout.over(storage)


def written_parts(arrival: Arrival) -> Iterator[tuple[Ref, Tensor]]:
    """Each part of an arrival's memory that an op wrote to, as it is now."""
    for ref in arrival.saved if arrival.is_written else ():
        tensor = arrival.tensor if layout_in(ref) is None else current(ref)
        if tensor is not None:
            yield ref, tensor


def input_refs(entry: Entry) -> list[Any]:
    """The tensors that an op reads, in the order in which its kernel takes them."""
    named = [value for name, value in entry.kwargs.items() if name not in entry.facts.outs]
    return [*refs_in([*entry.args, *named])]


def written_refs(entry: Entry) -> list[Any]:
    """The arguments that an op wrote to. They are its node's last outputs."""
    places, outs = entry.facts.written(entry.args, entry.kwargs), entry.outs or {}
    return [*refs_in([outs.get(p[1]) or given(p, entry.args, entry.kwargs) for p in places])]
