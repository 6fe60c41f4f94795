"""A process for the runs of whole models, so that a runtime which crashes does not end stepper.

It starts when it is first needed, serves every model, and ends when it has been idle for a while.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from stepper.errors import RunnerCrashError, StepperError

T = TypeVar("T")

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IDLE_SECONDS = 5


class _Child:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer = threading.Timer(_IDLE_SECONDS, self.end)

    def call(self, runtime: str, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        request = pickle.dumps(work, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            self._timer.cancel()
            # Not multiprocessing, which would run the user's script again. Ctrl-C is for this one.
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            try:
                process.stdin.write(request)
                process.stdin.flush()
                reply: tuple[Any, Exception | None] = pickle.load(process.stdout)
            except BaseException as error:
                has_ended = isinstance(error, EOFError | OSError | pickle.UnpicklingError)
                status = process.wait() if has_ended else None
                self.end()
                if status is None:
                    raise
                raise _why_it_ended(runtime, status) from None
            self._timer = threading.Timer(_IDLE_SECONDS, self.end)
            self._timer.daemon = True
            self._timer.start()
            return reply

    def end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process is not None:
                with suppress(OSError), process:
                    process.kill()


#: By the id of the process that it serves, since a fork must not share it.
_children: dict[int, _Child] = {}


def in_child(runtime: str, work: Callable[[], T]) -> T:
    """What the work returns or raises in the other process. It and they must survive pickle."""
    result: T
    result, error = _children.setdefault(os.getpid(), _Child()).call(runtime, work)
    if error is not None:
        raise error
    return result


@atexit.register
def _end_child() -> None:
    if child := _children.get(os.getpid()):
        child.end()


def _why_it_ended(runtime: str, status: int) -> StepperError:
    if 0 <= status < 256:
        return StepperError(f"The process for {runtime} ended with the status {status}.")
    if status > 0:
        return RunnerCrashError(runtime, f"it crashes its process with the status {status:#x}")
    name = signal.Signals(-status).name
    if name in ("SIGKILL", "SIGTERM"):
        return StepperError(f"The process for {runtime} was killed. Did it run out of memory?")
    return RunnerCrashError(runtime, f"it crashes its process with {name}")


def serve() -> None:
    """The other process: does each piece of work that it is sent, until no more can come."""
    replies = os.fdopen(os.dup(1), "wb")
    # What a runtime prints must not get among the replies.
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        # A search may crash it dozens of times.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                reply: tuple[Any, Exception | None] = work(), None
            except StepperError as error:
                reply = None, error
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
