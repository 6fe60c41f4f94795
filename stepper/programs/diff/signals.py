"""Passes the signals that `diff` gets on to its programs, which have sessions of their own."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Those by which a user or a scheduler ends a job, or warns it. Windows has only the first two.
PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Signalled(KeyboardInterrupt):
    """A signal has ended the comparison, since the two programs got it at different points."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


class Signals:
    """Raises `Signalled` at the first signal."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._is_held = self._has_raised = False

    @contextmanager
    def passed_to(self, send: Callable[[int], None]) -> Iterator[None]:
        """Give each signal to `send`, within a `with` block. A second Ctrl-C becomes SIGKILL."""

        def handle(number: int, frame: object) -> None:
            is_repeated = number == signal.SIGINT and number in self._received
            self._received.append(number)
            send(signal.SIGKILL if is_repeated else number)
            if not self._is_held:
                self._raise_if_due()

        can_handle = threading.current_thread() is threading.main_thread()
        with ExitStack() as undo:
            for number in PASSED_ON if can_handle else ():
                # The programs have inherited that, as under nohup.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    undo.callback(signal.signal, number, signal.signal(number, handle))
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off `Signalled` until the end of a `with` block."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._received and not self._has_raised:
            self._has_raised = True
            raise Signalled(self._received[0])


@contextmanager
def deferred() -> Iterator[None]:
    """In a program's process, keep its signal handlers from running while it awaits its turn."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
