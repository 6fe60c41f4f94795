"""What `run`'s filter and scope do after each node."""

from __future__ import annotations

from stepper.engine.frame import Frame, Stop
from stepper.graph import FramePath, Node, Tensor
from stepper.prompt.calls import NextStop


def filtering(next_stop: NextStop, passing: list[tuple[FramePath, Tensor]]) -> Stop:
    """A watcher that adds the tensors that pass `run`'s filter to a list."""
    passes, excluded, scope = next_stop.passes, next_stop.excluded, next_stop.scope or None
    assert passes is not None

    def watch(frame: Frame, node: Node) -> None:
        if excluded is not None and excluded.match(node.name):
            return
        held, to_numpy = frame.handles.held, frame.context.backend.to_numpy
        for tensor in node.outputs:
            if tensor in held:
                value = held[tensor]
            elif frame.has_value(tensor):
                value = frame.value(tensor)
            else:
                continue
            if (scope is None or scope.includes(frame, tensor)) and passes(tensor, to_numpy(value)):
                passing.append((frame.path, tensor))

    return watch


def forgetting(next_stop: NextStop) -> Stop:
    """A watcher that frees the tensors outside `run`'s scope after their last use."""

    def watch(frame: Frame, node: Node) -> None:
        *_, frees = frame.schedule.steps[node]
        for tensor in frees:
            if tensor in frame.handles.held and not next_stop.scope.includes(frame, tensor):
                frame.handles.drop(tensor)

    return watch
