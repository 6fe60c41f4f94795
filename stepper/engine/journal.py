"""The journal of a frame's updates, which lets any of them be undone."""

from __future__ import annotations

from collections.abc import Container, Mapping

from stepper.graph import Node, State, Value


class Journal:
    """Each state's value as the frame began, and after each update that has run.

    Values are never altered in place, so undoing an update is forgetting its entry.
    """

    def __init__(self, start: Mapping[State, Value]) -> None:
        self.start = start
        self._entries: dict[State, dict[Node, Value]] = {}

    def copy(self) -> Journal:
        """A journal with the same entries, which can change apart from this one."""
        other = Journal(self.start)
        other._entries = {state: dict(entries) for state, entries in self._entries.items()}
        return other

    def record(self, update: Node, state: State, value: Value) -> None:
        """Note the value that an update gave a state."""
        self._entries.setdefault(state, {})[update] = value

    def forget(self, update: Node) -> None:
        """Undo an update."""
        for state in update.updates:
            self._entries.get(state, {}).pop(update, None)

    def after(self, state: State, update: Node | None) -> Value:
        """A state's value just after an update or, for None, as the frame began."""
        return self.start[state] if update is None else self._entries[state][update]

    def last_update(self, state: State, skipped: Container[Node]) -> Node | None:
        """The latest update that counts. Those run in order, so it is the last one recorded."""
        updates = reversed(self._entries.get(state, {}))
        return next((update for update in updates if update not in skipped), None)
