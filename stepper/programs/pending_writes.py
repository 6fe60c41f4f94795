"""Tells whether a program that is being ended is in the middle of saving a file."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import psutil  # type: ignore[import-untyped]

from stepper.text import abridged, printable

#: Seconds that a program has for its clean-up, apart from the time that its saves take.
PATIENCE = 10.0
# Seconds between two files of one checkpoint.
_GAP = 1.5
# Seconds that a slow disk may keep a file from changing, and that all saves together may take.
_LONGEST_STALL, _LONGEST_WAIT = 60.0, 1800.0
# A file that grows by more bytes than this while the program ends is no log.
_MOST_LOGGED = 1 << 20


def tell(line: str) -> None:
    """Print one line of stepper's among the program's, if anyone is still reading."""
    with suppress(OSError):
        print(printable(f"stepper: {line}"), file=sys.stderr, flush=True)


class PendingWrites:
    """The files that some processes are writing, apart from logs. Make it as they are told to end.

    A log is opened for appending, or holds text and was open from the start.
    """

    def __init__(
        self, processes: Callable[[], Iterable[psutil.Process]], *, quiet: bool = False
    ) -> None:
        self._processes, self._is_quiet = processes, quiet
        self._began = time.monotonic()
        self._last_seen: float | None = None
        self._first_seen: dict[str, os.stat_result] = {}
        self._last_changes: dict[str, tuple[object, float]] = {}
        self._open_at_first = {file.path for file, _ in self._open_files()}

    def are_under_way(self, stall: float = _LONGEST_STALL) -> bool:
        """Whether a file is open that has changed in the last `stall` seconds, or just was."""
        paths = {
            file.path
            for file, status in self._open_files()
            if self._seconds_unchanged(file.path, status) < stall and self._is_save(file, status)
        }
        now = time.monotonic()
        if paths and now < self._began + _LONGEST_WAIT:
            is_first, self._last_seen = self._last_seen is None, now
            if is_first and not self._is_quiet:
                names = abridged(sorted(map(os.path.basename, paths)))
                tell(f"Waiting for the program to finish writing {names}. Ctrl-C ends it now.")
        return self._last_seen is not None and now < self._last_seen + _GAP

    def wait(self, stall: float, *, at_least: float = 0.0, at_most: float = _LONGEST_WAIT) -> None:
        """Wait until no file that has changed in the last `stall` seconds is still open."""
        began = time.monotonic()
        while time.monotonic() < began + (at_most if self.are_under_way(stall) else at_least):
            time.sleep(0.05)

    def allow_to_end(self, ends_within: Callable[[float], bool], patience: float) -> bool:
        """Whether something ends in `patience` seconds. The time that saves take is not counted."""
        last = time.monotonic()
        while not ends_within(0.05):
            is_saving, now = self.are_under_way(), time.monotonic()
            patience, last = patience - (0 if is_saving else now - last), now
            if patience < 0:
                return False
        return True

    def _open_files(self) -> Iterator[tuple[Any, os.stat_result]]:
        for process in self._processes():
            with suppress(psutil.Error):
                # Only Linux says how a file was opened.
                for file in (f for f in process.open_files() if getattr(f, "mode", "") != "r"):
                    with suppress(OSError):
                        status = os.stat(file.path)
                        self._first_seen.setdefault(file.path, status)
                        yield file, status

    def _seconds_unchanged(self, path: str, status: os.stat_result) -> float:
        """How long a file has not changed, by our own clock, as a network disk's may be off."""
        now, version = time.monotonic(), (status.st_mtime, status.st_size)
        at_first = version, now - max(time.time() - status.st_mtime, 0.0)
        if self._last_changes.setdefault(path, at_first)[0] != version:
            self._last_changes[path] = version, now
        return now - self._last_changes[path][1]

    def _is_save(self, file: Any, status: os.stat_result) -> bool:
        first, mode = self._first_seen[file.path], getattr(file, "mode", "r+")
        if status.st_size > first.st_size + _MOST_LOGGED:
            return True
        if file.path not in self._open_at_first:
            return not mode.startswith("a")
        # One that is open for reading too, and stays as it is, may be a library's database.
        is_written = mode == "w" or (mode == "r+" and status.st_mtime > first.st_mtime)
        return is_written and not _holds_lines(file.path)


def _holds_lines(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(4096)
        return not start or (b"\0" not in start and (b"\n" in start or b"\r" in start))
    return False


def name_of(process: psutil.Process) -> str:
    """A process as the user can recognize it."""
    with suppress(psutil.Error):
        return f"the process {process.pid} ({process.name()})"
    return f"the process {process.pid}"


def tell_cut_off(names: Iterable[str]) -> None:
    """Name the parts of a program that are ended by force, if there are any."""
    if listed := list(names):
        tell(f"Cut off {abridged(listed)}, which did not end within {PATIENCE:g} seconds.")
