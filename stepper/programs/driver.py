"""Numbers the steps of one process, and keeps the history of their losses and norms.

`check`, the prompt and `diff` each take their steps from a `Driver`, so that "call #7" is the same
call to all of them, whatever the framework.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stepper.analysis.training.history import History, Trend
from stepper.engine.host import OnStep, Step
from stepper.engine.run import Run
from stepper.graph import Node
from stepper.internal_errors import is_from_a_signal


class Driver:
    """An `OnStep` for any number of threads. It numbers each step, and gives it to `on_step`."""

    def __init__(
        self, on_step: OnStep, first_call: int = 1, on_count: Callable[[], None] = lambda: None
    ) -> None:
        #: How many steps have been counted.
        self.count = 0
        #: The calls before this one go by at full speed.
        self.first_call = first_call
        self._on_step = on_step
        self._on_count = on_count
        self._history = History()
        self._lock = threading.Lock()
        self._thread = threading.local()

    def __call__(self, step: Step) -> Any:
        if getattr(self._thread, "is_internal", False):
            return step.unwatched()
        if not (step.only_sets_up or self._only_initializes(step)):
            self._number(step)
        try:
            return self._on_step(step)
        finally:
            self._keep_stats(step)

    def skips_next(self) -> bool:
        """Whether the next call comes before `first_call`."""
        return self.count + 1 < self.first_call

    def skips(self, step: Step) -> bool:
        """Whether a step comes before `first_call`."""
        return self.skips_next() if step.number is None else step.number < self.first_call

    def trend(self, step: Step) -> Trend | None:
        """The history of the run up to a step, if any of it was measured."""
        self._keep_stats(step)
        return None if step.number is None else self._history.trend(step.number)

    @contextmanager
    def internal_calls(self) -> Iterator[None]:
        """Within this block, the thread's calls are stepper's own, and so no steps."""
        self._thread.is_internal = True
        try:
            yield
        finally:
            self._thread.is_internal = False

    def _number(self, step: Step) -> None:
        with self._lock:
            # A script that never calls a module or an optimizer is one call, from end to end.
            is_only_call = step.extent == "rest" and not self.count
            is_call = step.extent in ("whole", "failed") or is_only_call
            step.is_counted = is_call and not step.continues
            step.number = self.count + (not step.continues)
            if step.is_counted:
                self.count += 1
                self._on_count()

    def _keep_stats(self, step: Step) -> None:
        if step.stats is not None and not step.stats.is_empty and step.number is not None:
            with self._lock:
                self._history.add(step.number, step.stats)
            step.stats = None

    def _only_initializes(self, step: Step) -> bool:
        """Whether a step before the first call does no more than initialize variables."""
        if self.count or not (step.may_initialize and step.takes_results):
            return False
        try:
            with self.internal_calls():
                return _is_initializer(step.open(keep=False))
        except Exception as error:
            if is_from_a_signal(error):
                raise
            # Whoever takes the step meets the same error, and knows what to say of it.
            return False


def _is_initializer(run: Run) -> bool:
    """Whether a run fetches nothing, and only gives variables their first values."""
    closure, start = run.closure, run.root.journal.start
    if not all(isinstance(target, Node) for target in closure.targets):
        return False
    if closure.updated_variables:
        return all(start[state] is None for state in closure.updated_variables)
    return not closure.effects and not any(node.outputs for node in closure.order)
