"""A line on the terminal that shows that long work is going on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from stepper.engine.frame import Stop
from stepper.engine.node_stepper import NodeStepper


class Ticker:
    """Shows `text()` on standard error once work has gone on for a while, if that is a terminal."""

    def __init__(self, text: Callable[[], str]) -> None:
        self._text = text
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _tick(self) -> None:
        line = ""
        while not self._stopped.wait(0.2 if line else 0.6):
            line = f"{self._text()} (Ctrl-C stops)"
            # The cursor goes back, so that whatever is printed next writes over the line.
            print(line, end="\r", file=sys.stderr, flush=True)
        if line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)


class NodeCounter(Ticker):
    """A ticker that counts the nodes that it is called for."""

    def __init__(self) -> None:
        super().__init__(lambda: f"{self.nodes:,} nodes run")
        self.nodes = 0

    def __call__(self, *where: object) -> None:
        self.nodes += 1


@contextmanager
def counting(stepper: NodeStepper, *watchers: Stop) -> Iterator[NodeCounter]:
    """Shows progress while a stepper, or a trial that is given the counter, runs nodes.

    The watchers observe the stepper for just as long.
    """
    before = len(stepper.observers)
    with NodeCounter() as counter:
        stepper.observers += [counter, *watchers]
        try:
            yield counter
        finally:
            del stepper.observers[before:]
