"""A training step that is skipped unless its gradients are finite, as under loss scaling.

Its results are always finite. So the gradients count as results too, and only an overflow that a
lower loss scale would cure is harmless.
"""

from __future__ import annotations

import re

from stepper.closure import reach
from stepper.graph import Graph, Tensor

_SCALE = re.compile(r".*(loss|dynamic)_?scale(\.\w*scale)?")


def note_tested_gradients(graph: Graph) -> None:
    """Make targets of the gradients in `isfinite(gradient).all()`, and find the loss scale."""
    nodes = graph.nodes.values()
    gradients = reach((t for node in nodes if node.forward for t in node.outputs), _made_from)
    tested = [
        node.inputs[0]
        for node in nodes
        if node.op == "is_finite"
        and node.inputs[0] in gradients
        and any(user.op == "reduce_and" for user in node.outputs[0].consumers)
    ]
    numbers = (t for node in nodes if not node.inputs for t in node.outputs if t.shape == ())
    scale = graph.loss_scale or next((t for t in numbers if _SCALE.fullmatch(t.name)), None)
    # Float16 gradients are scaled by something, and unless that is known an overflow says nothing.
    is_narrow = any(tensor.dtype == "float16" for tensor in gradients)
    if tested and (scale or not is_narrow):
        graph.targets += tested
        graph.loss_scale = scale


def _made_from(tensor: Tensor) -> list[Tensor]:
    return [output for node in tensor.consumers for output in node.outputs]
