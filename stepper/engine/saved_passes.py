"""How a loop's earlier passes began, so that going back need not replay it for each one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stepper.graph import Pass, State, Value
from stepper.handles import SpillFolder
from stepper.values.arrays import size_of


class _Saved(NamedTuple):
    """A value in memory, with the bytes that it is charged for, or else in a file."""

    value: Value = None
    size: int = 0
    file: Path | None = None


class SavedPasses:
    """The inputs and states of some passes, by number. Past `limit` bytes they go to disk."""

    def __init__(self, limit: int, folder: SpillFolder, shared: Sequence[Value]) -> None:
        """`shared` has values that stay in memory anyway, such as a loop's own inputs."""
        self.size = 0
        self._limit = limit
        self._folder = folder
        self._shared = {id(value): value for value in shared}
        self._passes: dict[int, tuple[Pass, dict[State, _Saved]]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._passes

    def put(self, number: int, entry: Pass, states: Mapping[State, Value]) -> None:
        """Keep what a pass begins with."""
        inputs = [*map(self._save, entry.inputs)]
        saved = {state: self._save(value) for state, value in states.items()}
        self._passes[number] = entry._replace(inputs=inputs), saved

    def take(self, number: int) -> tuple[Pass, dict[State, Value]]:
        """What a pass begins with. It is kept no longer."""
        entry, saved = self._passes.pop(number)
        inputs = [*map(self._load, entry.inputs)]
        return entry._replace(inputs=inputs), {s: self._load(each) for s, each in saved.items()}

    def clear(self) -> None:
        """Forget every pass, and remove their files."""
        while self._passes:
            _, (entry, saved) = self._passes.popitem()
            for each in (*entry.inputs, *saved.values()):
                self._free(each)

    def _save(self, value: Value) -> _Saved:
        size = 0 if id(value) in self._shared else size_of(value)
        if size and self.size + size > self._limit:
            return _Saved(file=self._folder.write(value))
        self.size += size
        return _Saved(value, size)

    def _load(self, saved: _Saved) -> Value:
        value = saved.value if saved.file is None else self._folder.read(saved.file)
        self._free(saved)
        return value

    def _free(self, saved: _Saved) -> None:
        self.size -= saved.size
        if saved.file is not None:
            saved.file.unlink(missing_ok=True)
