"""Kernels: torch's ops with every fixed argument in place. Each is data, and so can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from stepper.graph import Kernel, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.stores import GeneratorStore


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
