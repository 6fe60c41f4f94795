"""A loop, branch or call that is part way through its bodies."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

from stepper.graph import Node, Pass, Value

if TYPE_CHECKING:
    from stepper.frame import Frame, Stop


class Descent:
    """A node's way through its bodies. Only the current pass has a frame."""

    def __init__(self, node: Node, arguments: Sequence[Value]) -> None:
        self.node = node
        self.frame: Frame | None = None
        self._arguments = arguments
        self._passes = 0
        self._rule: Generator[Pass, Sequence[Value], Sequence[Value]]

    def run(
        self, outer: Frame, stop: Stop | None, last_pass: int | None = None
    ) -> Sequence[Value] | None:
        """The node's results, or None if `stop` or the end of `last_pass` comes first."""
        node = self.node
        while True:
            frame, outputs = self.frame, None
            if frame is None:
                assert node.rule is not None
                inputs, values = self._arguments[: len(node.inputs)], self._arguments
                states = dict(zip(node.states, values[len(inputs) :], strict=True))
                self._rule, self._passes = node.rule(*inputs), 0
            else:
                if frame.advance(frame.pending(), stop) or self._passes == last_pass:
                    return None
                outputs = [*map(frame.value, frame.closure.graph.outputs)]
                states = {state: frame.state(state) for state in node.states}
            # With no frame, an interrupted rule starts again from the node's entry.
            self.close()
            try:
                entry = self._rule.send(outputs)  # type: ignore[arg-type]
                self.frame = outer.enter(node, entry, states)
            except StopIteration as end:
                return [*end.value, *(states[state] for state in node.updates)]
            except Exception as error:
                raise outer.failure(node, self._arguments, error) from error
            self._passes += 1

    def back(self, outer: Frame) -> Node | None:
        """Undo one node. At the start of a pass, replay those before it; at the entry, close."""
        undone = None
        while self.frame is not None:
            undone = undone or self.frame.back()
            if self.frame.done or self.frame.descent is not None:
                break
            earlier = self._passes - 1
            self.close()
            if earlier:
                self.run(outer, None, last_pass=earlier)
        return undone

    def close(self) -> None:
        frame, self.frame = self.frame, None
        while frame is not None:
            frame.handles.discard_files()
            frame = frame.inner
