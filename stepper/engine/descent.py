"""A loop, branch or call that is part way through its bodies."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from stepper.graph import Node, Pass, State, Value


class Passable(Protocol):
    """What a descent needs of a `Frame`, which itself holds a descent."""

    @property
    def has_begun(self) -> bool: ...
    def enter(self, node: Node, entry: Pass, states: Mapping[State, Value]) -> Any: ...
    def finish(self, stop: Any) -> list[Value] | None: ...
    def state(self, state: State) -> Value: ...
    def back(self) -> Node | None: ...
    def close(self) -> None: ...
    def failure(self, node: Node, arguments: Sequence[Value], cause: Exception) -> Exception: ...


F = TypeVar("F", bound=Passable)


class Descent(Generic[F]):
    """A node's way through its bodies. Only the current pass has a frame."""

    def __init__(self, node: Node, arguments: Sequence[Value]) -> None:
        self.node = node
        self.frame: F | None = None
        self._arguments = arguments
        self._passes = 0
        self._rule: Generator[Pass, Sequence[Value], Sequence[Value]]

    def run(self, outer: F, stop: Any, last_pass: int | None = None) -> Sequence[Value] | None:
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
                if (outputs := frame.finish(stop)) is None or self._passes == last_pass:
                    return None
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

    def back(self, outer: F) -> Node | None:
        """Undo one node. At the start of a pass, replay those before it; at the entry, close."""
        undone = None
        while self.frame is not None:
            undone = undone or self.frame.back()
            if self.frame.has_begun:
                break
            earlier = self._passes - 1
            self.close()
            if earlier:
                self.run(outer, None, last_pass=earlier)
        return undone

    def close(self) -> None:
        frame, self.frame = self.frame, None
        if frame is not None:
            frame.close()
