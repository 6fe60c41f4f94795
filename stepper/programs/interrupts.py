"""Makes Ctrl-C stop at the prompt while many calls run, and keeps it from ending workers."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

from stepper.prompt.render.progress import ProgressLine


class LongRun:
    """Shows a call counter, and makes Ctrl-C a stop even when it lands between two calls."""

    def __init__(self, number: Callable[[], int]) -> None:
        self._number = number
        self._undo: ExitStack | None = None
        #: Whether the engine is running nodes, so that KeyboardInterrupt will stop at one.
        self.stoppable = False
        #: Whether Ctrl-C came at some other time, so that the next call is to stop.
        self.interrupted = False

    def begin(self) -> None:
        """Say that calls are about to go by."""
        if self._undo is not None:
            return
        self._undo = ExitStack()
        self._undo.enter_context(ProgressLine(lambda: f"Run #{self._number()}", logs=False))
        # A program that has its own handler keeps it.
        if _in_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)

    def end(self) -> None:
        """Say that the prompt is back, or that the program has ended."""
        self.interrupted = False
        if self._undo is not None:
            self._undo.close()
            self._undo = None
            if _in_main_thread() and signal.getsignal(signal.SIGINT) == self._on_interrupt:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_interrupt(self, *_: object) -> None:
        if self.stoppable or self.interrupted or self._undo is None:
            self.stoppable = False
            raise KeyboardInterrupt
        self.interrupted = True
        print("\nStopping at the next call. Ctrl-C again ends the program.", file=sys.stderr)


def shield_worker() -> None:
    """Keep the Ctrl-C that stops at the prompt from ending a worker, such as a data loader's."""

    def on_interrupt(*_: object) -> None:
        # In a spawned process, this is not known until the modules have been imported.
        if not multiprocessing.current_process().daemon:
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    is_inherited = isinstance(getattr(handler, "__self__", None), LongRun)
    if _in_main_thread() and (handler is signal.default_int_handler or is_inherited):
        signal.signal(signal.SIGINT, on_interrupt)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
