"""Checks each step of one process for a NaN, an Inf or an error.

A step that has run already is replayed only if its host saw something suspect. A pending one is
screened or stepped node by node, and is then made by its own framework, whose results have the
last word.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.host import Step
from stepper.engine.run import Run
from stepper.errors import BadCallError, OpError, StepperError, UnimplementedError
from stepper.graph import Tensor, Value
from stepper.internal_errors import is_from_a_signal, raise_in_program
from stepper.programs.driver import Driver
from stepper.programs.shared_state import SharedState
from stepper.values.arrays import all_finite, arrays_in
from stepper.values.dtypes import is_float

# Beyond this many, calls that were not seen would only repeat one another.
_MOST_UNSEEN = 5


class _Finding(BaseException):
    """Carries a finding, and the run that shows it, out of the checks of a call."""


class StepChecker:
    """Checks the steps that its `driver` is given, in any number of threads.

    `on_finding` ends the program, and does not return. It is given the report, the run, and
    something to call once the report has been shown.
    """

    def __init__(
        self,
        shared: SharedState,
        on_finding: Callable[[Report, Run | None, Callable[[], None]], NoReturn],
        on_count: Callable[[], None] = lambda: None,
    ) -> None:
        self.driver = Driver(self._take, shared.options.first_call, on_count)
        #: The nodes that have been stepped, which shows progress within a call.
        self.nodes = 0
        #: Opens the prompt at a failed op, and returns the result for the program to go on with.
        self.on_failure: Callable[[Report, Run, Step], Any] | None = None
        self._shared = shared
        self._on_finding = on_finding
        self._unseen: set[str] = set()
        # The engine serves one thread at a time. The frameworks' own runs still overlap.
        self._engine = threading.RLock()

    def _take(self, step: Step) -> Any:
        if step.status != "pending":
            return self._replay(step) if step.needs_replay else None
        try:
            is_clean = self.driver.skips(step) or step.looks_clean()
        except Exception as error:
            if not is_from_a_signal(error):
                # Stepping shows whether that was the program's error, and where.
                self._step_through(step)
            raise
        return step.unwatched() if is_clean else self._step_through(step)

    def _step_through(self, step: Step) -> Any:  # noqa: RET503
        """Check a pending step node by node, and return what the program gets if it is clean."""
        try:
            try:
                with self._stepping():
                    run = step.open(keep=False, memory_limit=self._shared.options.memory_limit)
            except Exception as refusal:
                if is_from_a_signal(refusal):
                    raise
                return self._make_unstepped(step, refusal)
            return self._check(step, run)
        except _Finding as found:
            report, at = found.args
        with self._stepping():
            self._on_finding(self._labelled(report, step), at, lambda: None)

    def _labelled(self, report: Report, step: Step) -> Report:
        """A finding with the number of its step, and the history that led up to that."""
        report = replace(report, run=step.number, history=self.driver.trend(step), **step.labels())
        report.while_initializing = step.number is None or None
        if report.optimizer_step == step.number:
            report.optimizer_step = None
        return report

    def _replay(self, step: Step) -> Any:  # noqa: RET503
        """Check a step that has run already, and in which its host saw something suspect."""
        with self._stepping():
            try:
                run = step.open(keep=False, memory_limit=self._shared.options.memory_limit)
                report = check(run, None, self._count_node, step.finite_results(run))
            except StepperError as error:
                run, report = None, Report.cannot_tell(str(error))
            if step.is_routine(report.error):
                report = _up_to_end_of_data(report)
            elif report.kind == "error" and not step.has_error:
                report = Report.cannot_tell(_fails_only_when_stepped(report))
            if report.ok and step.status == "nonfinite":
                report = nonfinite_only_natively()
            elif report.kind == "cannot_tell" or isinstance(report.error, UnimplementedError):
                reason = (
                    f"The node {report.node} fails: {report.cause}"
                    if report.node
                    else report.summary.removeprefix("Cannot tell: ")
                )
                if step.status != "nonfinite":
                    self._note_unseen(step, reason)
                    return step.unwatched()
                report = nonfinite_only_natively(reason)
            if report.ok:
                return step.unwatched()
            report = self._labelled(report, step)
            if step.extent == "failed" and self.on_failure is not None and run is not None:
                return self.on_failure(report, run, step)
            self._on_finding(report, run, partial(step.after_finding, bool(report.was_received)))

    def _count_node(self, *where: object) -> None:
        self.nodes += 1

    @contextmanager
    def _stepping(self, *, may_wait: bool = False) -> Iterator[None]:
        with nullcontext() if may_wait else self._engine, self.driver.internal_calls():
            yield

    def _check(self, step: Step, run: Run) -> Any:
        # An effect, such as taking from a queue, may wait for another thread's call.
        has_effects = bool(run.closure.effects)
        with self._stepping(may_wait=has_effects):
            report = check(run, watch=self._count_node)
        # Stepping has used up what such a call takes, so the program gets the stepped results.
        is_stepped = step.natively is None or (has_effects and not step.prefers_native)
        if report.kind == "cannot_tell":
            self._note_unseen(step, report.summary.removeprefix("Cannot tell: "))
        elif isinstance(report.error, UnimplementedError):
            reason = f"Cannot run the node {report.node}: {report.cause}"
            if not is_stepped:
                return self._make_unstepped(step, StepperError(reason))
            self._note_unseen(step, reason)
        elif not (
            report.ok or step.is_routine(report.error) or _initializes_to_inf(report, step.number)
        ):
            # The program ends here, so its variables are spared the update.
            if is_stepped or run.closure.updated_variables or not step.takes_results:
                raise _Finding(report, run)
            return self._confirm(step, report, run)
        if is_stepped:
            try:
                with self._stepping(may_wait=has_effects):
                    return step.finish(run)
            except OpError as error:
                failure = step.exception_for(error)
            raise_in_program(failure)
        returned = step.unwatched()
        if step.takes_results:
            with self._stepping():
                if (finding := self._screen(step, run, returned)) is not None:
                    raise _Finding(finding, run)
        return returned

    def _screen(self, step: Step, run: Run, returned: Any) -> Report | None:
        results = step.real_results(returned)
        try:
            return screen(run, results)
        except OpError as error:
            return screen_unstepped(results, str(error))

    def _confirm(self, step: Step, report: Report, run: Run) -> Any:
        """Have the framework make a call in which stepping found a fault, to see if it agrees."""
        try:
            returned = step.unwatched()
        except Exception as error:
            if is_from_a_signal(error):
                raise
            raise _Finding(report, run) from None
        if report.kind == "error":
            reason = _fails_only_when_stepped(report)
            return self._screen_unstepped(step, reason, returned)
        with self._stepping():
            finding = confirmed_finding(report, run, step.real_results(returned))
        if finding is not None:
            raise _Finding(finding, run)
        return returned

    def _make_unstepped(self, step: Step, why: Exception) -> Any:
        """Have the framework make a call that stepper cannot. A later one may yet be a finding."""
        is_refusal = isinstance(why, StepperError)
        if (
            self._shared.options.save is not None
            and is_refusal
            and not isinstance(why, BadCallError)
        ):
            # Now, and not when a fault has turned up hours later.
            reason = f"--save needs calls that can be stepped, so leave it out. {why}"
            raise _Finding(Report.cannot_tell(reason), None)
        try:
            returned = step.unwatched()
        except Exception as error:
            if isinstance(why, BadCallError):
                report = Report(False, f"The call fails. {why}", "error")
                report.cause = None if step.natively is None else f"{error!s:.400}"
                raise _Finding(report, None) from None
            self._note_unseen(step, str(why))
            raise
        if not is_refusal:
            # The program's arguments were good, so this is a bug of stepper's.
            raise why
        return self._screen_unstepped(step, str(why), returned)

    def _screen_unstepped(self, step: Step, reason: str, returned: Any) -> Any:
        if (finding := screen_unstepped(step.real_results(returned), reason)) is not None:
            raise _Finding(finding, None)
        self._note_unseen(step, reason)
        return returned

    def _note_unseen(self, step: Step, reason: str) -> None:
        if reason not in self._unseen and len(self._unseen) < _MOST_UNSEEN:
            self._unseen.add(reason)
            call = "a call that initializes" if step.number is None else f"call #{step.number}"
            self._shared.note_unseen(f"{call} could not be checked. {reason}")


def _up_to_end_of_data(report: Report) -> Report:
    """The verdict on a call that ran out of data, and so has no results to judge a NaN by."""
    if not report.harmless_nodes:
        return Report(True, "Clean up to the end of its data.")
    return Report.cannot_tell(
        f"The node {report.harmless_nodes[0]} makes a NaN or an Inf, and then the data ends."
    )


def _fails_only_when_stepped(report: Report) -> str:
    return f"Only when it is stepped does the node {report.node} fail: {report.cause}"


def _initializes_to_inf(report: Report, number: int | None) -> bool:
    """Whether a variable is only initialized to Inf on purpose, as a running minimum is."""
    return number is None and report.kind == "inf" and report.reaches is not None


Health = Literal["finite", "inf", "nan"]
_WORDS = {"nan": "a NaN", "inf": "an Inf"}


def health(value: Value) -> Health:
    """Whether a numpy value holds a NaN, or else an Inf, or is finite."""
    if all_finite(value):
        return "finite"
    return (
        "nan" if any(is_float(a.dtype) and np.isnan(a).any() for a in arrays_in(value)) else "inf"
    )


def screen_unstepped(results: Any, reason: str) -> Report | None:
    """A finding if a call that could not be stepped gave a NaN. An Inf alone may be a mask."""
    if health(results) != "nan":
        return None
    summary = f"The call's results hold a NaN, but it cannot be stepped to say where. {reason}"
    return Report(False, summary, "nan", real_results="nan")


def screen(run: Run, results: Any) -> Report | None:
    """A finding if the real results or updates hold a NaN or an Inf that stepping does not give."""
    backend, states = run.backend, [*run.closure.updated_variables]
    updates = backend.read(states) if states else ()
    if all_finite(results) and all(map(backend.all_finite, updates)):
        return None
    stepped = run.trial()
    stepped.advance()
    rows = [*_side_by_side(run.fetches, results, stepped.results())]
    for state, update in zip(states, updates, strict=True):
        expected = backend.to_numpy(stepped.root.state(state))
        rows.append((state.tensor, backend.to_numpy(update), expected))
    for tensor, real, expected in rows:
        found = health(real)
        if found != "finite" and health(expected) not in (found, "nan"):
            name = tensor.name if isinstance(tensor, Tensor) else None
            summary = f"{name or 'A result'} has {_WORDS[found]} in the program's own run."
            return Report(
                False, summary, found, tensor=name, real_results=found, stepped=health(expected)
            )
    return None


def _side_by_side(fetches: Any, real: Any, stepped: Any) -> Iterator[tuple[Any, Value, Value]]:
    """Each fetch with its two values, as far as the real results are nested like the fetches."""
    if isinstance(fetches, Mapping) and isinstance(real, Mapping):
        for key in fetches:
            yield from _side_by_side(fetches[key], real[key], stepped[key])
    elif all(isinstance(each, list | tuple) for each in (fetches, real)) and len(real) == len(
        fetches
    ):
        for row in zip(fetches, real, stepped, strict=True):
            yield from _side_by_side(*row)
    else:
        yield fetches, real, stepped


def confirmed_finding(report: Report, run: Run, results: Any) -> Report | None:
    """What remains of a finding from stepping, given the program's own results of that call."""
    if report.kind in ("nan", "inf") and (trial := _run_to_end(run)) is not None:
        rows = [*_side_by_side(run.fetches, results, trial.results())]
        finite = {t for t, real, _ in rows if isinstance(t, Tensor) and all_finite(real)}
        if any(t in finite and not all_finite(v) for t, _, v in rows if isinstance(t, Tensor)):
            report = check(run, finite=finite)
    if report.ok:
        return screen(run, results)
    add_real_results(report, run, results)
    return report


def _run_to_end(run: Run) -> Run | None:
    """A copy of a run that has been stepped to its end, unless a node fails."""
    trial = run.trial(muted=True)
    try:
        trial.advance()
    except OpError:
        return None
    return trial


def add_real_results(report: Report, run: Run, results: Any) -> None:
    """Say in a finding from stepping what the program's own run of that call gave."""
    if report.handed_to or report.at_any_scale:
        # What the program's own run printed, stored or skipped is not among its results.
        return
    report.real_results = health(results)
    if report.changes and report.in_float16:
        stepped = run.trial(muted=True)
        stepped.advance()
        for tensor, real, expected in _side_by_side(run.fetches, results, stepped.results()):
            if isinstance(tensor, Tensor) and tensor.name == report.changes:
                gap = compare(real, expected, Tolerance.of([np.float16(0)]))
                report.real_results_differ = gap.excess > 1 or None


def nonfinite_only_natively(reason: str = "") -> Report:
    """A finding for a call whose real results are not finite, where no replay says why."""
    reason = reason or (
        "A replay gives none, so an op is fused or not deterministic, or reads memory that is "
        "uninitialized or was written from outside the framework. Try `check` at the prompt."
    )
    summary = f"The call's results hold a NaN or an Inf in the program's own run. {reason}"
    return Report(False, summary, "nan", real_results="nan")
