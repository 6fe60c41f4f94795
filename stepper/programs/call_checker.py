"""Checks the calls of one process: each is stepped, made in its framework, and screened."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from stepper.analysis.history import History
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.engine.host import PendingCall, RecordedCall
from stepper.engine.run import Run
from stepper.errors import BadCallError, OpError, StepperError, UnimplementedError
from stepper.graph import Node
from stepper.internal_errors import is_from_a_signal, raise_in_program
from stepper.programs.ledger import Ledger
from stepper.programs.real_results import (
    screen,
    screen_unstepped,
    settle,
    spoiled_only_for_real,
)

# Beyond this many, calls that were not seen would only repeat one another.
_MOST_UNSEEN = 5


def only_initializes(run: Run) -> bool:
    """Whether a call fetches nothing, and does no more than give variables their first values."""
    closure, start = run.closure, run.root.journal.start
    if not all(isinstance(target, Node) for target in closure.targets):
        return False
    if closure.updated_variables:
        return all(start[state] is None for state in closure.updated_variables)
    return not closure.effects and not any(node.outputs for node in closure.order)


class _Found(BaseException):
    """Carries a finding, and the run that shows it, out of the checks of a call."""


class CallChecker:
    """An `OnCall` for any number of threads. `on_finding` ends the program, and does not return.

    It is given the report, the run, and something to call once the report has been shown.
    """

    def __init__(
        self,
        ledger: Ledger,
        on_finding: Callable[[Report, Run | None, Callable[[], None]], NoReturn],
        on_count: Callable[[], None] = lambda: None,
    ) -> None:
        #: The calls so far, without those that only initialized before the first.
        self.calls = 0
        #: The nodes that have been stepped, which shows progress within a call.
        self.nodes = 0
        #: Opens the prompt at a failed op, and returns the result for the program to go on with.
        self.on_failure: Callable[[Report, Run, RecordedCall], Any] | None = None
        self._ledger = ledger
        self._on_finding = on_finding
        self._on_count = on_count
        self._unseen: set[str] = set()
        self._history = History()
        self._counting = threading.Lock()
        # The engine serves one thread at a time. The frameworks' own runs still overlap.
        self._engine = threading.RLock()
        self._thread = threading.local()

    def __call__(self, pending: PendingCall) -> Any:
        if getattr(self._thread, "is_stepping", False):
            # stepper's own use of a framework is no call of the program's.
            return pending.unwatched()
        if isinstance(pending, RecordedCall):
            return self._check_recorded(pending)
        try:
            is_clean = self.skips_next() or pending.looks_clean()
        except Exception as error:
            if not is_from_a_signal(error):
                # Stepping shows whether that was the program's error, and where.
                self._step(pending)
            raise
        if not is_clean:
            return self._step(pending)
        if not pending.only_sets_up:
            self._count()
        return pending.unwatched()

    def _step(self, pending: PendingCall) -> Any:  # noqa: RET503
        number = None
        try:
            try:
                with self._stepping():
                    run = pending.start(keep=False, memory_limit=self._ledger.watch.memory_limit)
            except Exception as refusal:
                if is_from_a_signal(refusal):
                    raise
                number = self._count()
                return self._make_unstepped(pending, number, refusal)
            initializes = not self.calls and pending.takes_results and only_initializes(run)
            if not (initializes or pending.only_sets_up):
                number = self._count()
            return self._check(pending, number, run)
        except _Found as found:
            report, at = found.args
        report.run, report.while_initializing = number, number is None or None
        with self._stepping():
            self._on_finding(report, at, lambda: None)

    def skips_next(self) -> bool:
        """Whether the next call comes before the first that is to be checked."""
        return self.calls + 1 < self._ledger.watch.first_call

    def _check_recorded(self, call: RecordedCall) -> Any:  # noqa: RET503
        """It has run already, so it is replayed only if its host saw something that may matter."""
        is_counted = call.extent in ("whole", "failed") or (
            call.extent == "rest" and not self.calls
        )
        number = (
            self._count()
            if is_counted and not call.continues
            else self.calls + (not call.continues)
        )
        if call.vitals is not None:
            with self._counting:
                self._history.add(number, call.vitals)
        if call.is_clean:
            return None
        with self._stepping():
            try:
                run = call.start(keep=False, memory_limit=self._ledger.watch.memory_limit)
                report = check(run, None, self._count_node, call.finite_results(run))
            except StepperError as error:
                run, report = None, Report.cannot_tell(str(error))
            if call.is_routine(report.error):
                report = _up_to_end_of_data(report)
            elif report.kind == "error" and not call.has_error:
                report = Report.cannot_tell(_fails_only_when_stepped(report))
            if report.ok and call.is_spoiled:
                report = spoiled_only_for_real()
            elif report.kind == "cannot_tell" or isinstance(report.error, UnimplementedError):
                reason = (
                    f"The node {report.node} fails: {report.cause}"
                    if report.node
                    else report.summary.removeprefix("Cannot tell: ")
                )
                if not call.is_spoiled:
                    self._note_unseen(number, reason)
                    return call.unwatched()
                report = spoiled_only_for_real(reason)
            if report.ok:
                return call.unwatched()
            history = self._history.trend(number, call.part_names)
            report = replace(report, run=number, history=history, **call.labels())
            if report.optimizer_step == number:
                report.optimizer_step = None
            if call.extent == "failed" and self.on_failure is not None and run is not None:
                return self.on_failure(report, run, call)
            self._on_finding(report, run, partial(call.after_finding, bool(report.was_received)))

    def _count(self) -> int:
        with self._counting:
            self.calls += 1
            self._on_count()
            return self.calls

    def _count_node(self, *where: object) -> None:
        self.nodes += 1

    @contextmanager
    def _stepping(self, *, may_wait: bool = False) -> Iterator[None]:
        with nullcontext() if may_wait else self._engine:
            self._thread.is_stepping = True
            try:
                yield
            finally:
                self._thread.is_stepping = False

    def _check(self, pending: PendingCall, number: int | None, run: Run) -> Any:
        # An effect, such as taking from a queue, may wait for another thread's call.
        has_effects = bool(run.closure.effects)
        with self._stepping(may_wait=has_effects):
            report = check(run, watch=self._count_node)
        # Stepping has used up what such a call takes, so the program gets the stepped results.
        is_stepped = pending.natively is None or (has_effects and not pending.prefers_native)
        if report.kind == "cannot_tell":
            self._note_unseen(number, report.summary.removeprefix("Cannot tell: "))
        elif isinstance(report.error, UnimplementedError):
            reason = f"Cannot run the node {report.node}: {report.cause}"
            if not is_stepped:
                return self._make_unstepped(pending, number, StepperError(reason))
            self._note_unseen(number, reason)
        elif not (report.ok or pending.is_routine(report.error) or _sets_a_bound(report, number)):
            # The program ends here, so its variables are spared the update.
            if is_stepped or run.closure.updated_variables or not pending.takes_results:
                raise _Found(report, run)
            return self._confirm(pending, number, report, run)
        if is_stepped:
            try:
                with self._stepping(may_wait=has_effects):
                    return pending.finish(run)
            except OpError as error:
                failure = pending.exception_for(error)
            raise_in_program(failure)
        returned = pending.unwatched()
        if pending.takes_results:
            with self._stepping():
                if (finding := self._screen(pending, run, returned)) is not None:
                    raise _Found(finding, run)
        return returned

    def _screen(self, pending: PendingCall, run: Run, returned: Any) -> Report | None:
        results = pending.real_results(returned)
        try:
            return screen(run, results)
        except OpError as error:
            return screen_unstepped(results, str(error))

    def _confirm(self, pending: PendingCall, number: int | None, report: Report, run: Run) -> Any:
        """Set a finding beside the program's own run, which has the last word on a failure."""
        try:
            returned = pending.unwatched()
        except Exception as error:
            if is_from_a_signal(error):
                raise
            raise _Found(report, run) from None
        if report.kind == "error":
            reason = _fails_only_when_stepped(report)
            return self._screen_unstepped(pending, number, reason, returned)
        with self._stepping():
            finding = settle(report, run, pending.real_results(returned))
        if finding is not None:
            raise _Found(finding, run)
        return returned

    def _make_unstepped(self, pending: PendingCall, number: int | None, why: Exception) -> Any:
        """Have the framework make a call that stepper cannot. A later one may yet be a finding."""
        is_refusal = isinstance(why, StepperError)
        if self._ledger.watch.save is not None and is_refusal and not isinstance(why, BadCallError):
            # Now, and not when a fault has turned up hours later.
            reason = f"--save needs calls that can be stepped, so leave it out. {why}"
            raise _Found(Report.cannot_tell(reason), None)
        try:
            returned = pending.unwatched()
        except Exception as error:
            if isinstance(why, BadCallError):
                report = Report(False, f"The call fails. {why}", "error")
                report.cause = None if pending.natively is None else f"{error!s:.400}"
                raise _Found(report, None) from None
            self._note_unseen(number, str(why))
            raise
        if not is_refusal:
            # The program's arguments were good, so this is a bug of stepper's.
            raise why
        return self._screen_unstepped(pending, number, str(why), returned)

    def _screen_unstepped(
        self, pending: PendingCall, number: int | None, reason: str, returned: Any
    ) -> Any:
        if (finding := screen_unstepped(pending.real_results(returned), reason)) is not None:
            raise _Found(finding, None)
        self._note_unseen(number, reason)
        return returned

    def _note_unseen(self, number: int | None, reason: str) -> None:
        if reason not in self._unseen and len(self._unseen) < _MOST_UNSEEN:
            self._unseen.add(reason)
            call = "a call that initializes" if number is None else f"call #{number}"
            self._ledger.note_unseen(f"{call} could not be checked. {reason}")


def _up_to_end_of_data(report: Report) -> Report:
    """Such a call has no results, by which to tell whether a NaN or an Inf in it is harmless."""
    if not report.harmless_nodes:
        return Report(True, "Clean up to the end of its data.")
    return Report.cannot_tell(
        f"The node {report.harmless_nodes[0]} makes a NaN or an Inf, and then the data ends."
    )


def _fails_only_when_stepped(report: Report) -> str:
    return f"Only when it is stepped does the node {report.node} fail: {report.cause}"


def _sets_a_bound(report: Report, number: int | None) -> bool:
    """Whether a variable just starts at an Inf that was written out, as a running minimum does."""
    return number is None and report.kind == "inf" and report.reaches is not None
