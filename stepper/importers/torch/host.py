"""The host for PyTorch: gives each thread and each fork of a running program a `Monitor`."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from stepper.engine.host import Host, HostOptions, OnStep
from stepper.importers.torch.monitor.hooks import hooked
from stepper.importers.torch.monitor.monitor import Monitor
from stepper.importers.torch.monitor.observer import this_thread
from stepper.importers.torch.monitor.tapes import WatchedProgram
from stepper.internal_errors import guard
from stepper.patches import Patch, around, patched, replaced


class TorchHost(Host):
    """The program runs its ops itself, and each call is handed over once it has run."""

    @contextmanager
    def watching(self, on_step: OnStep, options: HostOptions) -> Iterator[None]:
        program = WatchedProgram(on_step, options)
        with ExitStack() as undo:
            undo.enter_context(hooked())
            undo.enter_context(
                replaced(type(this_thread), "adopt", staticmethod(partial(_adopt, program)))
            )
            undo.enter_context(patched(PATCHES, program))
            undo.callback(_release)
            _adopt(program)
            yield

    def finish(self, error: BaseException | None) -> None:
        if (monitor := _current_monitor()) is not None:
            monitor.finish(error)


def _adopt(program: WatchedProgram) -> Monitor:
    monitor = this_thread.observer = Monitor(program)
    return monitor


def _current_monitor() -> Monitor | None:
    # Through `vars`, since asking for the attribute would adopt the thread.
    observer = vars(this_thread).get("observer")
    return observer if isinstance(observer, Monitor) else None


def _release() -> None:
    if (monitor := _current_monitor()) is not None:
        monitor.mode.tape = None
        monitor.mode.switch(False)
        del this_thread.observer


def _start_thread(
    program: WatchedProgram, start: Callable[[threading.Thread], None], thread: threading.Thread
) -> None:
    run = thread.run

    def run_monitored() -> None:
        with guard:
            _adopt(program)
        try:
            run()
        finally:
            # The program may have been ended meanwhile, and this thread ends anyway.
            with suppress(SystemExit), guard:
                HOST.finish(sys.exception())
            _release()

    # stepper's own threads run no op, and the debugger starts some while it has the call.
    if this_thread.observer is not None:
        vars(thread)["run"] = run_monitored
    start(thread)


def _in_fork() -> None:
    if (monitor := _current_monitor()) is not None:
        monitor.begin_in_fork()


if os.name == "posix":
    os.register_at_fork(after_in_child=_in_fork)

PATCHES = [Patch(threading.Thread, "start", around(_start_thread), "watch a thread from its start")]
HOST = TorchHost()
