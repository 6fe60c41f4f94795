"""The one place where a run changes the user's variables."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from functools import partial
from weakref import WeakValueDictionary

from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import State, Value
from stepper.interrupts import despite_interrupts
from stepper.text import abridged

#: The variables that hold an update which may still be taken back, and whose update it is.
_provisional: WeakValueDictionary[Hashable, Transaction] = WeakValueDictionary()


class Transaction:
    """One run's writes to the variables. Each is made whole or not at all, and loses no update.

    Random streams are written too, but anything may draw from them meanwhile.
    """

    def __init__(self, backend: Backend, start: Mapping[State, Value]) -> None:
        self._backend = backend
        self._start = start
        #: What was last written, and what the backend made of it.
        self._written = dict(start)
        self._stored = dict(start)
        self._held: set[Hashable] = set()

    def write(self, values: Mapping[State, Value], *, for_good: bool = False) -> None:
        """Store these values. Unless it is `for_good`, no other run may update those variables."""
        with self._backend.updating:
            changed = self._unwritten(values)
            if taken := [s for s in changed if self._is_held_by_another(s)]:
                raise StepperError(
                    f"Cannot update {_names(taken)} while another stepper holds an update that it "
                    "may take back. Finalize or close that stepper first."
                )
            if outdated := self._changed_from_outside(changed):
                raise StepperError(
                    f"Cannot update {_names(outdated)}: something else did so after this run "
                    "began, and its update would be lost. Start the run again."
                )
            despite_interrupts(partial(self._store, changed, for_good))

    def roll_back(self) -> None:
        """Put back the values that the run began with, except over someone else's update."""
        with self._backend.updating:
            changed = self._unwritten(self._start)
            outdated = self._changed_from_outside(changed)
            ours = {state: value for state, value in changed.items() if state not in outdated}
            despite_interrupts(partial(self._store, ours, True))
        if outdated:
            raise StepperError(
                f"Did not restore {_names(outdated)}: something else made an update on top of "
                "the stepper's, and it would be lost. Both updates stand."
            )

    def _unwritten(self, values: Mapping[State, Value]) -> dict[State, Value]:
        return {s: value for s, value in values.items() if value is not self._written[s]}

    def _is_held_by_another(self, state: State) -> bool:
        return state.is_variable and _provisional.get(self._backend.home(state), self) is not self

    def _changed_from_outside(self, states: Collection[State]) -> list[State]:
        variables = [state for state in states if state.is_variable]
        found = zip(variables, self._backend.read(variables), strict=True)
        return [state for state, value in found if not self._is_same(value, self._stored[state])]

    def _is_same(self, first: Value, second: Value) -> bool:
        if first is second or first is None or second is None:
            return first is second
        return not self._backend.largest_difference(first, second)

    def _store(self, values: Mapping[State, Value], for_good: bool) -> None:
        backend, states = self._backend, list(values)
        try:
            backend.write(values)
        except Exception:
            old = {state: self._written[state] for state in states}
            backend.write(
                {s: v for s, v in old.items() if v is not None or backend.can_uninitialize}
            )
            raise
        self._stored.update(zip(states, backend.read(states), strict=True))
        self._written.update(values)
        if for_good:
            self._release(self._held)
            return
        for state in (state for state in states if state.is_variable):
            home = backend.home(state)
            if values[state] is self._start[state]:
                self._release([home])
            else:
                self._held.add(home)
                _provisional[home] = self

    def _release(self, homes: Collection[Hashable]) -> None:
        for home in list(homes):
            _provisional.pop(home, None)
            self._held.discard(home)


def _names(states: Collection[State]) -> str:
    return abridged([state.name for state in states])
