"""What torch's nodes compute. No kernel alters its arguments, and each can be saved."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any, TypeAlias

import torch
from torch.fx.node import map_aggregate

from stepper.errors import RecordedPathWarning, UnimplementedError
from stepper.graph import Graph, Kernel, Node, Pass, Shape, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.layouts import Layout, assemble, copy_in_place_of, is_dense, write
from stepper.importers.torch.tensors import matches_fingerprint

# These leave out what their backward needs, unless an input requires a gradient.
_KEEP_MORE_FOR_GRADIENTS = ("_sparse_mm_reduce_impl",)


# Where a graph's state lives


@dataclass
class VariableStore:
    """A variable's value, which lives in one of the model's own parameters or buffers."""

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
    """A random generator's state. The source is a generator, or a device for its default one."""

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


# Calling an op


@dataclass(frozen=True, slots=True)
class Blank:
    """The place of a tensor among an op's fixed arguments, to be filled when the op runs."""

    #: For an `out` argument, which is no input of the node, how to allocate it.
    layout: Layout | None = None


class Bound:
    """A function with fixed arguments. It is called with a value for each `Blank` among them."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._fill_args = _filler(tuple(args))
        self._fill_kwargs = {name: _filler(argument) for name, argument in kwargs.items()}

    def __call__(self, *values: Value) -> Any:
        given = iter(values)
        args = self._fill_args(given)
        return self.function(*args, **{n: fill(given) for n, fill in self._fill_kwargs.items()})


def _filler(argument: Any) -> Callable[[Iterator[Value]], Any]:
    """A function that rebuilds an argument, taking the next of some values for each blank."""
    if isinstance(argument, Blank):
        return next
    if not _has_blank(argument):
        return lambda given: argument
    if not isinstance(argument, list | tuple):
        return lambda given: map_aggregate(
            argument, lambda a: next(given) if isinstance(a, Blank) else a
        )
    fillers, kind = [*map(_filler, argument)], list if isinstance(argument, list) else tuple
    return lambda given: kind([fill(given) for fill in fillers])


def _has_blank(argument: Any) -> bool:
    leaves: list[Any] = []
    map_aggregate(argument, leaves.append)
    return any(isinstance(leaf, Blank) for leaf in leaves)


@dataclass(eq=False)
class OpKernel:
    """Calls one torch op, with a node's inputs in the place of the blanks in its arguments.

    An exported op alters no argument, and its results are the node's outputs. A recorded op may
    work in place, so it is given copies. Its node's outputs are the results in `kept`, and then
    the copies that it wrote to.
    """

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: For an exported op, whether it returns a sequence of outputs and not just one.
    several: bool = False
    #: For a recorded op, positions among its flattened results. None for an exported one.
    kept: Sequence[int] | None = None
    #: Whether autograd was on when it was recorded. Some kernels then return more.
    has_grad_enabled: bool = False
    #: For an op such as `empty`, what the memory happened to hold. Without it, zeros are given.
    garbage: torch.Tensor | None = None
    #: For a recorded op, the shapes that its inputs had.
    shapes: Sequence[Shape | None] = ()

    def __post_init__(self) -> None:
        if self.kept is None:
            function, kwargs = _exported_function(self.op), self.kwargs
        else:
            outs = ops.facts_of(self.op).outs
            function, kwargs = self._replay, {n: v for n, v in self.kwargs.items() if n not in outs}
        self._checks_shapes = bool(self.shapes) and ops.facts_of(self.op).trusts_shapes
        self._gives_sequence = self.several or self.kept is not None
        # Most ops take their inputs first, and then there is nothing to fill in.
        leading = len(list(takewhile(lambda argument: isinstance(argument, Blank), self.args)))
        self._call, self._rest = function, tuple(self.args[leading:])
        if _has_blank((self._rest, kwargs)):
            self._call, self._rest = Bound(function, self.args, kwargs), ()
        elif kwargs:
            self._call = partial(function, **kwargs)

    def __call__(self, *values: Value) -> Any:
        if self._checks_shapes:
            _check_shapes(self.shapes, values)
        # The graph has its casts as nodes. An autocast around the stepper must not add more.
        if private.is_autocasting():
            with private.without_autocast():
                result = self._call(*values + self._rest)
        else:
            result = self._call(*values + self._rest)
        return result if self._gives_sequence else (result,)

    def _replay(self, /, *given: Any, **kwargs: Any) -> Sequence[Value]:
        facts, args = ops.facts_of(self.op), [*given]
        for position, name in facts.written(args, kwargs):
            if position < len(args):
                args[position] = _copied(args[position])
            elif name in kwargs:
                kwargs[name] = _copied(kwargs[name])
        kwargs |= {
            name: _allocated(self.kwargs[name]) for name in facts.outs if name in self.kwargs
        }
        if facts.name in _KEEP_MORE_FOR_GRADIENTS and self.has_grad_enabled:
            args = [a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in args]
        with torch.set_grad_enabled(self.has_grad_enabled):
            result = self.op(*args, **kwargs)
        if facts.is_uninitialized and is_dense(result):
            is_known = self.garbage is not None and self.garbage.shape == result.shape
            write(result, self.garbage if is_known else result.new_zeros(()))  # type: ignore[arg-type]
        results = [r.detach() if getattr(r, "requires_grad", False) else r for r in flat(result)]
        written = flat(facts.written_arguments(args, kwargs))
        return [*(results[i] for i in self.kept or ()), *(t for t in written if t is not None)]


def _check_shapes(recorded: Sequence[Shape | None], values: Sequence[Value]) -> None:
    """Refuse inputs that may not fit each other, on behalf of an op that would not notice.

    The recorded shapes did fit. A size of the first input, such as the batch's, may change if it
    changes alike wherever it occurs. No other size may.
    """
    pairs = [(old, v.shape) for old, v in zip(recorded, values, strict=True) if old and is_dense(v)]
    new_sizes = dict(zip(*pairs[0], strict=False)) if pairs else {}
    if any(tuple(new_sizes.get(size, size) for size in old) != new for old, new in pairs):
        then, now = (", ".join(str([*pair[side]]) for pair in pairs) for side in (0, 1))
        raise RuntimeError(f"it was recorded on the shapes {then}, and cannot run on {now}")


def _exported_function(op: Any) -> Any:
    """An exported op, or a stand-in where the op would not give what the model gives."""
    if ops.is_detach_in_place(op):
        return torch.ops.aten.detach.default
    if op is torch.ops.aten.bernoulli.p:
        # Tracing puts this in the place of `bernoulli_`, which draws in the order of memory.
        return lambda x, *args, **kwargs: x.clone().bernoulli_(*args, **kwargs).contiguous()
    if ops.is_uninitialized(op):
        return lambda *args, **kwargs: op(*args, **kwargs).zero_()
    return op


def flat(result: Any) -> Iterator[Any]:
    """The leaves of an op's result. On a tape, a tensor is a tuple that begins with a weakref."""
    is_ref = isinstance(result, tuple) and bool(result) and callable(result[0])
    if isinstance(result, list | tuple) and not is_ref:
        for item in result:
            yield from flat(item)
    else:
        yield result


def _allocated(out: Any) -> Any:
    """Zeroed memory for an `out` argument, which is a blank or a list of them."""
    if not isinstance(out, Blank):
        return [*map(_allocated, out)] if isinstance(out, list) else out
    if out.layout is None:
        raise UnimplementedError(
            "it writes to an `out` tensor that is not dense, so it cannot be replayed"
        )
    return assemble(out.layout, [])


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_copied, value)]
    return None if value is None else copy_in_place_of(value)


# The other kernels


@dataclass(eq=False, slots=True)
class RandomKernel:
    """Makes a random op pure: it takes a generator's state too, and gives the next state.

    The real generator is put back afterwards.
    """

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
class SeededKernel:
    """Runs a random op from the generator state that it was recorded with."""

    drawing: RandomKernel
    state: torch.Tensor

    def __call__(self, *values: Value) -> Sequence[Value]:
        return self.drawing(*values, self.state)[:-1]


@dataclass(eq=False, slots=True)
class ConstantKernel:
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


@dataclass(eq=False, slots=True)
class ViewKernel:
    """Writes its inputs to new memory in the layouts of `pieces`, and reads `wanted` from it."""

    wanted: Layout
    pieces: Sequence[Layout]

    def __call__(self, *values: Value) -> Sequence[Value]:
        return (assemble(self.wanted, [*zip(self.pieces, values, strict=True)]),)


@dataclass(eq=False, slots=True)
class ZeroingKernel:
    """Gives its input with zeros where `stale` is true, to leave out NaNs that are no fault."""

    stale: torch.Tensor

    def __call__(self, whole: Value) -> Sequence[Value]:
        return (whole.masked_fill(self.stale, 0),)


@dataclass(eq=False, slots=True)
class ReadKernel:
    """Checks that a value which Python read, as by `item()`, is the same in a replay.

    Python may have branched on it, and the tape holds only the branch that was taken.
    """

    node: Node
    #: The op that read some numbers, and those numbers. With no op, a whole tensor's fingerprint.
    op: OpKernel | None
    recorded: Any
    #: Whether another value is an error, and not just a warning.
    must_match: bool
    #: The relative error allowed for floats, which round differently on another kind of device.
    tolerance: float = 0.0

    def __call__(self, *values: Value) -> Sequence[Value]:
        if not self._is_as_recorded(values):
            line, name = self.node.source, self.node.inputs[0].name
            where = f" at {line.file}:{line.line}" if line else ""
            text = f"Python read {name}{where}, and may have branched on it. It has changed"
            if self.must_match:
                raise UnimplementedError(f"{text}, so open the model again with these inputs")
            warnings.warn(
                f"{text}, but the replay follows the recorded path.", RecordedPathWarning, 1
            )
        return ()

    def _is_as_recorded(self, values: Sequence[Value]) -> bool:
        if self.op is None:
            return matches_fingerprint(self.recorded, values[0], self.tolerance)
        # By their text, so that a NaN equals a NaN.
        return all(
            repr(now) == repr(then)
            or (
                isinstance(now, float | complex)
                and cmath.isclose(now, then, rel_tol=self.tolerance)
            )
            for now, then in zip(self.op(*values), self.recorded, strict=True)
        )


@dataclass(eq=False, slots=True)
class FailingKernel:
    """Raises an error: the program's own, or one that says why an op cannot be replayed."""

    error: Exception

    def __call__(self, *values: Value) -> Sequence[Value]:
        raise self.error


def cannot_replay(reason: str) -> FailingKernel:
    """A kernel for an op whose replay is known to go wrong."""
    text = f"it cannot be replayed: {reason}. Inject its outputs to go on."
    return FailingKernel(UnimplementedError(text))


# Branches and loops: the rules by which they pass through their bodies

Values: TypeAlias = Sequence[Value]
Passes: TypeAlias = Generator[Pass, Values, Values]


def _cond(predicate: Value, if_true: Graph, if_false: Graph, operands: Values) -> Passes:
    return (yield Pass(if_true if predicate else if_false, operands))


def _while_loop(test: Graph, body: Graph, carried: Values, shared: Values) -> Passes:
    for iteration in count():
        (goes_on,) = yield Pass(test, [*carried, *shared], iteration)
        if not goes_on:
            break
        carried = yield Pass(body, [*carried, *shared], iteration)
    return carried


def _scan(body: Graph, carried: Values, sequences: Values, shared: Values) -> Passes:
    rows = []
    for iteration, items in enumerate(zip(*sequences, strict=True)):
        outputs = yield Pass(body, [*carried, *items, *shared], iteration)
        rows.append(outputs[len(carried) :])
        carried = outputs[: len(carried)]
    columns = zip(*rows, strict=True)
    return [*carried, *(None if column[0] is None else torch.stack(column) for column in columns)]


def _map(body: Graph, sequences: Values, shared: Values) -> Passes:
    return _scan(body, (), sequences, shared)


#: Each takes the arguments of the op of its name, with a `Graph` in the place of each function.
RULES: dict[str, Callable[..., Passes]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
