"""A copy of a graph whose kernels round as a narrow dtype does. The engine runs it as any other.

A narrow node computes in float32 and rounds once, as half-precision hardware does.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from operator import is_
from typing import NamedTuple

import numpy as np

from stepper.analysis.precision.plans import Choices, Plan
from stepper.analysis.precision.ranges import is_literal, is_weight
from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.graph import Graph, Kernel, Node, Pass, Role, Rule, Tensor, Value
from stepper.values.dtypes import Array, DType
from stepper.values.narrow_floats import clamped, rounded, shortened


class Rounding(NamedTuple):
    """The positions of the inputs and the outputs that a node rounds, and how."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    method: Callable[[Array, DType], Array]


class KernelCall(NamedTuple):
    """The arguments and the results of a kernel's latest call, and how it rounded."""

    rounding: Rounding | None
    arguments: Sequence[Value]
    results: Sequence[Value]


class Simulation:
    """One model, ready to be run under any plan."""

    def __init__(self, backend: Backend, choices: Choices, keeps_weights: bool) -> None:
        """With `keeps_weights` each weight is rounded only once, for as much memory again."""
        self.choices = choices
        self.keeps_weights = keeps_weights
        #: What the kernels do when they next run.
        self.roundings: Mapping[Node, Rounding] = {}
        #: If there is one, a kernel that gets what it got last time does not run again.
        self.latest: dict[Node, KernelCall] | None = None
        self.nodes: dict[Node, Node] = {}
        self.tensors: dict[Tensor, Tensor] = {}
        self.original = backend.graph
        self._backend = backend
        self._dtype = choices.ranges.dtype
        self._graphs: dict[Graph, Graph] = {}
        self._body_plans: dict[Graph, Schedule] = {}
        self._schedules: dict[Hashable, Schedule] = {}
        self._weights: dict[Node, Sequence[Value]] = {}
        self._graph = self._copy(backend.graph)
        narrow = choices.narrow(frozenset())
        self._all_narrow = {node: self._rounding(node, narrow) for node in narrow}

    def start(self, call: Run, outputs: Sequence[Tensor], keep: bool) -> Run:
        """A run of the rounding copy on a call's feeds. It changes no variable."""
        feeds = {self.tensors[tensor]: value for tensor, value in call.context.feeds.items()}
        targets = [self.tensors[tensor] for tensor in outputs]
        context = replace(call.context, feeds=feeds, body_plans=self._body_plans, overrides={})
        if (key := (tuple(targets), frozenset(feeds))) not in self._schedules:
            self._schedules[key] = Schedule(Closure(self._graph, targets, feeds))
        plan = self._schedules[key]
        return Run(context, plan, targets, call.root.journal.start).trial(keep=keep, muted=True)

    def roundings_for(self, plan: Plan, short: str | None = None) -> dict[Node, Rounding]:
        """How each node rounds. The one named `short` loses digits, but keeps float32's range."""
        narrow = self.choices.narrow(plan)
        roundings, wide = dict(self._all_narrow), self._all_narrow.keys() - narrow
        for node in wide:
            del roundings[node]
        takers = {taker for node in wide for tensor in node.outputs for taker in tensor.consumers}
        roundings |= {node: self._rounding(node, narrow) for node in takers & narrow}
        for node in self.choices.nodes[short] if short else ():
            roundings[node] = self._rounding(node, narrow)._replace(method=shortened)
        return roundings

    def _rounding(self, node: Node, narrow: set[Node]) -> Rounding:
        floats, fixed = self.choices.ranges.by_tensor, self.choices.conversion.fixed_inputs
        inputs = tuple(
            [
                at
                for at, tensor in enumerate(node.inputs)
                if tensor in floats and tensor.node not in narrow and (node, at) not in fixed
            ]
        )
        if node.inputs and node.inputs[0] in floats and _only_moves(node):
            return Rounding(inputs, (), rounded)
        outputs = tuple([tensor.slot for tensor in node.outputs if tensor in floats])
        return Rounding(inputs, outputs, clamped if is_literal(node) else rounded)

    def _copy(self, graph: Graph) -> Graph:
        if graph in self._graphs:
            return self._graphs[graph]
        twin = self._graphs[graph] = Graph(graph.name, sources_float=graph.sources_float)
        for node in graph.nodes.values():
            new = self.nodes[node] = copy(node)
            new.outputs = [
                Tensor(t.name, new, t.slot, t.dtype, t.shape, form=t.form) for t in node.outputs
            ]
            self.tensors.update(zip(node.outputs, new.outputs, strict=True))
        for node in graph.nodes.values():
            new = self.nodes[node]
            new.inputs = [self.tensors[tensor] for tensor in node.inputs]
            new.control_inputs = [self.nodes[other] for other in node.control_inputs]
            new.bodies = [*map(self._copy, node.bodies)]
            new.rule = node.rule and self._through_copies(node.rule)
            new.compute = node.compute and self._rounding_kernel(node, node.compute)
            if new.compute and node.role is Role.OP and node not in self.choices.owners:
                new.compute = self._unless_unchanged(node, new.compute)
            twin.add(new)
        twin.inputs = [self.tensors[tensor] for tensor in graph.inputs]
        twin.outputs = [self.tensors[tensor] for tensor in graph.outputs]
        twin.targets = [
            self.nodes[each] if isinstance(each, Node) else self.tensors[each]
            for each in graph.targets
        ]
        return twin

    def _through_copies(self, rule: Rule) -> Rule:
        def passes(*inputs: Value) -> Generator[Pass, Sequence[Value], Sequence[Value]]:
            original = rule(*inputs)
            try:
                entry = next(original)
                while True:
                    entry = original.send((yield entry._replace(body=self._graphs[entry.body])))
            except StopIteration as end:
                results: Sequence[Value] = end.value
                return results

        return passes

    def _rounding_kernel(self, node: Node, kernel: Kernel) -> Kernel:
        is_kept = self.keeps_weights and is_weight(node)

        def compute(*arguments: Value) -> Sequence[Value]:
            if (rounding := self.roundings.get(node)) is None:
                return kernel(*arguments)
            inputs, outputs, method = rounding
            is_remembered = is_kept and method is not shortened
            if is_remembered and node in self._weights:
                return self._weights[node]
            results = self._round(kernel(*self._round(arguments, inputs, method)), outputs, method)
            if is_remembered:
                self._weights[node] = results
            return results

        return compute

    def _unless_unchanged(self, node: Node, kernel: Kernel) -> Kernel:
        """A kernel that reuses its last results if its arguments and its rounding are the same.

        Two plans often come to the same values, as when both overflow, and then go on alike.
        """

        def compute(*arguments: Value) -> Sequence[Value]:
            if self.latest is None:
                return kernel(*arguments)
            last, rounding = self.latest.get(node), self.roundings.get(node)
            if last and last.rounding == rounding and all(map(is_, arguments, last.arguments)):
                return last.results
            results = kernel(*arguments)
            if last:
                results = [*map(_old_if_equal, results, last.results)]
            self.latest[node] = KernelCall(rounding, arguments, results)
            return results

        return compute

    def _round(
        self,
        values: Sequence[Value],
        positions: Sequence[int],
        method: Callable[[Array, DType], Array],
    ) -> Sequence[Value]:
        backend, values = self._backend, list(values)
        for at in positions:
            array = np.asarray(backend.to_numpy(values[at]))
            # A function's body may be called with several dtypes.
            if array.dtype == np.float32:
                values[at] = backend.with_elements(values[at], method(array, self._dtype))
        return values


def _old_if_equal(new: Value, old: Value) -> Value:
    are_arrays = isinstance(new, np.ndarray) and isinstance(old, np.ndarray)
    is_alike = are_arrays and (new.shape, new.dtype) == (old.shape, old.dtype)
    return old if is_alike and new.tobytes() == old.tobytes() else new


def _only_moves(node: Node) -> bool:
    """Whether a node's outputs need no rounding if its first input has had it."""
    return traits_of(node).layout and node.op_kind != "dequantize"
