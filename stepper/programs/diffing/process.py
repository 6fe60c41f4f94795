"""A program in its own process, which runs only when it is told to."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TextIO

from stepper.errors import StepperError
from stepper.internal_errors import InternalError
from stepper.programs.diffing.messages import Call, End, Order, Script
from stepper.programs.diffing.outline import Outline
from stepper.text import one_line

# The first place on the path is the current folder, which the script's own is going to replace.
_MAIN = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from stepper.programs.diffing.child import serve; serve(int(sys.argv[2]))"
)
# Seconds that a program has to end, once it is told to. It gives its own clean-up ten.
_GRACE = 12.0
_LONGEST_LINE = 1 << 16


def launch(connection: int, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    """Start a Python that serves a connection. It leads a group, which Ctrl-C does not reach."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _MAIN, str(Path(__file__).parents[3]), str(connection)],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=[connection],
        start_new_session=True,
    )


class _Relay:
    """Passes on what a program writes to one stream, with its name before each line."""

    def __init__(self, name: str, stream: TextIO) -> None:
        self._prefix, self._stream, self._unfinished = f"{one_line(name)} | ", stream, b""
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self.is_open = True

    def pass_on(self) -> None:
        """Print the lines that have come."""
        with suppress(BlockingIOError):
            # More than a pipe holds, but a bound, as the program's workers may write on and on.
            for _ in range(16):
                data = os.read(self.source, _LONGEST_LINE)
                self.is_open = bool(data)
                *lines, rest = (self._unfinished + data).split(b"\n")
                self._unfinished = _as_last_drawn(rest) + b"\r" * rest.endswith(b"\r")
                for line in lines:
                    self._print(line)
                if len(self._unfinished) > _LONGEST_LINE or not data:
                    self._end_line()
                if not data:
                    break

    def close(self) -> None:
        """Print what is left."""
        try:
            self.pass_on()
            self._end_line()
        finally:
            os.close(self.source)

    def _end_line(self) -> None:
        line, self._unfinished = self._unfinished, b""
        if line.strip():
            self._print(line)

    def _print(self, line: bytes) -> None:
        text = _as_last_drawn(line).decode(errors="replace")
        print(self._prefix + text, file=self._stream, flush=True)


def _as_last_drawn(line: bytes) -> bytes:
    """A progress bar draws itself again after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class ProgramProcess:
    """One side of a comparison. Use it in a `with` block, which leaves nothing of it behind."""

    def __init__(self, name: str, script: Script, stdout: TextIO) -> None:
        self.name = name
        #: How many calls it has made to their end.
        self.calls = 0
        self.script = script
        self._relays = [_Relay(name, stdout), _Relay(name, sys.stderr)]
        #: Its temporary folders, which it cannot remove if it is killed.
        self._folders: list[Path] = []
        self._is_running = self._is_closed = False
        self._connection, theirs = Pipe()
        with theirs:
            self._process = launch(theirs.fileno(), *(relay.sink for relay in self._relays))
        for relay in self._relays:
            os.close(relay.sink)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def next(self) -> Call | End:
        """Let the program run until it has made its next call, or has ended."""
        try:
            self._folders = self._folders or self._ask(self.script)
            event: Call | End = self._ask(Order.GO_ON)
        except _GoneError:
            return End(self._how_it_went())
        if isinstance(event, Call) and event.number and not event.summary.is_cut_short:
            self.calls = event.number
        return event

    def outline(self) -> Outline:
        """The outline of the call that it waits at."""
        outline: Outline = self._ask(Order.OUTLINE)
        return outline

    def save(self) -> Path:
        """A folder with the call that it waits at, which lasts until it saves another or ends."""
        folder: Path = self._ask(Order.SAVE)
        return folder

    def close(self) -> None:
        """End the program, if it has not ended. Its clean-up runs, until a second Ctrl-C."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._connection.close()
            if self._is_running:
                self._signal(signal.SIGINT)
            deadline = time.monotonic() + _GRACE
            while self._process.poll() is None and time.monotonic() < deadline:
                self._wait(0.02)
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()
            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)
            for relay in self._relays:
                relay.close()

    def _ask(self, question: object) -> Any:
        try:
            self._is_running = True
            self._connection.send(question)
        except OSError:
            raise _GoneError(f"{self.name} has ended.") from None
        # Its forks keep the connection open, so its death has to be looked for.
        while not self._wait(0.2, self._connection):
            if self._process.poll() is not None and not self._connection.poll():
                raise _GoneError(f"{self.name} has ended.")
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise _GoneError(f"{self.name} has ended.") from None
        self._is_running = False
        if isinstance(answer, StepperError | InternalError):
            raise answer
        return answer

    def _wait(self, seconds: float, *connections: Connection) -> bool:
        """Pass on the program's output for a moment. Returns whether a message has come."""
        relays = [relay for relay in self._relays if relay.is_open]
        ready = wait([*connections, *(relay.source for relay in relays)], seconds)
        for relay in relays:
            relay.pass_on()
        return any(connection in ready for connection in connections)

    def _how_it_went(self) -> str:
        self._is_running = False
        self.close()
        status = self._process.wait()
        if status < 0:
            return f"is killed ({signal.strsignal(-status)})"
        return f"exits at once, with {status}"

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


class _GoneError(StepperError):
    """The process ended with no word."""
