"""Ends a watched program, as Python would at its last line, or early at a finding or a `quit`.

Files that it is writing are waited for, and threads or processes that hang are cut off.
"""

from __future__ import annotations

import atexit
import importlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import ClassVar, NoReturn

import psutil  # type: ignore[import-untyped]

from stepper.patches import replaced
from stepper.programs import pending_writes
from stepper.programs.processes import Descendants
from stepper.programs.shared_state import SharedState
from stepper.sources import is_users

# Seconds for something that is about to happen anyway, such as a new thread opening its file.
_MOMENT = 1.0
# Seconds after which a file that has not changed no longer holds up a program that could go on.
_STALL = 3.0
# A program's clean-up may be what closes a file, so it is put off for no more seconds than this.
_LONGEST_DELAY = 60.0


class Quit(SystemExit):
    """Unwinds a program that is to end, since the user left the prompt or there is a finding."""

    def __init__(self, status: int = 0) -> None:
        super().__init__()
        #: What stepper itself is to exit with.
        self.status = status


def is_unwinding() -> bool:
    """Whether this thread is in a `finally` or an `except` block on its way out."""
    error = sys.exception()
    while error is not None and not isinstance(error, Quit | KeyboardInterrupt):
        error = error.__context__
    return error is not None


class Shutdown:
    """How one run of a script ends. Any thread may `stop` it."""

    #: Whether this process exists only for the command. If not, it is never shut down from here.
    owns_process: ClassVar[bool] = False
    _writes: pending_writes.PendingWrites
    _threads_at_stop: list[threading.Thread]

    def __init__(self, shared: SharedState) -> None:
        #: The exit status, once the program has been stopped.
        self.status: int | None = None
        self._descendants = Descendants(shared)
        self._shared = shared
        self._thread = threading.current_thread()
        self._other_threads: set[threading.Thread] = set()
        self._told: set[threading.Thread] = set()
        self._depth = 0
        self._interruptible = self._has_returned = self._is_overdue = self._is_hurried = False
        self._closed = threading.Event()
        self._signals = os.name == "posix" and self._thread is threading.main_thread()

    def begin(self) -> None:
        """Say that the script starts now, so the threads and frames so far are not its own."""
        self._other_threads |= set(threading.enumerate())
        self._depth = len(traceback.extract_stack()) - 1

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stretch of the program that `stop` breaks off, even if it is waiting for something."""

        def on_signal(*_: object) -> None:
            is_due = self._is_overdue or not (self._has_returned or self._thread in self._told)
            if self._interruptible and self.status is not None and is_due:
                self._told.add(self._thread)
                raise Quit(self.status)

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
        """Begin to end the program. Its clean-up runs, unless it hangs."""
        if self.status is not None:
            return
        own = [psutil.Process()] if self.owns_process else []
        # This also notes the descendants, which are lost from sight when their parents end.
        self._writes = pending_writes.PendingWrites(lambda: [*own, *self._descendants.living()])
        self._threads_at_stop = threading.enumerate()
        self.status = status
        if self.owns_process:
            # What is cut off halfway, such as a pool, complains when it is collected.
            sys.unraisablehook = lambda error: None
        is_elsewhere = threading.current_thread() is not self._thread
        enforcer = threading.Thread(target=self._enforce, args=[is_elsewhere], daemon=True)
        self._other_threads.add(enforcer)
        enforcer.start()

    def quit(self) -> Quit:
        """The exception that ends this thread of a stopped program.

        If the main thread catches it and makes another call, the process is ended by force.
        """
        thread = threading.current_thread()
        if thread not in self._told:
            self._told.add(thread)
            # Unwinding may end a pool that is saving, or write to the same file.
            self._writes.wait(_STALL, at_most=_LONGEST_DELAY)
        elif thread is self._thread and self.owns_process:
            self._wait_for_threads()
            self._force()
        else:
            # It may be a loop that catches everything.
            time.sleep(0.01)
        return Quit(self.status or 0)

    def has_told_this_thread(self) -> bool:
        """Whether this thread has been given its `Quit`."""
        return threading.current_thread() in self._told

    def is_cleaning_up(self) -> bool:
        """Whether this thread of a stopped program is on its way out, or was started by that."""
        thread = threading.current_thread()
        in_exit_handlers = thread is self._thread and self._has_returned
        return is_unwinding() or in_exit_handlers or thread not in self._threads_at_stop

    def finish(self) -> None:
        """Do what Python does once a script's last line has run."""
        self._has_returned = True
        self._wait_for_threads()
        if self.owns_process:
            with self.interruptible():
                atexit._run_exitfuncs()

    def break_off(self, status: int) -> None:
        """End a program that Ctrl-C or a closed pipe has unwound. If it was ending, hurry."""
        if self.status is None:
            self.stop(status)
            with suppress(KeyboardInterrupt):
                self.finish()
                return
        self._is_hurried = True

    def close(self) -> None:
        """Say that the script is over. If it was stopped, wait for its processes to end too."""
        try:
            waits = self.status is not None and self.owns_process and not self._is_hurried
            while waits and self._descendants.living():
                time.sleep(0.05)
        finally:
            if self.status is not None:
                self._descendants.kill()
            self._closed.set()

    def still_running(self) -> list[str]:
        """The threads and processes that outlive the program, and so may make calls unseen."""
        deadline = time.monotonic() + _MOMENT
        while (pythons := self._descendants.pythons()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return [*self._awaited_threads(), *(f"the Python process {each.pid}" for each in pythons)]

    def _threads(self) -> set[threading.Thread]:
        return set(threading.enumerate()) - self._other_threads

    def _awaited_threads(self) -> list[str]:
        return sorted(f"the thread {each.name}" for each in self._threads() if not each.daemon)

    def _wait_for_threads(self) -> None:
        if self.owns_process:
            with self.interruptible():
                _join_threads()
        if self.status is not None and (self._threads() or self._descendants.living()):
            # Python does not wait for daemons, but their saves had no reason to expect the end.
            may_begin = self.owns_process and not self._is_overdue
            self._writes.wait(_STALL, at_least=_MOMENT if may_begin else 0.0)

    def _enforce(self, was_stopped_elsewhere: bool) -> None:
        """In a thread of its own, see that a stopped program ends, by force if it hangs."""
        if was_stopped_elsewhere:
            # The main thread may be the one that is saving.
            self._writes.wait(pending_writes.PATIENCE)
            self._interrupt()
        self._shared.end()
        # What follows a part that hangs, such as the exit handlers, gets a turn of its own.
        for _ in range(2):
            if self._writes.allow_to_end(self._closed.wait, pending_writes.PATIENCE):
                # Python now exits by itself, unless a thread holds it up.
                time.sleep(_MOMENT)
                break
            processes = map(pending_writes.name_of, self._descendants.living())
            pending_writes.tell_cut_off([*self._main_line(), *self._awaited_threads(), *processes])
            self._is_overdue = True
            self._interrupt()
            self._descendants.kill()
        if self.owns_process:
            self._force()

    def _interrupt(self) -> None:
        if self._signals and not self._closed.is_set():
            signal.pthread_kill(self._thread.ident or 0, signal.SIGURG)

    def _main_line(self) -> list[str]:
        """Where the main thread stands in the user's code, if it does."""
        stack = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        own = [line for line in stack[self._depth :] if is_users(line.filename)]
        return [f"the code at {line.filename}:{line.lineno}" for line in own[-1:]]

    def _force(self) -> NoReturn:
        try:
            self._descendants.kill()
            shutil.rmtree(self._shared.folder, ignore_errors=True)
        finally:
            exit_at_once(self.status or 0)


def _join_threads() -> None:
    """As Python does at exit, tell idle executors to finish, and wait for all but daemons."""
    # These refuse to be imported from here on, and checking a late call may need them.
    for kind in ("thread", "process"):
        importlib.import_module(f"concurrent.futures.{kind}")
    threading._shutdown()  # type: ignore[attr-defined]


def exit_at_once(status: int) -> NoReturn:
    """End this process, keeping what it has printed."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)
