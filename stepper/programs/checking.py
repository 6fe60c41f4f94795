"""Checks a whole script, and gives its one verdict."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeAlias

from stepper.analysis.report import Report
from stepper.engine.run import Run
from stepper.programs.call_checker import CallChecker
from stepper.programs.ending import Quit
from stepper.programs.ledger import Watch
from stepper.programs.scripts import Program
from stepper.prompt.render.progress import Ticker
from stepper.text import counted

#: Shows a verdict, and returns the exit status. A finding in this process comes with its run, and
#: one in another with what the commands printed there.
Conclude: TypeAlias = Callable[[Report, Run | None, str], int]


def check_script(path: Path, arguments: Sequence[str], watch: Watch, conclude: Conclude) -> int:
    """Run a script until its first finding. `conclude` is called once, then or at the end."""
    with Program(path, arguments, watch) as program:
        return _ScriptCheck(program, conclude).run()


class _ScriptCheck:
    def __init__(self, program: Program, conclude: Conclude) -> None:
        self._program, self._ledger, self._ending = program, program.ledger, program.ending
        self._conclude = conclude
        self._checker = CallChecker(program.ledger, self._on_finding)
        self._concluding = threading.Lock()
        self._closed_pipe: BrokenPipeError | None = None

    def run(self) -> int:
        with Ticker(self._progress), self._listening():
            failure = self._program.run(self._checker)
        left = self._ending.still_running() if self._ending.status is None else []
        self._take_finding()
        # A daemon thread may be at the prompt, and none may find anything from here on.
        self._concluding.acquire()
        if self._ending.status is None:
            return self._conclude(self._verdict(failure, left), None, "")
        self._ending.descendants.kill()
        if self._closed_pipe is not None:
            raise self._closed_pipe
        return self._ending.status

    @property
    def _calls(self) -> int:
        return self._checker.calls + self._ledger.calls

    def _progress(self) -> str:
        if self._concluding.locked() or self._ending.status is not None:
            return ""
        nodes = self._checker.nodes
        return f"Run #{self._calls}" + (f", {counted(nodes, 'node')} run" if nodes else "")

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Look out for a finding in another process."""
        done = threading.Event()

        def listen() -> None:
            while not done.wait(0.1):
                if self._ledger.transcript is not None:
                    self._take_finding()
                    break

        threading.Thread(target=listen, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _take_finding(self) -> None:
        if (report := self._ledger.finding) is not None and report.process is not None:
            self._show(report, None, self._ledger.transcript or "")

    def _on_finding(self, report: Report, run: Run | None) -> NoReturn:
        if self._ledger.claim(report):
            self._show(report, run, "")
        # Whoever came first is still showing theirs.
        while self._ending.status is None:
            time.sleep(0.05)
        raise Quit

    def _show(self, report: Report, run: Run | None, transcript: str) -> None:
        with self._concluding:
            if self._ending.status is not None:
                return
            try:
                self._conclude(report, run, transcript)
            except BrokenPipeError as error:
                self._closed_pipe = error
            finally:
                self._ending.stop(report.status)

    def _verdict(self, failure: BaseException | None, left: Sequence[str]) -> Report:
        """What can be said of a program that had no finding."""
        path, calls, unseen = self._program.path, counted(self._calls, "call"), self._ledger.unseen
        if isinstance(failure, SystemExit):
            unseen.append(f"{path} exited with {failure.code!r} after {calls}.")
        elif failure is not None:
            unseen.append(f"{path} failed after {calls}, with {failure}")
        unseen += [f"{each} outlived the script. Have the script wait for it." for each in left]
        if not (unseen or self._calls):
            unseen.append(self._program.why_no_call())
        if unseen:
            report = Report.cannot_tell(unseen[0])
            report.unseen = unseen
            return report
        return Report(True, f"Clean: no NaN or Inf matters in {calls}.")
