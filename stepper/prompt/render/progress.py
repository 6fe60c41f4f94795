"""A line on standard error that shows that long work is going on."""

from __future__ import annotations

import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from stepper.engine.frame import Stop
from stepper.engine.node_stepper import NodeStepper
from stepper.errors import RecordedPathWarning
from stepper.patches import replaced
from stepper.text import printable

# Seconds before a log gets its first line, and the most between two.
_FIRST_LOG_LINE, _LONGEST_SILENCE = 10.0, 60.0
_ERASE_LINE = "\x1b[K"

# The progress thread and the program both write to the terminal. A fork must not copy a held lock.
_writing = threading.RLock()
if os.name == "posix":
    os.register_at_fork(
        before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release
    )


def bar(share: float, width: int = 20) -> str:
    """A progress bar, of which this share is filled."""
    return f"[{'#' * int(share * width):<{width}}]"


class ProgressLine:
    """Shows `text()`, unless it is empty, once work has gone on for a while.

    A terminal gets one line that changes. With `logs`, a file or pipe gets one now and then.
    """

    def __init__(self, text: Callable[[], str], *, logs: bool = True) -> None:
        self._text = text
        self._stopped = threading.Event()
        self._stream = sys.stderr
        self._is_drawn = self._is_mid_line = False
        is_terminal = self._stream is not None and self._stream.isatty()
        self._is_shown = is_terminal or (logs and self._stream is not None)
        self._thread = threading.Thread(
            target=self._tick if is_terminal else self._log, daemon=True
        )

    def __enter__(self) -> Self:
        if self._is_shown:
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _tick(self) -> None:
        with ExitStack() as undo:
            for stream in {sys.stdout, self._stream}:
                if isinstance(stream, io.TextIOWrapper) and stream.isatty():
                    undo.enter_context(replaced(stream, "write", self._erasing(stream.write)))
            delay = 0.6
            while not self._stopped.wait(delay):
                delay = 0.2
                self._draw(self._text())
            print(end="", file=self._stream, flush=True)

    def _draw(self, text: str) -> None:
        with _writing:
            # A line that the program has not ended may be a progress bar of its own.
            if text and not self._is_mid_line:
                print(f"{text} (Ctrl-C stops)\r", end="", file=self._stream, flush=True)
                self._is_drawn, self._is_mid_line = True, False

    def _erasing(self, write: Callable[[str], int]) -> Callable[[str], int]:
        """A stream's `write` that erases the progress line first."""

        def erase_and_write(text: str) -> int:
            with _writing:
                if self._is_drawn:
                    self._is_drawn = False
                    write(_ERASE_LINE)
                if text:
                    self._is_mid_line = text[-1] != "\n"
                return write(text)

        return erase_and_write

    def _log(self) -> None:
        silence = _FIRST_LOG_LINE
        with suppress(BrokenPipeError):
            while not self._stopped.wait(silence):
                if text := self._text():
                    print(f"stepper: {text}", file=self._stream, flush=True)
                silence = min(2 * silence, _LONGEST_SILENCE)


class NodeCounter(ProgressLine):
    """A progress line that counts nodes. Give it to a run as the callback after each node."""

    def __init__(self) -> None:
        super().__init__(lambda: f"{self.nodes:,} nodes run")
        self.nodes = 0

    def __call__(self, *where: object) -> None:
        self.nodes += 1


@contextmanager
def counting(stepper: NodeStepper, *watchers: Stop) -> Iterator[NodeCounter]:
    """Show a count of nodes while a stepper runs. An analysis may call the yielded counter too.

    The `watchers` are also called after each node, until the block ends.
    """
    before = len(stepper.observers)
    with NodeCounter() as counter, _printing_notes():
        stepper.observers += [counter, *watchers]
        try:
            yield counter
        finally:
            del stepper.observers[before:]


@contextmanager
def _printing_notes() -> Iterator[None]:
    """Print each `RecordedPathWarning` as a note, whatever warning filters the program has set."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
            if category is RecordedPathWarning:
                print(printable(f"Note: {message}"))
            else:
                show(message, category, *where, **more)

        warnings.simplefilter("always", RecordedPathWarning)
        warnings.showwarning = note
        yield
