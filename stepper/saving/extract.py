"""A few nodes with their inputs, saved as a small reproduction."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from stepper.closure import needs, reach
from stepper.engine.frame import Frame
from stepper.engine.parts import Part
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.internal_errors import is_bug_in_kernel
from stepper.saving.manifest import INPUTS
from stepper.saving.opening import saver_of
from stepper.saving.writing import write_part
from stepper.sharing.calls import masked, redactor_for, values_without_garbage, without_garbage
from stepper.sharing.elements import ReadTracker
from stepper.values.dtypes import Array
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


def extract(run: Run, frame: Frame, nodes: list[Node], folder: Path) -> list[Path]:
    """Save nodes whose inputs are computed. Returns the files of the inputs and the graph."""
    saver = saver_of(run.backend.saved_as)
    tensors = dict.fromkeys(t for node in nodes for t in (*node.inputs, *node.outputs))
    values = {tensor: frame.value(tensor) for tensor in tensors if frame.has_value(tensor)}
    values |= values_without_garbage(run, values)
    fed = [
        tensor
        for tensor in inputs_of(nodes)
        if not saver.HAS_WEIGHTS or tensor.node.role is not Role.CONSTANT or tensor in frame.given
    ]
    masks = _elements_read(frame, nodes, fed, values)
    values |= {t: masked(run.backend, t, values[t], mask) for t, mask in masks.items()}
    part = _part(frame, nodes, fed, values)
    part.masks, part.wording = masks, redactor_for([run], None, nodes)
    with filling(folder) as scratch, without_garbage(run):
        write_part(part, scratch)
    return [folder / INPUTS, folder / saver.GRAPH_FILE]


def _elements_read(
    frame: Frame, nodes: list[Node], fed: list[Tensor], values: Mapping[Tensor, Value]
) -> dict[Tensor, Array]:
    tracker = ReadTracker(frame.context.backend)
    for tensor in fed:
        if tensor.node.role is not Role.VARIABLE:
            tracker.follow(tensor, values[tensor])
    for node in nodes:
        if node in frame.done and not any(tensor in frame.given for tensor in node.outputs):
            results = [values[tensor] for tensor in node.outputs]
            tracker.note(node, _arguments(frame, node, values), results, True)
        else:
            tracker.note_not_run(node, [*map(values.get, node.inputs)])
    tracker.read_whole(map(values.get, nodes[-1].outputs))
    return tracker.masks()


def _arguments(frame: Frame, node: Node, values: Mapping[Tensor, Value]) -> list[Value]:
    return [*(values[t] for t in node.inputs), *frame.arguments(node)[len(node.inputs) :]]


def _part(
    frame: Frame, nodes: list[Node], fed: list[Tensor], values: Mapping[Tensor, Value]
) -> Part:
    backend, last = frame.context.backend, nodes[-1]
    # What follows a node that fails cannot run.
    ready = [node for node in nodes if all(map(frame.has_value, node.inputs))]
    states = {state: frame.state(state) for node in nodes for state in node.states}
    for node in reversed(ready):
        states.update(zip(node.states, frame.arguments(node)[len(node.inputs) :], strict=False))

    def replay() -> None:
        for node in ready:
            if node.compute is not None and node.role is Role.OP:
                arguments = _arguments(frame, node, values)
                try:
                    node.compute(*arguments)
                except Exception as error:
                    if is_bug_in_kernel(error):
                        raise

    feeds = {tensor: values[tensor] for tensor in fed}
    results = {t.name: backend.to_numpy(values[t]) for t in last.outputs if t in values}
    graph, effects = frame.closure.graph, frame.context.effects
    return Part(
        backend, graph, nodes, feeds, states, last.outputs, nodes, effects, replay, results=results
    )
