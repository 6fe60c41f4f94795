"""Finds a change that a frame would make and TensorFlow would not.

A frame runs its whole body. TensorFlow inlines the body, and runs only what the outputs in use
need. In a `tf.function` every change is needed whatever is used, so there the two agree.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from stepper.closure import reach
from stepper.graph import Graph, Node, Tensor, node_of
from stepper.importers.tensorflow.functions import LOOPS
from stepper.importers.tensorflow.kinds import is_fired_once, refusal


def refusal_of_pruned_change(node: Node, used: Container[Tensor]) -> str:
    """Why a loop, branch or call cannot be stepped with just these tensors used, if so."""
    slots = {tensor.slot for tensor in node.outputs if tensor in used}
    for body in node.bodies[1:] if node.op in LOOPS else node.bodies:
        optional = _needed(body, range(len(body.outputs))) - _needed(body, ())
        changes = [each for each in body.nodes.values() if each in optional and _changes(each)]
        if not changes:
            continue
        needed = _needed(body, _carried(node, slots) if node.op in LOOPS else slots)
        if pruned := next((each for each in changes if each not in needed), None):
            return refusal(
                node,
                f'TensorFlow would skip "{pruned.name}", which only an unused output needs. '
                "Fetch that output too, or take the op out.",
            )
    return ""


def _changes(node: Node) -> bool:
    inner = (n for body in node.bodies for n in body.all_nodes())
    return bool(node.updates) or any(map(is_fired_once, (node, *inner)))


def _needed(body: Graph, slots: Iterable[int]) -> set[Node]:
    starts = [*(body.outputs[slot].node for slot in slots), *map(node_of, body.targets)]
    return reach(starts, lambda node: [*(t.node for t in node.inputs), *node.control_inputs])


def _carried(loop: Node, slots: set[int]) -> set[int]:
    """The loop variables that these ones, or the condition, need from pass to pass."""
    condition, body = loop.bodies

    def inputs_for(graph: Graph, outputs: Iterable[int]) -> set[int]:
        needed = _needed(graph, outputs)
        return {slot for slot, tensor in enumerate(graph.inputs) if tensor.node in needed}

    return reach(slots | inputs_for(condition, [0]), lambda slot: inputs_for(body, [slot]))
