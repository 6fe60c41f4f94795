"""The three kinds of event on a tape, and how they refer to tensors and to source lines.

- An `ExternalInput`: an op has taken memory that no op of the tape made.
- A `TapeEntry`: an op has run.
- A `TapeMark`: Python has done something with a tensor, such as return it or print it.

A tape must not keep a tensor alive. So an event holds a `Ref`: a weak reference to the tensor's
storage, and its layout there. Two views of one storage share a `Key`.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import ref as weak

import torch
from torch import Tensor

from stepper.importers.torch.kernels import GeneratorStore
from stepper.importers.torch.layouts import Layout, write
from stepper.importers.torch.ops import OpFacts, argument_at
from stepper.importers.torch.private import BACKWARD_CODE
from stepper.importers.torch.tape.numpy_reads import NansRead
from stepper.sources import SourceLine, belongs_to, is_plumbing, is_users

#: A weak reference to a storage, or to a tensor that is not dense. It is never reused for another.
Key: TypeAlias = Any
#: A key, and then the fields of a `Layout` if there is one. A plain tuple is much quicker to make.
Ref: TypeAlias = tuple[Any, ...]

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def ref_of(tensor: Tensor) -> Ref:
    """The `Ref` of a tensor. If it has no storage, as when sparse, that is `(weakref(tensor),)`."""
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
    """The `Ref`s in a recorded argument or result, which may be a nested list."""
    if type(value) is tuple:
        yield value
    elif type(value) is list:
        for item in value:
            yield from refs_in(item)


@dataclass(eq=False, slots=True)
class ExternalInput:
    """A storage that no op of the tape made, such as a weight or a batch. The tape holds it."""

    ref: Ref
    tensor: Tensor
    storage: torch.UntypedStorage | None
    #: Whether a collective such as `all_reduce` filled it. It then counts as that op's result.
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


class TapeEntry(NamedTuple):
    """One op that ran. In its arguments and result, a tensor is a `Ref` and a sequence a list.

    The tape stores it as a plain tuple of these fields, which is quicker to make.
    """

    facts: OpFacts
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    #: Where it was called: a `Stack` or, in an exported program, the fx node's metadata.
    place: Any
    module: torch.nn.Module | None
    #: Autograd's next sequence number. If this op got a `grad_fn`, that one's is `number - 1`.
    number: int
    #: In a backward pass, the sequence number of the running `grad_fn`, which identifies the
    #: forward op. It is None in a forward pass.
    gradient_of: int | None
    has_grad_enabled: bool
    #: For a random op, its generator and the state that this had before the op.
    draw: tuple[GeneratorStore, Tensor] | None
    #: By name, the arguments that the op may have resized, such as `out`, as they were afterwards.
    outs: Any = None
    #: If the tape keeps fingerprints, those of the op's outputs.
    fingerprints: dict[Ref, Tensor | None] | None = None
    #: On such a tape, a copy of the uninitialized memory that an op such as `empty` gave.
    garbage: Tensor | None = None
    error: Exception | None = None


class TapeMark(NamedTuple):
    """Something that Python did with a tensor, at this point of the tape. The kinds are:

    - `argument`: it was passed to an outermost module, or to the function being recorded.
    - `output`, `attribute`: it was returned, or is an attribute of an object that was.
    - `loss`, `differentiated`: a backward pass started from it, and it is a scalar, or is not.
    - `gradient`: `torch.autograd.grad` returned it.
    - `read`: Python took its numbers by a method that runs no op, such as `tolist`.
    - `scale`: a `GradScaler` multiplied a loss by it.
    """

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


def current_value(ref: Ref) -> Tensor | None:
    """What a reference to a dense tensor reads now, if the program still has that memory."""
    layout, storage = layout_in(ref), ref[0]()
    if layout is None or storage is None or layout.bytes.stop > storage.nbytes():
        return None
    return None if layout.device.type == "meta" else layout.over(storage)


def written_parts(external: ExternalInput) -> Iterator[tuple[Ref, Tensor]]:
    """Each part of an external input that an op wrote to, with what it holds now."""
    for ref in external.saved if external.is_written else ():
        tensor = external.tensor if layout_in(ref) is None else current_value(ref)
        if tensor is not None:
            yield ref, tensor


def input_refs(entry: TapeEntry) -> list[Any]:
    """The tensors that an op reads, in the order in which its kernel takes them."""
    named = [value for name, value in entry.kwargs.items() if name not in entry.facts.outs]
    return [*refs_in([*entry.args, *named])]


def written_refs(entry: TapeEntry) -> list[Any]:
    """The arguments that an op wrote to. They are its node's last outputs."""
    places, outs = entry.facts.written(entry.args, entry.kwargs), entry.outs or {}
    return [*refs_in([outs.get(p[1]) or argument_at(p, entry.args, entry.kwargs) for p in places])]


# Source lines. These are noted for every op, and so are only worked out in full when needed.

#: Up to three frames, innermost first: torch's, another library's and the user's. Each is a code
#: object and then a position in its bytecode. The stack of an op that autograd runs is empty.
Stack: TypeAlias = tuple[CodeType | int, ...]

# Whose code a frame runs. Plumbing, such as stepper's own hooks, is never shown.
_PLUMBING, _TORCH, _LIBRARY, _USER = range(4)


class _Owners(dict[str, int]):
    """Whose code each source file is. It is a dict that fills itself, for speed."""

    def __missing__(self, file: str) -> int:
        if belongs_to(file, "torch"):
            owner = _TORCH
        elif is_plumbing(file) or file.startswith("<eval_with_key>"):
            owner = _PLUMBING
        else:
            owner = _USER if is_users(file) else _LIBRARY
        self[file] = owner
        return owner


_owners = _Owners()


def current_stack(frame: FrameType | None = None) -> Stack:
    """The `Stack` from a frame outward. By default, from the caller of the op being recorded."""
    frame = frame or sys._getframe(2).f_back
    stack: Stack = ()
    reached = _PLUMBING
    while frame is not None:
        code = frame.f_code
        if code is BACKWARD_CODE and not stack:
            break
        if (owner := _owners[code.co_filename]) > reached:
            stack += (code, frame.f_lasti)
            if owner == _USER:
                break
            reached = owner
        frame = frame.f_back
    return stack


def lines_of(stack: Stack) -> tuple[SourceLine, ...]:
    """A stack as source lines, innermost last."""
    return tuple(map(_line, stack[-2::-2], stack[::-2]))


def called_in(stack: Stack) -> str:
    """The name of the function that the innermost frame was calling, such as `linear`."""
    if not stack:
        return ""
    code, position = stack[:2]
    assert isinstance(code, CodeType) and isinstance(position, int)
    return _called(code.co_filename, *_span(code, code.co_filename, position))


@lru_cache(maxsize=4096)
def _span(code: CodeType, file: str, position: int) -> tuple[Any, ...]:
    """The first and last line and column of the expression at a position in some bytecode."""
    # Equal code from two files is one key, so the file is part of it.
    return next(islice(code.co_positions(), position // 2, None))


@lru_cache(maxsize=4096)
def _called(
    file: str, first: int | None, last: int | None, start: int | None, end: int | None
) -> str:
    """The function's name, if this span of a source file is a call."""
    lines = [line.encode() for line in linecache.getlines(file)[(first or 1) - 1 : last or 0]]
    with suppress(SyntaxError, IndexError, ValueError):
        lines[-1] = lines[-1][:end]
        match ast.parse(b"".join(lines)[start:], mode="eval").body:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name
    return ""


def _line(code: CodeType | int, position: CodeType | int) -> SourceLine:
    assert isinstance(code, CodeType) and isinstance(position, int)
    line = _span(code, code.co_filename, position)[0] or code.co_firstlineno
    return SourceLine(code.co_filename, line, code.co_name)
