"""A training step that is skipped unless its gradients are finite, as under loss scaling.

Its results are always finite. So the gradients count as results too, and only an overflow that a
lower loss scale would cure is harmless.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepper.closure import reach
from stepper.graph import Graph, Node, Role, Tensor


def note_tested_gradients(graph: Graph, backward: Sequence[Node]) -> None:
    """Make targets of the gradients in `isfinite(gradient).all()`, and find the loss scale.

    `backward` has the nodes of the backward pass in order, with those in loops and branches.
    """
    nodes, is_backward = graph.nodes.values(), set(backward).__contains__
    makers = (
        node
        for node in nodes
        if is_backward(node) or any(is_backward(n) for b in node.bodies for n in b.all_nodes())
    )
    gradients = reach((tensor for node in makers for tensor in node.outputs), _made_from)
    tested = [
        node.inputs[0]
        for node in nodes
        if node.op == "is_finite"
        and node.inputs[0] in gradients
        and any(user.op == "reduce_and" for user in node.outputs[0].consumers)
    ]
    graph.targets += tested
    if not tested or graph.loss_scale is not None:
        return
    factors = [*_factors(graph, backward)]
    # Float16 is always scaled. In a wider type, a factor may just weigh one term of the loss.
    if not any(tensor.dtype == "float16" for node in backward for tensor in node.outputs):
        divisors = {_uncast(node.inputs[1]) for node in nodes if node.op == "div"}
        factors = [factor for factor in factors if factor in divisors]
    given = (factor for factor in factors if factor.node.role is not Role.CONSTANT)
    graph.loss_scale = next(given, None) or next(filter(_enlarges, factors), None)


def _factors(graph: Graph, backward: Sequence[Node]) -> Iterator[Tensor]:
    """The numbers that the backward pass multiplies by, and that no array has gone into."""
    arrays = (t for node in graph.nodes.values() for t in node.outputs if t.shape != ())
    from_arrays = reach(arrays, _made_from)
    is_backward = set(backward).__contains__
    for factor in (t for node in backward if node.op == "mul" for t in node.inputs):
        # A body's input has the name of the outer value that it stands for.
        outer = graph.tensors.get(_uncast(factor).name)
        if outer and outer not in from_arrays and not is_backward(outer.node):
            yield outer


def _uncast(tensor: Tensor) -> Tensor:
    return _uncast(tensor.node.inputs[0]) if tensor.node.word in ("cast", "identity") else tensor


def _enlarges(constant: Tensor) -> bool:
    assert constant.node.compute is not None
    return bool(np.abs(constant.node.compute()[0]) > 1)


def _made_from(tensor: Tensor) -> list[Tensor]:
    return [output for node in tensor.consumers for output in node.outputs]
