"""Ends a program: as Python would, or early and whether it likes it or not."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import ClassVar, NoReturn

from stepper.engine.host import replaced
from stepper.programs import private
from stepper.programs.ledger import Ledger
from stepper.programs.processes import Descendants

# Seconds that a stopped program has to end its own processes, and for the rest of its clean-up.
_GRACE_FOR_PROCESSES, _GRACE_FOR_CLEAN_UP = 1.0, 10.0


class Quit(SystemExit):
    """Unwinds a program that is to end, since the user left the prompt or there is a finding."""

    def __init__(self, status: int = 0) -> None:
        super().__init__()
        #: What stepper itself is to exit with.
        self.status = status


class Ending:
    """How one run of a script ends. Any thread may `stop` it."""

    #: Whether this process exists only for the command. If not, it is never shut down from here.
    owns_process: ClassVar[bool] = False

    def __init__(self, ledger: Ledger) -> None:
        #: The exit status, once the program has been stopped.
        self.status: int | None = None
        self.descendants = Descendants(ledger)
        self._ledger = ledger
        self._thread = threading.current_thread()
        self._earlier_threads = set(threading.enumerate())
        self._told: set[threading.Thread] = set()
        self._interruptible = False
        self._in_exit_handlers = False
        self._unwound = threading.Event()
        self._signals = os.name == "posix" and self._thread is threading.main_thread()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stretch of the program that `stop` breaks off, even if it is waiting for something."""

        def on_signal(*_: object) -> None:
            if self._interruptible and self.status is not None and self._thread not in self._told:
                raise self.quit()

        def on_thread_error(error: threading.ExceptHookArgs) -> None:
            if self.status is None:
                report(error)

        report = threading.excepthook
        with ExitStack() as undo, suppress(Quit):
            undo.enter_context(replaced(threading, "excepthook", on_thread_error))
            if self._signals:
                # Programs have little use for this signal, and one that comes late is ignored.
                undo.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, on_signal))
            try:
                self._interruptible = True
                yield
            finally:
                self._interruptible = False

    def stop(self, status: int) -> None:
        """Begin to end the program. Its clean-up may run, but not for long."""
        if self.status is not None:
            return
        # Noted now, since a process is lost from sight when its parent ends.
        self.descendants.living()
        self.status = status
        if self.owns_process:
            # What is cut off halfway, such as a pool, complains when it is collected.
            sys.unraisablehook = lambda error: None
        threading.Thread(target=self._enforce, daemon=True).start()
        if self._signals and threading.current_thread() is not self._thread:
            signal.pthread_kill(self._thread.ident or 0, signal.SIGURG)

    def quit(self) -> Quit:
        """What unwinds this thread of a stopped program. If it has caught one before, exit."""
        if threading.current_thread() in self._told and self.owns_process:
            self._force()
        self._told.add(threading.current_thread())
        return Quit(self.status or 0)

    def is_cleaning_up(self) -> bool:
        """Whether this thread is on its way out: in a `finally`, an `except` or an exit handler."""
        error = sys.exception()
        while error is not None and not isinstance(error, Quit | KeyboardInterrupt):
            error = error.__context__
        is_main = threading.current_thread() is self._thread
        return error is not None or (is_main and self._in_exit_handlers)

    def finish(self) -> None:
        """Do what Python does once a script's last line has run."""
        if self.owns_process:
            with self.interruptible():
                if self.status is None:
                    private.join_threads()
            self._in_exit_handlers = True
            private.run_exit_handlers()
        if self.status is not None:
            self.descendants.kill()

    def close(self) -> None:
        """Say that the program has had its turn, so that nothing of it need be waited for."""
        self._unwound.set()

    def still_running(self) -> list[str]:
        """The threads and processes that outlive the program, and so may make calls unseen."""
        deadline = time.monotonic() + _GRACE_FOR_PROCESSES
        while (pythons := self.descendants.pythons()) and time.monotonic() < deadline:
            time.sleep(0.05)
        threads = set(threading.enumerate()) - self._earlier_threads
        return [
            *(f"the thread {thread.name}" for thread in threads if not thread.daemon),
            *(f"the Python process {process.pid}" for process in pythons),
        ]

    def _enforce(self) -> None:
        if not self._unwound.wait(_GRACE_FOR_PROCESSES):
            self.descendants.kill()
        if self.owns_process:
            if self._unwound.wait(_GRACE_FOR_CLEAN_UP):
                # Python now exits by itself, unless a thread holds it up.
                time.sleep(_GRACE_FOR_PROCESSES)
            self._force()

    def _force(self) -> NoReturn:
        try:
            self.descendants.kill()
            self._ledger.remove()
        finally:
            exit_at_once(self.status or 0)


def exit_at_once(status: int) -> NoReturn:
    """End this process, keeping what it has printed."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)
