"""Writes the passes of loops, branches and calls out as one plain graph.

Two unrolled stretches are compared like any two models. So it does not matter how each loop orders
or carries its values, or whether the other side has a loop at all.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from stepper.analysis.diff.sides import Side, weight_behind
from stepper.analysis.report import Site
from stepper.closure import Closure
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.errors import StepperError
from stepper.graph import FramePath, Graph, Node, Role, Rule, Tensor, Value

_MOST_NODES = 50_000


class Unrolled:
    """Copies of some nodes of a finished run, with their bodies written out one level deep."""

    def __init__(
        self,
        side: Side,
        nodes: Sequence[Node],
        ends: Sequence[Tensor],
        watch: Stop | None,
        *,
        names_passes: bool = False,
    ) -> None:
        """If it `names_passes`, a copy's name begins with its loop and its pass: `loop/2/sum`."""
        self._names_passes = names_passes
        self._side = side
        self._watch = watch
        self._graph = Graph()
        self._feeds: dict[Tensor, Value] = {}
        self._origins: dict[Node, Site] = {}
        self._last_stateful: list[Node] = []
        copies: dict[Tensor, Tensor] = {}
        for node in nodes:
            for tensor in node.inputs:
                if tensor not in copies:
                    copies[tensor] = self._given((), tensor, side.stored(tensor))
            inputs = [copies[tensor] for tensor in node.inputs]
            if node.rule is None:
                outputs = self._copy(side.run.root, node, inputs)
            else:
                outputs = self._unroll(node, node.rule, inputs)
            copies.update(zip(node.outputs, outputs, strict=True))
        #: The copies of `ends`, and a call of the new graph that fetches them.
        self.ends = [copies.get(end) or self._given((), end, side.stored(end)) for end in ends]
        context = replace(side.call.context, feeds=self._feeds, overrides={}, muted=True)
        plan = Schedule(Closure(self._graph, self.ends, self._feeds))
        self.call = Run(context, plan, self.ends, side.run.root.journal.start)

    def original(self, site: Site) -> Site:
        """Where a place in the new graph is in the model."""
        path, node = self._origins[site.outermost]
        if not site.path:
            return Site(path, node)
        return Site((*path, site.path[0]._replace(node=node), *site.path[1:]), site.node)

    def _add(self, site: Site, node: Node, outputs: Iterable[Tensor]) -> Sequence[Tensor]:
        if len(self._origins) > _MOST_NODES:
            raise StepperError("The passes are too many to write out.")
        node.rank, self._origins[node] = len(self._origins), site
        start = "".join(f"{p.node.name}/{p.iteration}/" for p in site.path if self._names_passes)
        node.name = start + node.name
        node.outputs = [
            replace(tensor, name=start + tensor.name, node=node, slot=slot, consumers=[])
            for slot, tensor in enumerate(outputs)
        ]
        return self._graph.add(node).outputs

    def _given(self, path: FramePath, tensor: Tensor, value: Value) -> Tensor:
        """A weight or an input of the new graph."""
        weight = weight_behind(tensor)
        node = Node(
            (tensor if weight is None else weight).name, tensor.node.op, role=Role.PLACEHOLDER
        )
        if weight is not None:
            node.role, node.compute = Role.CONSTANT, lambda: (value,)
        (copy,) = self._add(Site(path, tensor.node), node, [replace(tensor, name=node.name)])
        if weight is None:
            self._feeds[copy] = value
        return copy

    def _copy(self, frame: Frame, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.role is Role.EFFECT or node in frame.schedule.idle:
            return [self._given(frame.path, t, frame.value(t)) for t in node.outputs]
        copy = replace(node, inputs=inputs, control_inputs=())
        if node.states:
            copy.control_inputs, self._last_stateful = self._last_stateful, [copy]
        return self._add(Site(frame.path, node), copy, node.outputs)

    def _unroll(self, node: Node, rule: Rule, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Runs a node's passes and copies each. Returns the tensors for the node's outputs."""

        def source_of(value: Value) -> Tensor | None:
            # A rule hands on the very object where it carries a value from pass to pass.
            known = (*zip(arguments, inputs, strict=False), *(p for each in recent for p in each))
            return next((tensor for other, tensor in known if other is value), None)

        root = self._side.run.root
        arguments = root.arguments(node)
        states = dict(zip(node.states, arguments[len(inputs) :], strict=True))
        # Two, since a loop's condition may be a body of its own.
        recent: deque[list[tuple[Value, Tensor]]] = deque(maxlen=2)
        ends: list[list[Tensor]] = []
        passes, outputs = rule(*arguments[: len(inputs)]), None
        while True:
            try:
                entry = passes.send(outputs)  # type: ignore[arg-type]
            except StopIteration as stop:
                sources = [*map(source_of, stop.value)]
                break
            frame = root.enter(node, entry, states)
            with np.errstate(all="ignore"):
                outputs = frame.finish(self._watch) or []
            states = {state: frame.state(state) for state in node.states}
            ends.append(self._copy_pass(frame, [*map(source_of, entry.inputs)]))
            recent.append([*zip(outputs, ends[-1], strict=True)])
            frame.close()
        # What the rule itself puts together, such as the passes' results stacked.
        gather = replace(
            node,
            inputs=[*inputs, *(tensor for each in ends for tensor in each)],
            compute=partial(_gathered, rule, len(inputs), [*map(len, ends)]),
            rule=None,
            bodies=(),
            reads=(),
            updates=(),
            control_inputs=(),
        )
        gathered = self._add(Site((), node), gather, node.outputs)
        return [t if s is None else s for s, t in zip(sources, gathered, strict=True)]

    def _copy_pass(self, frame: Frame, sources: list[Tensor | None]) -> list[Tensor]:
        body = frame.closure.graph
        linked = {t: s for t, s in zip(body.inputs, sources, strict=True) if s is not None}
        copies = {
            t: self._given(frame.path, t, v) for t, v in frame.given.items() if t not in linked
        }
        copies |= linked
        for node in frame.closure.order:
            if node in frame.done and node not in frame.schedule.idle:
                outputs = self._copy(frame, node, [copies[tensor] for tensor in node.inputs])
                for tensor, output in zip(node.outputs, outputs, strict=True):
                    copies.setdefault(tensor, output)
        return [copies[tensor] for tensor in body.outputs]


def _gathered(rule: Rule, inputs: int, ends: list[int], *arguments: Value) -> Sequence[Value]:
    """A node's outputs, from its inputs followed by the outputs of each of its passes."""
    values = iter(arguments)
    passes = rule(*islice(values, inputs))
    try:
        next(passes)
        for count in ends:
            passes.send(list(islice(values, count)))
    except StopIteration as stop:
        results: Sequence[Value] = stop.value
        return results
    raise StepperError("it asks for more passes than it had")
