"""A few nodes with their inputs, saved as a small reproduction."""

from __future__ import annotations

from pathlib import Path

from stepper.closure import needs, reach
from stepper.engine.frame import Frame
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor
from stepper.values.archives import save_archive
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
    """Save nodes whose inputs are computed. Returns the files written."""
    backend = frame.context.backend
    everything = {tensor: frame.value(tensor) for tensor in inputs_of(nodes)}
    fed = {
        t: v for t, v in everything.items() if t.node.role is not Role.CONSTANT or t in frame.given
    }
    # A node that fails has no outputs to show.
    outputs = {t: frame.value(t) if frame.has_value(t) else None for t in nodes[-1].outputs}
    with filling(folder) as scratch:
        model = backend.save_part(nodes, fed, outputs, scratch)
        saved = fed if model else everything
        values = ((tensor.name, backend.to_numpy(value)) for tensor, value in saved.items())
        save_archive(scratch / "inputs.npz", values)
    return [folder / "inputs.npz", *([folder / model.name] if model else [])]
