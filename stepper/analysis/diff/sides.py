"""One side of a comparison: a model's run with its values at hand.

A `Side` can replay some of its nodes with values replaced, which is how a suspect is tested. The
`Reference` can also look a tensor up by its value, and knows how large an error each may have.
"""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from stepper.analysis.diff.layouts import magnitude, numbers
from stepper.analysis.tolerance import EXACT, SHARE_OF_SCALE, Signal, Tolerance, scale_of
from stepper.closure import Closure, reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Element, Node, Role, Tensor, Value
from stepper.training import find_phases
from stepper.values.dtypes import Array, float_info, is_float, widened

#: For some tensors, a function that gives the value to put in their place, in the framework's form.
Replacements: TypeAlias = Mapping[Tensor, Callable[[], Value]]

_MOST_COMPARISONS = 16
# How far back to look for terms that cancel.
_CANCELLING_STEPS = 8
# A gradient may have this share of the error of the largest in its module.
_SHARE_OF_MODULE = 0.05
# The units in the last place that storing an updated variable may cost.
_LAST_PLACES = 2


def weight_behind(tensor: Tensor) -> Tensor | None:
    """The weight or constant that a tensor is a cast, reshaped or transposed copy of, or None."""
    # A weight has a few such steps at most, while a long chain of them would be slow to walk.
    for _ in range(8):
        if tensor.node.role in (Role.CONSTANT, Role.VARIABLE):
            return tensor
        if not traits_of(tensor.node).layout or not tensor.node.inputs:
            break
        tensor = tensor.node.inputs[0]
    return None


def is_weight(tensor: Tensor) -> bool:
    """Whether a tensor is a weight or a constant, perhaps cast or in another layout."""
    return weight_behind(tensor) is not None


def is_data(tensor: Tensor) -> bool:
    """Whether a tensor is worth matching: it is neither a weight nor uninitialized memory."""
    return tensor.node.op_kind != "empty" and not is_weight(tensor)


def data_inputs(node: Node) -> list[Tensor]:
    """A node's inputs without its weights and constants."""
    return [*filter(is_data, node.inputs)]


def is_same_op(ours: Node, theirs: Node) -> bool:
    """Whether two nodes have the same op and attributes, and so compute the same function."""
    ops = [(n.op, len(n.inputs), sorted(map(repr, n.attrs.items()))) for n in (ours, theirs)]
    return ops[0] == ops[1] and ours.role is Role.OP and not ours.bodies


class Tolerances(dict[Tensor, Tolerance]):
    """Each tensor's tolerance: that of the narrowest dtype that went into it."""

    #: These pass their tolerance only to each other, or one float16 mask would loosen them all.
    masks_and_positions: Container[Tensor] = ()

    def __missing__(self, tensor: Tensor) -> Tolerance:
        return EXACT

    def note(self, frame: Frame, node: Node) -> None:
        """Fill in the tolerances of a node's outputs. Pass it to `Run.advance` as a watcher."""
        earlier = (*node.inputs, *(tensor for body in node.bodies for tensor in body.outputs))
        if node.outputs and node.outputs[0] not in self.masks_and_positions:
            earlier = tuple(tensor for tensor in earlier if tensor not in self.masks_and_positions)
        inherited = max(map(self.__getitem__, earlier), default=EXACT)
        for tensor in node.outputs:
            own = own_tolerance(frame, tensor)
            # Integers are exact, so a shape does not carry its tensor's precision on.
            self[tensor] = own if own == EXACT else max(inherited, own)


def own_tolerance(frame: Frame, tensor: Tensor) -> Tolerance:
    """The default tolerance for a tensor's dtype.

    The value is copied to numpy only if the tensor is not dense, or the graph lacks its dtype.
    """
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
        self.precision = Tolerances(
            {tensor: own_tolerance(self.run.root, tensor) for tensor in self.run.root.overrides}
        )
        #: In a recording, what is computed from no activation and no weight: positions and masks.
        self.masks_and_positions = self.precision.masks_and_positions = _masks_and_positions(
            self.closure
        )

    @cached_property
    def backward(self) -> set[Tensor]:
        """The tensors of the backward pass and of the update, which includes any clipping."""
        graph = self.closure.graph
        phases = graph.training.phase if graph.training else find_phases(graph.all_nodes())
        nodes = (node for node in graph.nodes.values() if phases[node] in ("backward", "update"))
        return {tensor for node in nodes for tensor in node.outputs}

    def is_backward(self, tensor: Tensor) -> bool:
        """Whether a tensor is in `backward`, or is a view of one that is."""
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
        """A run of just these nodes, on their inputs from the full run, except those `replaced`.

        It has not been advanced yet. It frees its values as it goes, except that of `end`.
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
        """The value of `end` when these nodes run with some inputs replaced. None if they fail."""
        with suppress(StepperError):
            trial = self.replay(nodes, replaced, end)
            trial.advance()
            return self.backend.to_numpy(trial.root.value(end))
        return None


def _masks_and_positions(closure: Closure) -> set[Tensor]:
    """A recording's tensors that depend on no trainable weight and no matrix of input floats."""
    if not closure.graph.is_recording:
        return set()
    tensors = closure.graph.tensors.values()
    floats = (t for t in tensors if not t.node.inputs and t.dtype is not None and is_float(t.dtype))
    data = (
        t for t in floats if t.trainable or (t.node.role is not Role.OP and len(t.shape or ()) > 1)
    )
    return closure.tensors.intersection(tensors) - reach(data, made_from)


def share_of_memory(call: Run) -> int:
    """The bytes that one run may keep: a quarter, since four runs can be alive at once."""
    return call.context.memory_limit // 4


def with_feeds(
    call: Run, feeds: Mapping[Tensor, Value], targets: Sequence[Element] | None = None
) -> Run:
    """The same call with more feeds, in the framework's form, and perhaps other targets."""
    if not feeds and targets is None:
        return call
    graph, start, feeds = call.closure.graph, {**call.root.journal.start}, {**feeds}
    if graph.training is not None and not graph.is_recording:
        # A feed would hide the step's own update from later reads, so the variable starts there.
        for state in call.closure.updated_variables:
            if state.tensor is not None and state.tensor in feeds:
                start[state] = feeds.pop(state.tensor)
    feeds = {**call.context.feeds, **feeds}
    closure = Closure(graph, targets or call.closure.targets, feeds)
    call.backend.check_steppable(closure)
    context = replace(call.context, feeds=feeds)
    return Run(context, Schedule(closure), call.fetches, start)


def fetching(
    call: Run, results: list[Tensor], feeds: Mapping[Tensor, Value], more: Iterable[Tensor] = ()
) -> Run:
    """A muted copy of a call that takes `feeds`, fetches `results` and also computes `more`."""
    call = with_feeds(call, feeds, [*results, *more]).trial(muted=True)
    call.fetches = results
    return call


def run_with(
    call: Run, outputs: Collection[Tensor], replaced: Replacements, watch: Stop | None
) -> Run:
    """Run a copy of a call to its end, with some values replaced, and keep these `outputs`."""

    def substitute(frame: Frame, tensor: Tensor) -> None:
        if tensor in replaced:
            frame.substitute(tensor.node, tensor.slot, replaced[tensor]())

    if not set(call.closure.targets).issuperset(outputs):
        call = with_feeds(call, {}, [*call.closure.targets, *outputs])
    muted = call.context.muted or bool(replaced)
    trial = call.trial(muted=muted, memory_limit=share_of_memory(call))
    trial.advance(in_turn(on_outputs(substitute), watch))
    return trial


def stand_in(frame: Frame, tensor: Tensor, array: Array) -> Value:
    """A numpy array in the framework's form, cast to a tensor's dtype. Any shape is allowed."""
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
    """`starts` and their ancestors, following only the tensors in `within`."""
    return reach(starts, lambda tensor: [t for t in tensor.node.inputs if t in within])


def ahead(starts: Iterable[Tensor], within: Container[Tensor]) -> set[Tensor]:
    """`starts` and their descendants, following only the tensors in `within`."""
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


class _Entry(NamedTuple):
    magnitude: float
    tensor: Tensor


class TrainingScales(NamedTuple):
    """What the errors of gradients and updates are measured against, in place of their size."""

    #: For each new value of a variable, the value that it began with, if any.
    old_values: dict[Tensor, Tensor | None]
    #: For each gradient, the size of the largest in its module.
    module_gradients: dict[Tensor, float]


class Reference(Side):
    """The reference, run to its end. No value leaves its device until it is asked about."""

    def __init__(self, call: Run, watch: Stop | None, scales: TrainingScales | None = None) -> None:
        super().__init__(call, muted=call.context.muted)
        self._is_training_step = scales is not None or self.closure.graph.is_recording
        self._old_values, self._module_gradients = scales or TrainingScales({}, {})
        self._step_sizes: dict[Tensor, tuple[float, float]] = {}
        #: Each tensor's number of elements, in order and without the weights. -1 for no array.
        self.sizes: dict[Tensor, int] = {}
        self._unindexed: dict[int, list[Tensor]] = {}
        self._index: dict[int, list[_Entry]] = {}
        self._equals: dict[Tensor, list[Tensor]] = {}
        self._signals: dict[Tensor, Signal] = {}
        self._scales: dict[Tensor, float] = {}
        self._cancelled: dict[Tensor, bool] = {}
        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.run.root.overrides:
            self._note_size(self.run.root, tensor)
        self.run.advance(in_turn(self.precision.note, on_outputs(self._note_size), watch))

    def _note_size(self, frame: Frame, tensor: Tensor) -> None:
        if tensor not in self.sizes and is_data(tensor):
            shape = self.backend.shape_of(frame.value(tensor))
            self.sizes[tensor] = size = -1 if shape is None else math.prod(shape)
            self._unindexed.setdefault(size, []).append(tensor)

    def _entries(self, size: int) -> list[_Entry]:
        """One tensor for each distinct value of this size, sorted by magnitude."""
        if size not in self._index:
            groups: dict[object, list[Tensor]] = {}
            entries = []
            for tensor in self._unindexed.pop(size, ()):
                if (array := self.array(tensor)) is not None:
                    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                    key = array.shape, array.dtype, hashlib.sha1(data.data).digest()
                    if key not in groups:
                        entries.append(_Entry(magnitude(array), tensor))
                    self._equals[tensor] = groups.setdefault(key, [])
                    groups[key].append(tensor)
            self._index[size] = sorted(entries, key=lambda entry: entry.magnitude)
        return self._index[size]

    def equals(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that have exactly this one's value, in order and with itself among them."""
        self._entries(self.sizes.get(tensor, -1))
        return self._equals.get(tensor, [tensor])

    def first_with_value(self, tensor: Tensor) -> Tensor:
        """The first of the tensors that have exactly this one's value."""
        return self.equals(tensor)[0]

    def near(self, array: Array) -> Iterator[tuple[Tensor, float, float]]:
        """The tensors that could have an array's elements, the nearest in `magnitude` first.

        Each comes with its own magnitude, and with how far that is from the array's.
        """
        entries, own = self._entries(array.size), magnitude(array)
        middle = bisect_left(entries, own, key=lambda entry: entry.magnitude)
        window = entries[max(0, middle - _MOST_COMPARISONS) : middle + _MOST_COMPARISONS]
        window.sort(key=lambda entry: abs(entry.magnitude - own))
        return ((e.tensor, e.magnitude, abs(e.magnitude - own)) for e in window[:_MOST_COMPARISONS])

    def scale(self, tensor: Tensor) -> float:
        """The size of a tensor's larger elements, or 0 if it is no array."""
        if tensor not in self._scales:
            array = self.array(tensor) if tensor in self.sizes else None
            self._scales[tensor] = 0.0 if array is None else scale_of(array)
        return self._scales[tensor]

    def signal(self, output: Tensor) -> Signal:
        """An output's value, with the channels and rows that its errors are measured against."""
        if output not in self._signals:
            if self.is_of_training(output):
                self._signals[output] = Signal(
                    self.value(output), has_channels=False, has_rows=False
                )
            else:
                self._signals[output] = Signal.of(output, self.value)
        return self._signals[output]

    def fitted(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """A dtype's tolerance, tightened for a gradient, an update or a tensor of tiny values."""
        if tensor in self._old_values and tolerance.rtol:
            return self._for_update(tolerance, tensor)
        if tensor in self._module_gradients or (self._is_training_step and tensor in self.backward):
            return self._for_gradient(tolerance, tensor)
        most = SHARE_OF_SCALE * self.scale(tensor)
        if 0 < most < tolerance.atol and not self._is_cancellation(tensor, _CANCELLING_STEPS):
            return Tolerance(tolerance.rtol, most)
        return tolerance

    def is_gradient(self, tensor: Tensor) -> bool:
        """Whether a result is the gradient of an input or a variable."""
        return tensor in self._module_gradients

    def is_of_training(self, tensor: Tensor) -> bool:
        """Whether a result is a gradient or the new value of a variable."""
        return tensor in self._module_gradients or tensor in self._old_values

    def is_residual_gradient(self, tensor: Tensor) -> bool:
        """Whether a gradient is 0 but for rounding, as that of a bias before a softmax is."""
        largest = self._module_gradients.get(tensor)
        return largest is not None and self.scale(tensor) < self.precision[tensor].rtol * largest

    def _for_gradient(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """A gradient scales with the loss, so `atol` follows the largest gradient in its module."""
        rtol, largest = tolerance.rtol, self._module_gradients.get(tensor) or self.scale(tensor)
        share = 1.0 if self.is_residual_gradient(tensor) else _SHARE_OF_MODULE
        return Tolerance(rtol, share * rtol * largest) if largest else tolerance

    def _for_update(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """An update is far smaller than its variable, so the error is held to the update's size."""
        base, new = self._old_values[tensor], self.array(tensor)
        if base is None or new is None or not is_float(new.dtype):
            return Tolerance(tolerance.rtol, 0.0)
        if tensor not in self._step_sizes:
            with np.errstate(all="ignore"):
                step = np.abs(widened(new) - widened(self.value(base)))
            largest = float(np.max(step, initial=0, where=np.isfinite(step)))
            self._step_sizes[tensor] = _LAST_PLACES * float(float_info(new.dtype).eps), largest
        storage, largest = self._step_sizes[tensor]
        return Tolerance(storage, tolerance.rtol * largest)

    def _is_cancellation(self, tensor: Tensor, steps: int) -> bool:
        """Whether a tensor is only the rounding that is left of terms that cancel."""
        if tensor not in self._cancelled:
            scale = self.scale(tensor)
            inputs = [t for t in tensor.node.inputs if steps and t in self.sizes]
            cancels = traits_of(tensor.node).adds and any(
                self.scale(t) > 100 * scale for t in inputs
            )
            self._cancelled[tensor] = cancels or (
                scale < 1e-3 and any(self._is_cancellation(t, steps - 1) for t in inputs)
            )
        return self._cancelled[tensor]
