"""Checks a whole script, and gives its one verdict."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from stepper.analysis.report import Report
from stepper.engine.host import HostOptions, Step
from stepper.engine.run import Run
from stepper.internal_errors import describe, is_from_a_signal
from stepper.programs.check_step import StepChecker
from stepper.programs.scripts import Program
from stepper.programs.shared_state import WatchOptions
from stepper.programs.shutdown import Quit
from stepper.prompt.render.progress import ProgressLine
from stepper.text import counted

#: Shows a verdict, and returns the exit status. A finding in this process comes with its run, and
#: one in another process with what the `-c` commands printed there.
Conclude: TypeAlias = Callable[[Report, Run | None, str], int]

#: Opens the prompt at an op that failed, and returns the result that the program goes on with.
OnFailure: TypeAlias = Callable[[Report, Run, Step], Any]


def check_script(
    path: Path,
    arguments: Sequence[str],
    watch: WatchOptions,
    conclude: Conclude,
    on_failure: OnFailure | None = None,
) -> int:
    """Run a script until its first finding. `conclude` is called once, then or at the end.

    With `on_failure`, an op that fails goes to that instead, while the program is still alive.
    """
    with Program(path, arguments, watch) as program:
        return _ScriptCheck(program, conclude, on_failure).run()


class _ScriptCheck:
    def __init__(self, program: Program, conclude: Conclude, on_failure: OnFailure | None) -> None:
        self._program, self._shared, self._shutdown = program, program.shared, program.shutdown
        self._conclude = conclude
        self._checker = StepChecker(program.shared, self._on_finding)
        self._driver = self._checker.driver
        self._on_failure = on_failure
        self._has_failed = False
        self._checker.on_failure = on_failure and self._stop_at_failure
        self._concluding = threading.Lock()
        self._closed_pipe: BrokenPipeError | None = None

    def run(self) -> int:
        with ProgressLine(self._progress):
            options = HostOptions(
                skips_next=self._driver.skips_next,
                note_unseen=self._shared.note_unseen,
                stops_at_errors=bool(self._on_failure),
            )
            failure = self._program.run(self._driver, options, self._poll)
        left = self._shutdown.still_running() if self._shutdown.status is None else []
        self._take_finding()
        # A daemon thread may be at the prompt, and none may find anything from here on.
        self._concluding.acquire()
        self._program.raise_internal_error()
        if self._shutdown.status is None and self._has_failed:
            return 1
        if self._shutdown.status is None:
            return self._conclude(self._verdict(failure, left), None, "")
        if self._closed_pipe is not None:
            raise self._closed_pipe
        return self._shutdown.status

    @property
    def _calls(self) -> int:
        return self._driver.count + self._shared.calls

    def _progress(self) -> str:
        if self._concluding.locked() or self._shutdown.status is not None:
            return ""
        nodes = self._checker.nodes
        where = f"Run #{self._calls}" if self._calls else "Starting"
        return where + (f", {counted(nodes, 'node')} run" if nodes else "")

    def _poll(self) -> None:
        """Look out for a finding in another process."""
        if self._shutdown.status is None and self._shared.transcript is not None:
            self._take_finding()

    def _take_finding(self) -> None:
        if (report := self._shared.finding) is not None and report.process is not None:
            self._show(report, None, self._shared.transcript or "")

    def _stop_at_failure(self, report: Report, run: Run, call: Step) -> Any:
        assert self._on_failure is not None
        self._has_failed = True
        with self._concluding:
            try:
                return self._on_failure(report, run, call)
            except Quit:
                raise Quit(1) from None

    def _on_finding(self, report: Report, run: Run | None, shown: Callable[[], None]) -> NoReturn:
        if self._shared.claim(report):
            self._show(report, run, "", shown)
        # Whoever came first is still showing theirs.
        while self._shutdown.status is None:
            time.sleep(0.05)
        raise Quit

    def _show(
        self,
        report: Report,
        run: Run | None,
        transcript: str,
        shown: Callable[[], None] = lambda: None,
    ) -> None:
        with self._concluding:
            if self._shutdown.status is not None:
                return
            try:
                self._conclude(report, run, transcript)
                shown()
            except BrokenPipeError as error:
                self._closed_pipe = error
            except Exception as error:
                if is_from_a_signal(error):
                    raise
                # Before the program is stopped, after which it may end at once.
                self._shared.note_internal_error(describe(error))
            finally:
                self._shutdown.stop(report.status)

    def _verdict(self, failure: BaseException | None, left: Sequence[str]) -> Report:
        """What can be said of a program that had no finding."""
        path, calls, unseen = self._program.path, counted(self._calls, "call"), self._shared.unseen
        first = self._shared.options.first_call
        if isinstance(failure, SystemExit):
            unseen.append(f"{path} exited with {failure.code!r} after {calls}.")
        elif failure is not None:
            unseen.append(f"{path} failed after {calls}, with {failure}")
        unseen += [f"{each} outlived the script. Have the script wait for it." for each in left]
        if not (unseen or self._calls):
            unseen.append(self._program.why_no_call())
        elif not unseen and self._driver.count < first and not self._shared.calls:
            unseen.append(f"{path} ended after {calls}, before call {first}.")
        if unseen:
            report = Report.cannot_tell(unseen[0])
            report.unseen = unseen
            return report
        if first > 1:
            calls = f"the calls from #{first} on, of {calls}"
        if (module_class := self._shared.options.module_class) is not None:
            calls += f" of {module_class}"
        return Report(True, f"Clean: no NaN or Inf matters in {calls}.")
