"""Has the Python function of a `pure_callback` run only as often as the program runs it.

JAX allows more calls, but programs do keep state there, such as a random generator. So the
program's own run is logged, and the screened form and the stepped call are answered from the log.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import numpy as np

from stepper.saving.kernels import CROSS_DEVICE_TOLERANCE, TOLERANCE, OpCall, StoredResults

# Callbacks run on XLA's threads, so these cannot be local to the caller's.
_writing: list[CallbackLog] = []
_reading: list[CallbackLog] = []


class CallbackLog:
    """What each callback took and gave in one call."""

    def __init__(self) -> None:
        self.cases: dict[Any, list[OpCall]] = defaultdict(list)

    def writing(self) -> AbstractContextManager[None]:
        """A `with` block for the program's own run. Its callbacks must have ended with it."""
        return _listed(self, _writing)

    def reading(self) -> AbstractContextManager[None]:
        """A `with` block in which a callback is called only with arguments that are new."""
        return _listed(self, _reading)

    def recall(self, callback: Any, arguments: Sequence[Any]) -> OpCall | None:
        """The next case with these arguments, which another form of the call rounds differently."""
        cases = self.cases.get(callback, [])
        lookup = StoredResults(cases, np.asarray)
        case = lookup.find(arguments, TOLERANCE) or lookup.find(arguments, CROSS_DEVICE_TOLERANCE)
        # A loop may pass the same arguments many times, and get another result each time.
        cases.sort(key=lambda each: each is case)
        return case


@contextmanager
def _listed(log: CallbackLog, logs: list[CallbackLog]) -> Iterator[None]:
    logs.append(log)
    try:
        yield
    finally:
        logs.remove(log)


def through_logs(run_callback: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function by which JAX runs every `pure_callback`."""

    @wraps(run_callback)
    def run_or_recall(*arguments: Any, callback: Any, **how: Any) -> Any:
        writing = [*_writing]
        for log in [] if writing else [*_reading]:
            if case := log.recall(callback, arguments):
                return case.results
        results = run_callback(*arguments, callback=callback, **how)
        for log in writing:
            # XLA uses the arguments' memory again.
            log.cases[callback].append(
                OpCall([*map(np.array, arguments)], [*map(np.array, results)])
            )
        return results

    return run_or_recall
