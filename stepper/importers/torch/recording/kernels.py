"""Kernels that run a recorded op again, without altering any value that they are given.

Each is plain data, so that a call can be saved.
"""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stepper.errors import RecordedPathWarning, UnimplementedError
from stepper.graph import Node, Value
from stepper.importers.torch import private
from stepper.importers.torch.kernels import Drawing
from stepper.importers.torch.layouts import Layout, assemble, copy_in_place_of, is_dense, write
from stepper.importers.torch.recording.schemas import OpFacts, given
from stepper.importers.torch.tensors import is_same

# These leave out what their backward needs, unless an input requires a gradient.
_KEEP_MORE_FOR_GRADIENTS = ("_sparse_mm_reduce_impl",)


class Blank(NamedTuple):
    """Stands for a tensor among an op's arguments. For an `out` one, its layout is all there is."""

    layout: Layout | None = None


@dataclass(eq=False, slots=True)
class Replay:
    """Gives an op's flat results in the `kept` positions, and then all that it wrote."""

    facts: OpFacts
    args: list[Any]
    kwargs: dict[str, Any]
    kept: Sequence[int]
    has_grad_enabled: bool
    #: What uninitialized memory happened to hold.
    garbage: torch.Tensor | None = None

    def __call__(self, *values: Value) -> Sequence[Value]:
        facts, inputs = self.facts, iter(values)
        args = _filled(self.args, Blank, lambda blank: next(inputs))
        kwargs = {
            name: _filled(value, Blank, _zeros if name in facts.outs else lambda _: next(inputs))
            for name, value in self.kwargs.items()
        }
        places = facts.written(self.args, self.kwargs)
        for position, name in places:
            if position < len(args):
                args[position] = _copied(args[position])
            elif name in kwargs and name not in facts.outs:
                kwargs[name] = _copied(kwargs[name])
        if facts.name in _KEEP_MORE_FOR_GRADIENTS and self.has_grad_enabled:
            args = [a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in args]
        # The tape has the casts of autocast already. Some kernels keep more for a backward pass.
        with private.without_autocast(), torch.set_grad_enabled(self.has_grad_enabled):
            result = facts.op(*args, **kwargs)
        if facts.is_uninitialized and is_dense(result):
            is_known = self.garbage is not None and self.garbage.shape == result.shape
            write(result, self.garbage if is_known else result.new_zeros(()))  # type: ignore[arg-type]
        results = [*flat(result)]
        results = [r.detach() if getattr(r, "requires_grad", False) else r for r in results]
        written = flat([given(place, args, kwargs) for place in places])
        return [*(results[place] for place in self.kept), *(t for t in written if t is not None)]


def flat(result: Any) -> Iterator[Any]:
    """The leaves of an op's real result. A recorded one has the same, with a `Ref` for a tensor."""
    if isinstance(result, list) or (isinstance(result, tuple) and not _is_ref(result)):
        for item in result:
            yield from flat(item)
    else:
        yield result


def _is_ref(value: tuple[Any, ...]) -> bool:
    return bool(value) and callable(value[0])


def _filled(value: Any, kind: type, fill: Callable[[Any], Value]) -> Any:
    if type(value) is kind:
        return fill(value)
    return [_filled(item, kind, fill) for item in value] if type(value) is list else value


def _zeros(blank: Blank) -> torch.Tensor:
    if blank.layout is None:
        raise UnimplementedError(
            "it writes to an `out` tensor that is not dense, so it cannot be replayed"
        )
    return assemble(blank.layout, [])


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_copied, value)]
    return None if value is None else copy_in_place_of(value)


@dataclass(eq=False, slots=True)
class Redraw:
    """Draws the numbers that an op drew, from the state that its generator then had."""

    drawing: Drawing
    state: torch.Tensor

    def __call__(self, *values: Value) -> Sequence[Value]:
        return self.drawing(*values, self.state)[:-1]


@dataclass(eq=False, slots=True)
class Assembly:
    """Reads a layout from memory in which several values were written in turn."""

    wanted: Layout
    pieces: Sequence[Layout]

    def __call__(self, *values: Value) -> Sequence[Value]:
        return (assemble(self.wanted, [*zip(self.pieces, values, strict=True)]),)


@dataclass(eq=False, slots=True)
class Zeroing:
    """Leaves out the places of a tensor that the call did not write to."""

    stale: torch.Tensor

    def __call__(self, whole: Value) -> Sequence[Value]:
        return (whole.masked_fill(self.stale, 0),)


@dataclass(eq=False, slots=True)
class Read:
    """A value that Python read. The tape holds only the path that Python then took."""

    node: Node
    #: The op that gave Python some numbers, with those, or else the fingerprint of a whole tensor.
    op: Replay | None
    recorded: Any
    #: Whether another value is an error, and not just a warning.
    refuses: bool
    #: The share by which floats may be off, as they are on another kind of device.
    slack: float = 0.0

    def __call__(self, *values: Value) -> Sequence[Value]:
        if not self._is_as_recorded(values):
            line, name = self.node.source, self.node.inputs[0].name
            where = f" at {line.file}:{line.line}" if line else ""
            text = f"Python read {name}{where}, and may have branched on it. It has changed"
            if self.refuses:
                raise UnimplementedError(f"{text}, so open the model again with these inputs")
            warnings.warn(
                f"{text}, but the replay follows the recorded path.", RecordedPathWarning, 1
            )
        return ()

    def _is_as_recorded(self, values: Sequence[Value]) -> bool:
        if self.op is None:
            return is_same(self.recorded, values[0], self.slack)
        # By their text, so that a NaN equals a NaN.
        return all(
            repr(now) == repr(then)
            or (isinstance(now, float | complex) and cmath.isclose(now, then, rel_tol=self.slack))
            for now, then in zip(self.op(*values), self.recorded, strict=True)
        )


@dataclass(eq=False, slots=True)
class Failure:
    """Fails as the program did."""

    error: Exception

    def __call__(self, *values: Value) -> Sequence[Value]:
        raise self.error


def refusing(reason: str) -> Failure:
    """A kernel for an op whose replay is known to go wrong."""
    text = f"it cannot be replayed: {reason}. Inject its outputs to go on."
    return Failure(UnimplementedError(text))
