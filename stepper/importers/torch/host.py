"""Records a running PyTorch program, in each of its threads."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

from stepper.engine.host import Host, HostOptions, OnStep
from stepper.importers.torch.monitor.hooks import hooked
from stepper.importers.torch.monitor.monitor import Monitor
from stepper.importers.torch.monitor.observer import this_thread
from stepper.importers.torch.monitor.tapes import WatchedProgram
from stepper.internal_errors import guard
from stepper.patches import replaced


class TorchHost(Host):
    """The program runs its ops itself, and each call is handed over once it has run."""

    @contextmanager
    def watching(self, on_call: OnStep, interest: HostOptions) -> Iterator[None]:
        program, start = WatchedProgram(on_call, interest), threading.Thread.start

        def adopt() -> Monitor:
            monitor = this_thread.observer = Monitor(program)
            return monitor

        @wraps(start)
        def start_recorded(thread: threading.Thread) -> None:
            run = thread.run

            def run_recorded() -> None:
                with guard:
                    adopt()
                try:
                    run()
                finally:
                    # The program may have been ended meanwhile, and this thread ends anyway.
                    with suppress(SystemExit), guard:
                        self.finish(sys.exception())
                    _release()

            # stepper's own threads run no op, and the debugger starts some while it has the call.
            if this_thread.observer is not None:
                vars(thread)["run"] = run_recorded
            start(thread)

        with ExitStack() as undo:
            undo.enter_context(hooked())
            undo.enter_context(replaced(type(this_thread), "adopt", staticmethod(adopt)))
            undo.enter_context(replaced(threading.Thread, "start", start_recorded))
            undo.callback(_release)
            adopt()
            yield

    def finish(self, error: BaseException | None) -> None:
        if (monitor := _current_monitor()) is not None:
            monitor.finish(error)


def _current_monitor() -> Monitor | None:
    observer: Any = vars(this_thread).get("observer")
    return observer if isinstance(observer, Monitor) else None


def _release() -> None:
    if (monitor := _current_monitor()) is not None:
        monitor.tape = None
        monitor.switch(False)
        del this_thread.observer


def _in_fork() -> None:
    if (monitor := _current_monitor()) is not None:
        monitor.begin_in_fork()


if os.name == "posix":
    os.register_at_fork(after_in_child=_in_fork)

HOST = TorchHost()
