"""One call of a session: its fetches and feeds, its frames, and what it does to variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stepper.engine.context import Context
from stepper.engine.frame import Frame, Stop
from stepper.engine.schedule import Schedule
from stepper.engine.transaction import Transaction
from stepper.errors import uninitialized
from stepper.graph import Element, Node, Role, State, Value
from stepper.values.arrays import copy_out, map_nested


class Run:
    """One call of a graph. Its updates stay in its frames' journals until it is published."""

    def __init__(
        self,
        context: Context,
        plan: Schedule,
        fetches: Any,
        states: Mapping[State, Value] | None = None,
    ) -> None:
        self.context = context
        self.backend = context.backend
        self.closure = closure = plan.closure
        #: Tensors and nodes, nested as the caller nested them.
        self.fetches = fetches
        if states is None:
            states = dict(zip(closure.states, self.backend.read(closure.states), strict=True))
        self.root = Frame(context, plan, context.feeds, states, context.memory_limit)
        self._transaction = Transaction(self.backend, states)

    @property
    def frames(self) -> list[Frame]:
        """The open frames, from the outside in."""
        frames = [self.root]
        while (inner := frames[-1].inner) is not None:
            frames.append(inner)
        return frames

    def trial(self, states: Mapping[State, Value] | None = None, **changes: Any) -> Run:
        """The same call from its start, freeing values as it goes, with `changes` to its context.

        It shares the overrides and the record of effects, and is never to be published.
        """
        changes = {"keep": False, "is_trial": True, "touched": set(), "updated": set(), **changes}
        states = {**self.root.journal.start, **(states or {})}
        return Run(replace(self.context, **changes), self.root.plan, self.fetches, states)

    def advance(self, stop: Stop | None = None, target: Node | None = None) -> bool:
        """Run to the end, or just what one node needs. Returns whether `stop` came first."""
        nodes = self.root.pending() if target is None else self.root.pending_for(target)
        with np.errstate(all="ignore"):
            return self.root.advance(nodes, stop)

    def results(self) -> Any:
        """The fetches of a run that has reached its end."""
        return map_nested(self._result, self.fetches)

    def _result(self, fetch: Element) -> Value:
        if isinstance(fetch, Node):
            return None
        value = self.root.value(fetch)
        if value is None and fetch.node.role is Role.VARIABLE:
            cause = uninitialized(fetch.node.name)
            raise self.root.failure(fetch.node, (), cause) from cause
        return copy_out(self.backend.to_numpy(value))

    def publish(self, *, for_good: bool = False) -> None:
        """Give the backend's variables the values that they have at this point of the run."""
        states, start = set(self.context.touched), self.root.journal.start
        if not (for_good or self.backend.can_uninitialize):
            states = {state for state in states if start[state] is not None}
        self._transaction.write({s: self.root.state(s) for s in states}, for_good=for_good)
        self.context.touched -= states

    def retract(self) -> None:
        """Put the backend's variables back as they were when the run began."""
        self._transaction.roll_back()

    def finish(self, watch: Stop | None = None) -> Any:
        """Run to the end for real, and return the fetches. A failure changes no variable."""
        self.advance(watch)
        results = self.results()
        self.publish(for_good=True)
        return results
