"""What an order has done after each node."""

from __future__ import annotations

from stepper.calls import Order
from stepper.frame import Frame, Stop
from stepper.graph import Node, Path, Tensor


def filtering(order: Order, passing: list[tuple[Path, Tensor]]) -> Stop:
    """A watcher that adds the tensors that pass the order's filter to a list."""
    passes, excluded, scope = order.passes, order.excluded, order.scope or None
    assert passes is not None

    def watch(frame: Frame, node: Node) -> None:
        if excluded is not None and excluded.match(node.name):
            return
        held, expose = frame.handles.held, frame.context.runtime.expose
        for tensor in node.outputs:
            if tensor in held:
                value = held[tensor]
            elif frame.has_value(tensor):
                value = frame.value(tensor)
            else:
                continue
            if (scope is None or scope.includes(frame, tensor)) and passes(tensor, expose(value)):
                passing.append((frame.path, tensor))

    return watch


def forgetting(order: Order) -> Stop:
    """A watcher that frees the tensors outside the order's scope after their last use."""

    def watch(frame: Frame, node: Node) -> None:
        *_, frees = frame.schedule.steps[node]
        for tensor in frees:
            if tensor in frame.handles.held and not order.scope.includes(frame, tensor):
                frame.handles.drop(tensor)

    return watch
