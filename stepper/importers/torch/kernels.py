"""Kernels: torch's ops with every fixed argument in place. Each is data, and so can be saved."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import fx

from stepper.errors import RecordedPathWarning, UnimplementedError
from stepper.graph import Kernel, Node, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.layouts import Layout, assemble, copy_in_place_of, is_dense, write
from stepper.importers.torch.ops import OpFacts, given
from stepper.importers.torch.tensors import matches_fingerprint


@dataclass
class VariableStore:
    tensor: Callable[[], torch.Tensor]
    #: Whether the graph updates it. Only then does a read need a copy.
    updated: bool

    def read(self) -> torch.Tensor:
        value = self.tensor().data
        return value.clone() if self.updated else value

    def write(self, value: torch.Tensor) -> None:
        # In place, as a native call would, so that views of the tensor follow. Going through
        # `data` spares the version counter, and so any backward pass that is still to come.
        with torch.inference_mode():
            self.tensor().data.copy_(value)


@dataclass(frozen=True)
class GeneratorStore:
    """A generator of the model's own, or the default one of a device."""

    source: torch.Generator | torch.device

    def read(self) -> torch.Tensor:
        if isinstance(self.source, torch.Generator):
            return self.source.get_state()
        state: torch.Tensor = torch.get_device_module(self.source).get_rng_state(self.source)
        return state

    def write(self, value: torch.Tensor) -> None:
        if isinstance(self.source, torch.Generator):
            self.source.set_state(value)
        else:
            torch.get_device_module(self.source).set_rng_state(value, self.source)

    @classmethod
    def default(cls, device: torch.device) -> GeneratorStore:
        return cls(torch.default_generator if device.type == "cpu" else device)


class Bound:
    """A function with these arguments, taking a value for each fx node among them, in order."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._fill_args = _filler(tuple(args))
        self._fill_kwargs = {name: _filler(argument) for name, argument in kwargs.items()}

    def __call__(self, *values: Value) -> Any:
        given = iter(values)
        args = self._fill_args(given)
        return self.function(*args, **{n: fill(given) for n, fill in self._fill_kwargs.items()})


def _filler(argument: Any) -> Callable[[Iterator[Value]], Any]:
    if isinstance(argument, fx.Node):
        return next
    if not ops.nodes_in(argument):
        return lambda given: argument
    if not isinstance(argument, list | tuple):
        return lambda given: fx.map_arg(argument, lambda _: next(given))
    fillers, kind = [*map(_filler, argument)], list if isinstance(argument, list) else tuple
    return lambda given: kind([fill(given) for fill in fillers])


class Call:
    """An op of an fx graph. `several` says that it gives a sequence of outputs, rather than one."""

    __slots__ = ("_call", "_rest", "args", "kwargs", "op", "several")

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, several: bool
    ) -> None:
        self.op, self.args, self.kwargs, self.several = op, args, kwargs, several
        # Most ops take their inputs first, and then there is nothing to fill in.
        leading = len(list(takewhile(lambda argument: isinstance(argument, fx.Node), args)))
        self._call, self._rest = _function(op), tuple(args[leading:])
        if ops.nodes_in((self._rest, kwargs)):
            self._call, self._rest = Bound(self._call, args, kwargs), ()
        elif kwargs:
            self._call = partial(self._call, **kwargs)

    def __call__(self, *values: Value) -> Any:
        # The graph has its casts already. Those of the code around the stepper are not its own.
        if private.is_autocasting():
            with private.without_autocast():
                result = self._call(*values + self._rest)
        else:
            result = self._call(*values + self._rest)
        return result if self.several else (result,)


def _function(op: Any) -> Any:
    if ops.is_detach_in_place(op):
        return torch.ops.aten.detach.default
    if op is torch.ops.aten.bernoulli.p:
        # Tracing puts this in the place of `bernoulli_`, which draws in the order of memory.
        return lambda x, *args, **kwargs: x.clone().bernoulli_(*args, **kwargs).contiguous()
    if ops.is_uninitialized(op):
        return lambda *args, **kwargs: op(*args, **kwargs).zero_()
    return op


@dataclass(eq=False, slots=True)
class Drawing:
    """A kernel that also takes and gives a generator's state, and leaves the generator alone."""

    generator: GeneratorStore
    compute: Kernel
    outputs: int

    def __call__(self, *values: Value) -> Sequence[Value]:
        generator, before = self.generator, self.generator.read()
        try:
            generator.write(values[-1])
            return (*self.compute(*values[:-1])[: self.outputs], generator.read())
        finally:
            generator.write(before)


@dataclass(eq=False, slots=True)
class Fixed:
    """Gives the same results whatever it takes: a constant, or what a collective received."""

    results: Sequence[Value]

    def __call__(self, *values: Value) -> Sequence[Value]:
        return self.results


def identity(value: Value) -> Sequence[Value]:
    """The same value, under another name."""
    return (value,)


def replace_variable(read: Value, new: Value, stored: Value) -> Sequence[Value]:
    """An update whose new value has the variable's layout already."""
    return (new,)


def copy_to_variable(read: Value, new: Value, stored: Value) -> Sequence[Value]:
    """An update that keeps the variable's dtype and layout."""
    return (torch.ops.aten.copy(stored, new),)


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
            return matches_fingerprint(self.recorded, values[0], self.slack)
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
