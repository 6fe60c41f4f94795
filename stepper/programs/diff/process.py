"""Starts one of `diff`'s programs in its own process, and lets it run one call at a time."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TextIO

import psutil  # type: ignore[import-untyped]

from stepper.errors import StepperError
from stepper.internal_errors import InternalError
from stepper.programs import pending_writes
from stepper.programs.diff.file_changes import next_report
from stepper.programs.diff.files import FileVersions
from stepper.programs.diff.messages import RUNS_ON, CallMade, Outline, ProgramEnded, Request, Script
from stepper.programs.diff.signals import Signalled, Signals
from stepper.programs.pending_writes import PendingWrites
from stepper.programs.processes import works_for_the_program
from stepper.text import one_line

# The first place on the path is the current folder, which the script's own is going to replace.
_MAIN = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from stepper.programs.diff.child import serve; serve(*map(int, sys.argv[2:]))"
)
_LONGEST_LINE = 1 << 16


def launch(connections: Sequence[int], stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    """Start a Python that serves the connections. It leads a session, so it gets no Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _MAIN, str(Path(__file__).parents[3]), *map(str, connections)],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=connections,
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

    def __init__(
        self,
        side: int,
        name: str,
        script: Script,
        stdout: TextIO,
        files: FileVersions,
        signals: Signals,
    ) -> None:
        self.side, self.name = side, name
        self._files, self._signals = files, signals
        #: How many calls it has made to their end.
        self.calls = 0
        self.script = script
        self._relays = [_Relay(name, stdout), _Relay(name, sys.stderr)]
        #: Its temporary folders, which it cannot remove if it is killed.
        self._folders: list[Path] = []
        self._is_running = self._is_closed = False
        self._connection, theirs = Pipe()
        self._reports, reporter = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs, reporter:
            connections = [theirs.fileno(), reporter.fileno()]
            self._process = launch(connections, *(relay.sink for relay in self._relays))
        for relay in self._relays:
            os.close(relay.sink)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def next(self) -> CallMade | ProgramEnded:
        """Let the program run until it has made its next call, or has ended."""
        try:
            self._folders = self._folders or self._ask(self.script)
            event: CallMade | ProgramEnded = self._ask(Request.GO_ON)
        except _GoneError:
            return ProgramEnded(self._how_it_went())
        if isinstance(event, ProgramEnded):
            # What it has left running may be writing its files, so this is still its turn.
            self.close()
        elif event.number and not event.summary.is_cut_short:
            self.calls = event.number
        return event

    def outline(self) -> Outline:
        """The outline of the call that it waits at."""
        outline: Outline = self._ask(Request.OUTLINE)
        return outline

    def save(self) -> Path:
        """A folder with the call that it waits at, which lasts until it saves another or ends."""
        folder: Path = self._ask(Request.SAVE)
        return folder

    def send_signal(self, number: int) -> None:
        """Signal the program. Ctrl-C and SIGKILL go to its group, as the first does in a shell."""
        with suppress(ProcessLookupError, PermissionError):
            if number in (signal.SIGINT, signal.SIGKILL) and not self._is_closed:
                os.killpg(self._process.pid, number)
            elif not self._is_closed:
                os.kill(self._process.pid, number)

    def run_on(self) -> None:
        """Let the program run to its end with nothing compared, if it has begun."""
        if self._folders and not self._connection.closed:
            self._take_turn()
            with suppress(FileNotFoundError):
                (self._folders[0] / RUNS_ON).touch()
            self._connection.close()
            while not self._ends_within(0.05):
                pass
        self.close()

    def close(self) -> None:
        """End the program, if it has not ended. Its clean-up and its saves are waited for."""
        if self._is_closed:
            return
        try:
            self._take_turn()
            self._connection.close()
            if self._is_running and self._process.poll() is None:
                self.send_signal(signal.SIGINT)
            # It sees to its own shutdown, and says what it waits for, unless it is stuck.
            PendingWrites(self._session, quiet=True).allow_to_end(
                self._ends_within, 3 * pending_writes.PATIENCE
            )
            if not PendingWrites(self._session).allow_to_end(
                self._all_end_within, pending_writes.PATIENCE
            ):
                pending_writes.tell_cut_off(map(pending_writes.name_of, self._session()))
        except Signalled:
            # It has got the signal too, and is closed again after that.
            raise
        except BaseException:
            self._dispose()
            raise
        self._dispose()

    def _dispose(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._is_closed = True
        self._files.forget(self._process.pid)
        self._process.wait()
        self._reports.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        for relay in self._relays:
            relay.close()

    def _session(self) -> list[psutil.Process]:
        """The program's processes that still run, whatever became of their parents."""
        found: list[psutil.Process] = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self._process.pid:
                    found += filter(works_for_the_program, [psutil.Process(pid)])
        return found

    def _ends_within(self, seconds: float) -> bool:
        # Whoever read the output may have gone, which is no reason to cut a save short.
        with suppress(BrokenPipeError):
            self._wait(seconds)
        return self._process.poll() is not None

    def _all_end_within(self, seconds: float) -> bool:
        return not self._session() or (self._ends_within(seconds) and not self._session())

    def _take_turn(self) -> None:
        with self._signals.held():
            self._files.give_turn(self.side, self._process.pid)

    def _ask(self, question: object) -> Any:
        self._take_turn()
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
        """Serve the program for a moment. Returns whether a message has come."""
        relays = [relay for relay in self._relays if relay.is_open]
        with self._signals.held():
            ready = wait([*connections, self._reports, *(each.source for each in relays)], seconds)
            if self._reports in ready:
                self._prepare_file()
            for relay in relays:
                relay.pass_on()
        return any(connection in ready for connection in connections)

    def _prepare_file(self) -> None:
        with next_report(self._reports) as (path, change):
            try:
                self._files.prepare(path, change)
            except BaseException:
                # The program must not go on to change what the other still has.
                self.send_signal(signal.SIGKILL)
                raise

    def _how_it_went(self) -> str:
        self._is_running = False
        self.close()
        status = self._process.wait()
        if status < 0:
            return f"is killed ({signal.strsignal(-status)})"
        return f"exits at once, with {status}"


class _GoneError(StepperError):
    """The process ended without sending its last message."""
