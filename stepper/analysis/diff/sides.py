"""One model's run with its values at hand, and ways to run it again with some of them replaced."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.tolerance import EXACT, Tolerance
from stepper.closure import Closure, reach
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Element, Node, Role, Tensor, Value
from stepper.values.dtypes import Array, is_float


class Precision(dict[Tensor, Tolerance]):
    """Each tensor's tolerance: that of the narrowest dtype that went into it."""

    #: These hand their precision on only to each other. A narrow one must not excuse a whole model.
    tables: Container[Tensor] = ()

    def __missing__(self, tensor: Tensor) -> Tolerance:
        return EXACT

    def note(self, frame: Frame, node: Node) -> None:
        """Watches a run, and fills in each node's outputs."""
        earlier = (*node.inputs, *(tensor for body in node.bodies for tensor in body.outputs))
        if node.outputs and node.outputs[0] not in self.tables:
            earlier = tuple(tensor for tensor in earlier if tensor not in self.tables)
        inherited = max(map(self.__getitem__, earlier), default=EXACT)
        for tensor in node.outputs:
            own = own_tolerance(frame, tensor)
            # Integers are exact, so a shape does not carry its tensor's precision on.
            self[tensor] = own if own == EXACT else max(inherited, own)


def own_tolerance(frame: Frame, tensor: Tensor) -> Tolerance:
    """The tolerance of a tensor's dtype. If that is declared, the value stays on its device."""
    if tensor.dtype is not None and tensor.form == "dense":
        return Tolerance.of_dtype(tensor.dtype)
    return Tolerance.of([frame.context.backend.to_numpy(frame.value(tensor))])


class Side:
    """A copy of one model's call that keeps its values, within a share of the memory limit."""

    def __init__(self, call: Run, *, muted: bool) -> None:
        self.call = call
        self.backend = call.backend
        self.closure = call.closure
        self.run = call.trial(keep=True, memory_limit=share_of_memory(call), muted=muted)
        self.precision = Precision(
            {tensor: own_tolerance(self.run.root, tensor) for tensor in self.run.root.overrides}
        )
        #: In a recording, what is computed from no activation and no weight: positions and masks.
        self.tables = self.precision.tables = _tables(self.closure)

    @cached_property
    def backward(self) -> set[Tensor]:
        """The tensors of the backward pass, and those that come of them, as clipping's do."""
        nodes = self.closure.graph.nodes.values()
        return reach(
            (tensor for node in nodes if node.forward for tensor in node.outputs), made_from
        )

    def is_backward(self, tensor: Tensor) -> bool:
        """Whether a tensor is among those, or is a view of one that no graph has."""
        return tensor in self.backward or not self.backward.isdisjoint(tensor.node.inputs)

    def stored(self, tensor: Tensor) -> Value:
        """A tensor's value as its framework holds it."""
        with np.errstate(all="ignore"):
            return self.run.root.value(tensor)

    def value(self, tensor: Tensor) -> Value:
        """A tensor's value in numpy's form."""
        return self.backend.to_numpy(self.stored(tensor))

    def array(self, tensor: Tensor) -> Array | None:
        """A tensor's value, if it is an array of numbers."""
        return numbers(self.value(tensor))

    def in_order(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The tensors in the order in which they are computed."""
        position = self.closure.position
        return sorted(tensors, key=lambda tensor: (position[tensor.node], tensor.slot))

    def replay(
        self, nodes: Sequence[Node], replaced: Mapping[Tensor, Array], end: Tensor | None = None
    ) -> Run:
        """A run of just these nodes, on the values that they had but for those replaced.

        It frees its values as it goes, all but that of `end`.
        """
        inside = set(nodes)
        inputs = (tensor for node in nodes for tensor in self.closure.inputs_of(node))
        feeds = {t: self.stored(t) for t in inputs if t.node not in inside}
        feeds |= {t: stand_in(self.run.root, t, array) for t, array in replaced.items()}
        targets: Sequence[Element] = nodes if end is None else [end]
        # Nodes that have to run first, for their order alone, find their inputs here too.
        feeds = {**self.run.root.given, **feeds}
        plan = Schedule(Closure(self.closure.graph, targets, feeds))
        inner = {path: values for path, values in self.run.context.overrides.items() if path}
        context = replace(self.run.context, feeds=feeds, overrides=inner, keep=False, muted=True)
        return Run(context, plan, targets, self.run.root.journal.start)

    def result(self, nodes: Sequence[Node], replaced: Mapping[Tensor, Array], end: Tensor) -> Value:
        """What some nodes give with some values replaced, or None if they then fail."""
        with suppress(StepperError):
            trial = self.replay(nodes, replaced, end)
            trial.advance()
            return self.backend.to_numpy(trial.root.value(end))
        return None


def _tables(closure: Closure) -> set[Tensor]:
    if not closure.graph.is_recording:
        return set()
    tensors = closure.graph.tensors.values()
    floats = (t for t in tensors if not t.node.inputs and t.dtype is not None and is_float(t.dtype))
    data = (
        t for t in floats if t.trainable or (t.node.role is not Role.OP and len(t.shape or ()) > 1)
    )
    return closure.tensors.intersection(tensors) - reach(data, made_from)


def share_of_memory(call: Run) -> int:
    """What one run may keep. The reference, two runs of the candidate and a trial can be alive."""
    return call.context.memory_limit // 4


def with_feeds(
    call: Run, feeds: Mapping[Tensor, Value], targets: Sequence[Element] | None = None
) -> Run:
    """The same call with more feeds, which are stored values, and perhaps other targets."""
    if not feeds and targets is None:
        return call
    feeds = {**call.context.feeds, **feeds}
    closure = Closure(call.closure.graph, targets or call.closure.targets, feeds)
    call.backend.check_steppable(closure)
    context = replace(call.context, feeds=feeds)
    return Run(context, Schedule(closure), call.fetches, call.root.journal.start)


def stand_in(frame: Frame, tensor: Tensor, array: Array) -> Value:
    """An array as a stored value for a tensor: of its dtype, but of any shape."""
    backend, like = frame.context.backend, frame.value(tensor)
    dtype = tensor.dtype or np.asarray(backend.to_numpy(like)).dtype
    with np.errstate(all="ignore"):
        unshaped = Tensor(tensor.name, tensor.node, dtype=dtype)
        return backend.from_numpy(array.astype(dtype, copy=False), unshaped, like)


def on_outputs(action: Callable[[Frame, Tensor], object]) -> Stop:
    """A watcher that acts on each tensor outside bodies, and stops the run on a true result."""

    def watch(frame: Frame, node: Node) -> bool:
        return not frame.path and any(action(frame, tensor) for tensor in node.outputs)

    return watch


def behind(starts: Iterable[Tensor], within: Container[Tensor]) -> set[Tensor]:
    """The starts and what leads to them, as far as that stays within a set."""
    return reach(starts, lambda tensor: [t for t in tensor.node.inputs if t in within])


def ahead(starts: Iterable[Tensor], within: Container[Tensor]) -> set[Tensor]:
    """The starts and what follows from them, as far as that stays within a set."""
    return reach(starts, lambda tensor: [t for t in made_from(tensor) if t in within])


def first_use(tensor: Tensor) -> Node:
    """The first node that computes with an input or a variable."""
    views = reach([tensor], lambda each: [t for t in made_from(each) if traits_of(t.node).layout])
    users = (node for each in views for node in each.consumers if node.outputs)
    computing = (node for node in users if not traits_of(node).layout)
    return min(computing, key=lambda node: node.rank, default=tensor.node)


def made_from(tensor: Tensor) -> list[Tensor]:
    """The outputs of a tensor's consumers."""
    return [output for node in tensor.consumers for output in node.outputs]
