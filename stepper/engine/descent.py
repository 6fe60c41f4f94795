"""A loop, branch or call that is part way through its bodies."""

from __future__ import annotations

from collections.abc import Container, Generator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from stepper.engine.saved_passes import SavedPasses
from stepper.graph import Node, Pass, State, Value
from stepper.handles import Handles

#: Each replay saves this many times as many passes as the one before. So a long way back takes few
#: replays, and a short one takes little room.
_GROWTH = 32


class Passable(Protocol):
    """What a descent needs of a `Frame`, which itself holds a descent."""

    handles: Handles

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
        #: A rule cannot go back, so it is past the open pass if that was opened from `_saved`.
        self._rule_is_ahead = False
        self._saved: SavedPasses | None = None
        self._passes_to_save = 1

    @property
    def passes_over(self) -> int:
        """How many passes came before the open one."""
        return 0 if self.frame is None else self._passes - 1

    def run(self, outer: F, stop: Any, last_pass: int | None = None) -> Sequence[Value] | None:
        """The node's results, or None if `stop` or the end of `last_pass` comes first."""
        return self._run(outer, stop, last_pass, saving=())

    def _run(
        self, outer: F, stop: Any, last_pass: int | None, saving: Container[int]
    ) -> Sequence[Value] | None:
        node = self.node
        while True:
            frame, outputs = self.frame, None
            if frame is None:
                assert node.rule is not None
                inputs, values = self._arguments[: len(node.inputs)], self._arguments
                states = dict(zip(node.states, values[len(inputs) :], strict=True))
                self._rule, self._passes, self._rule_is_ahead = node.rule(*inputs), 0, False
            else:
                if (outputs := frame.finish(stop)) is None or self._passes == last_pass:
                    return None
                if self._rule_is_ahead:
                    self._replay(outer, self._passes)
                    continue
                states = {state: frame.state(state) for state in node.states}
            # With no frame, an interrupted rule starts again from the node's entry.
            self._close_frame()
            number = self._passes + 1
            try:
                entry = self._rule.send(outputs)  # type: ignore[arg-type]
                self._open(outer, number, entry, states)
            except StopIteration as end:
                self.close()
                return [*end.value, *(states[state] for state in node.updates)]
            except Exception as error:
                raise outer.failure(node, self._arguments, error) from error
            if self._saved is not None and number in saving:
                self._saved.put(number, entry, states)

    def _open(self, outer: F, number: int, entry: Pass, states: Mapping[State, Value]) -> None:
        frame = outer.enter(self.node, entry, states)
        if self._saved is not None:
            frame.handles.limit -= self._saved.size
        self.frame, self._passes = frame, number

    def _replay(self, outer: F, last_pass: int, saving: Container[int] = ()) -> None:
        """Run from the node's entry to the end of a pass."""
        self._close_frame()
        self._run(outer, None, last_pass, saving)

    def back(self, outer: F) -> Node | None:
        """Undo one node. From the start of a pass, go to the end of the one before, or close."""
        undone = None
        while self.frame is not None:
            undone = undone or self.frame.back()
            if self.frame.has_begun:
                break
            if earlier := self._passes - 1:
                self._reopen(outer, earlier)
            else:
                self.close()
        return undone

    def _reopen(self, outer: F, number: int) -> None:
        """Stand at the end of an earlier pass."""
        if self._saved is not None and number in self._saved:
            self._close_frame()
            self._rule_is_ahead = True
            self._open(outer, number, *self._saved.take(number))
            self.run(outer, None, last_pass=number)
            return
        self.close()
        # A body has at least half of the memory, and gives up to half of that.
        self._saved = SavedPasses(outer.handles.limit // 4, outer.handles.folder, self._arguments)
        self._passes_to_save *= _GROWTH
        self._replay(outer, number, saving=range(number - self._passes_to_save, number))

    def _close_frame(self) -> None:
        frame, self.frame = self.frame, None
        if frame is not None:
            frame.close()

    def close(self) -> None:
        """Give up the open pass and the saved ones, with their files."""
        self._close_frame()
        if self._saved is not None:
            self._saved.clear()
