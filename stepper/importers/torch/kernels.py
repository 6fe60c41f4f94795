"""Kernels: thin closures around torch's ops, with every fixed argument already in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from stepper.graph import Kernel, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.stores import GeneratorStore


def bind(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """`function` with these arguments, taking a value for each fx node among them, in order."""
    fill_args = _filler(tuple(args))
    fill_kwargs = {name: _filler(argument) for name, argument in kwargs.items()}

    def call(*values: Value) -> Any:
        given = iter(values)
        return function(*fill_args(given), **{n: fill(given) for n, fill in fill_kwargs.items()})

    return call


def _filler(argument: Any) -> Callable[[Iterator[Value]], Any]:
    if isinstance(argument, fx.Node):
        return next
    if not ops.nodes_in(argument):
        return lambda given: argument
    if not isinstance(argument, list | tuple):
        return lambda given: fx.map_arg(argument, lambda _: next(given))
    fillers, kind = [*map(_filler, argument)], list if isinstance(argument, list) else tuple
    return lambda given: kind([fill(given) for fill in fillers])


def kernel(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, several: bool) -> Kernel:
    """`several` says that the op gives a sequence of outputs, rather than one."""
    # Most ops take their inputs first, and then there is nothing to fill in.
    leading = len(list(takewhile(lambda argument: isinstance(argument, fx.Node), args)))
    call, rest = _function(op), tuple(args[leading:])
    if ops.nodes_in((rest, kwargs)):
        call, rest = bind(call, args, kwargs), ()
    elif kwargs:
        call = partial(call, **kwargs)

    def compute(*values: Value) -> Any:
        # The graph has its casts already. Those of the code around the stepper are not its own.
        if private.is_autocasting():
            with private.without_autocast():
                result = call(*values + rest)
        else:
            result = call(*values + rest)
        return result if several else (result,)

    return compute


def _function(op: Any) -> Any:
    if ops.is_detach_in_place(op):
        return torch.ops.aten.detach.default
    if op is torch.ops.aten.bernoulli.p:
        # Tracing puts this in the place of `bernoulli_`, which draws in the order of memory.
        return lambda x, *args, **kwargs: x.clone().bernoulli_(*args, **kwargs).contiguous()
    if ops.is_uninitialized(op):
        return lambda *args, **kwargs: op(*args, **kwargs).zero_()
    return op


def drawing_from(generator: GeneratorStore, compute: Kernel, outputs: int) -> Kernel:
    """A kernel that also takes and gives a generator's state, and leaves the generator alone."""

    def draw(*values: Value) -> Sequence[Value]:
        before = generator.read()
        try:
            generator.write(values[-1])
            return (*compute(*values[:-1])[:outputs], generator.read())
        finally:
            generator.write(before)

    return draw
