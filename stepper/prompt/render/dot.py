"""Part of a graph, with its state, in Graphviz's language."""

from __future__ import annotations

from collections.abc import Sequence

from stepper.closure import needs
from stepper.engine.frame import Frame
from stepper.engine.node_stepper import NodeStepper
from stepper.graph import Node
from stepper.prompt.render.nodes import brief, labels
from stepper.text import one_line


def neighbourhood(frame: Frame, centre: Node, depth: int) -> list[Node]:
    """The nodes within `depth` edges before or after one, in order."""
    closure, near = frame.closure, {centre}
    for neighbours in (needs, closure.successors.__getitem__):
        ring = {centre}
        for _ in range(min(depth, len(closure.order))):
            ring = {
                other for node in ring for other in neighbours(node) if other in closure.position
            } - near
            near |= ring
    return closure.sorted(near)


def dot(stepper: NodeStepper, frame: Frame, nodes: Sequence[Node], pointer: Node | None) -> str:
    """The text of a .dot file for these nodes, with `pointer` in bold."""
    number = {node: index for index, node in enumerate(nodes)}
    lines = ["digraph stepper {", '  node [shape=box, style="filled,rounded", fontname=Helvetica];']
    for node in nodes:
        flags = labels(stepper, frame, node).replace(" ", "")
        parts = [node.name, f"{node.op} [{flags}]" if flags else node.op]
        parts += filter(None, (brief(stepper, frame, tensor) for tensor in node.outputs[:3]))
        label = "\\n".join(one_line(p).replace("\\", "\\\\").replace('"', '\\"') for p in parts)
        colour, pen = _colour(stepper, frame, node), 3 if node is pointer else 1
        lines.append(f'  n{number[node]} [label="{label}", fillcolor={colour}, penwidth={pen}];')
        edges = [(t.node, "solid") for t in frame.closure.inputs_of(node)]
        edges += [(other, "dashed") for other in node.control_inputs]
        lines += [
            f"  n{number[a]} -> n{number[node]} [style={s}];" for a, s in edges if a in number
        ]
    return "\n".join([*lines, "}", ""])


def _colour(stepper: NodeStepper, frame: Frame, node: Node) -> str:
    held = [tensor for tensor in node.outputs if tensor in frame.handles.held]
    if not all(frame.context.backend.all_finite(frame.value(tensor)) for tensor in held):
        return "salmon"
    if any(tensor in frame.overrides for tensor in held):
        return "gold"
    return "palegreen" if node in frame.done else "white"
