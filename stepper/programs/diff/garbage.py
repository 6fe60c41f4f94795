"""Frees the graphs of earlier calls."""

from __future__ import annotations

import gc
import time

_WORK_PER_COLLECTION = 10
# Seconds after the first graph was made.
_FIRST_WAIT = 1.0


class GraphCollector:
    """Runs the garbage collector, since a graph is a reference cycle that may hold gigabytes."""

    def __init__(self) -> None:
        self._due: float | None = None

    def collect(self) -> None:
        """Collect garbage, but so seldom that it takes at most a tenth of the time."""
        started = time.monotonic()
        if self._due is None:
            self._due = started + _FIRST_WAIT
        elif started >= self._due:
            gc.collect()
            self._due = started + _WORK_PER_COLLECTION * (time.monotonic() - started)
