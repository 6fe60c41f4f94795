"""A few nodes with their inputs, saved as a small reproduction."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stepper.closure import needs, reach
from stepper.engine.frame import Frame
from stepper.engine.parts import Part
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.saving.manifest import INPUTS, saver_of
from stepper.saving.writing import write_part
from stepper.values.files import filling


def nodes_between(frame: Frame, first: Node, last: Node) -> list[Node]:
    """Both nodes, and all that lie on a way from one to the other."""
    closure = frame.closure
    if last not in closure.position:
        raise StepperError(f"{first.name} and {last.name} are not in the same body.")
    after = reach([first], closure.successors.__getitem__)
    if last not in after:
        raise StepperError(f"{last.name} does not follow from {first.name}.")
    if first.role is not Role.OP:
        raise StepperError(f"{first.name} computes nothing, so there is nothing to extract.")
    return closure.sorted(reach([last], lambda node: after.intersection(needs(node))))


def inputs_of(nodes: list[Node]) -> list[Tensor]:
    """The tensors that these nodes take from any other."""
    inside = set(nodes)
    return [*dict.fromkeys(t for node in nodes for t in node.inputs if t.node not in inside)]


def extract(frame: Frame, nodes: list[Node], folder: Path) -> list[Path]:
    """Save nodes whose inputs are computed. Returns the files of the inputs and the graph."""
    backend = frame.context.backend
    feeds = {tensor: frame.value(tensor) for tensor in inputs_of(nodes)}
    if (saver := saver_of(backend.saved_as)).HAS_WEIGHTS:
        feeds = {
            t: v for t, v in feeds.items() if t.node.role is not Role.CONSTANT or t in frame.given
        }
    with filling(folder) as scratch:
        write_part(_part(frame, nodes, feeds), scratch)
    return [folder / INPUTS, folder / saver.GRAPH_FILE]


def _part(frame: Frame, nodes: list[Node], feeds: Mapping[Tensor, Value]) -> Part:
    backend, last = frame.context.backend, nodes[-1]
    # What follows a node that fails cannot run.
    ready = [node for node in nodes if all(map(frame.has_value, node.inputs))]
    states = {state: frame.state(state) for node in nodes for state in node.states}
    for node in reversed(ready):
        states.update(zip(node.states, frame.arguments(node)[len(node.inputs) :], strict=False))

    def replay() -> None:
        for node in ready:
            if node.compute is not None and node.role is Role.OP:
                with suppress(Exception):
                    node.compute(*frame.arguments(node))

    results = {t.name: backend.to_numpy(frame.value(t)) for t in last.outputs if frame.has_value(t)}
    graph, effects = frame.closure.graph, frame.context.effects
    return Part(
        backend, graph, nodes, feeds, states, last.outputs, nodes, effects, replay, results=results
    )
