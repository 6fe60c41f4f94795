"""Judges a pair of calls whose results are not the same bits."""

from __future__ import annotations

import sys
import warnings
from typing import NamedTuple

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.results import attributes_of
from stepper.analysis.report import Against, Report, Site
from stepper.analysis.tolerance import Limits
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import RecordedPathWarning, StepperError
from stepper.programs.diffing.causes import Causes
from stepper.programs.diffing.drift import DriftTracker
from stepper.programs.diffing.garbage import Sweeper
from stepper.programs.diffing.messages import Call
from stepper.programs.diffing.objects import DifferingObjects, without_objects
from stepper.programs.diffing.process import ProgramProcess
from stepper.programs.diffing.repeats import Repeat
from stepper.programs.diffing.tracing import Tracer
from stepper.saving.opening import open_call
from stepper.text import printable
from stepper.values.checksums import checksum


class Verdict(NamedTuple):
    """A report and, if it was brought to this process, the candidate's call."""

    report: Report
    run: Run | None = None
    #: Whether the calls agree but for the objects that they return.
    is_only_in_objects: bool = False


class Judge:
    """Asks the processes for the calls that they wait at, and compares those."""

    def __init__(
        self,
        reference: ProgramProcess,
        candidate: ProgramProcess,
        limits: Limits,
        wants_calls: bool,
    ) -> None:
        self.drift = DriftTracker()
        self.objects = DifferingObjects()
        #: How many nodes have been run, which shows progress within a call.
        self.nodes = 0
        self._programs = reference, candidate
        self._script = candidate.script
        self._limits, self._wants_calls = limits, wants_calls
        self._sweeper = Sweeper()

    def compare(self, ours: Call) -> Verdict:
        """The verdict on the candidate's call and the reference's."""
        self._sweeper.sweep()
        try:
            theirs, outline = (program.outline() for program in self._programs)
            if self._script.is_repeated and not ours.summary.is_cut_short:
                return self._with_calls(Repeat(theirs, outline).first_cause())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RecordedPathWarning)
                return self._compare_replays(Causes(theirs, outline, self._script.is_repeated))
        except StepperError as error:
            reason = f"the results are not the same bits, and could not be looked into. {error}"
            return Verdict(Report.cannot_tell(reason))

    def _fetch(self) -> tuple[Run, Run]:
        backends = (open_call(each.save(), lambda note: None).backend for each in self._programs)
        theirs, ours = (Session(b).start(memory_limit=self._script.memory_limit) for b in backends)
        return theirs, ours

    def _with_calls(self, report: Report) -> Verdict:
        if not self._wants_calls:
            return Verdict(report)
        try:
            theirs, ours = self._fetch()
        except StepperError as error:
            print(printable(f"Note: the call cannot be opened here. {error}"), file=sys.stderr)
            return Verdict(report)
        return self._verdict(report, theirs, ours)

    def _compare_replays(self, causes: Causes) -> Verdict:
        theirs, own = self._fetch()
        taken = self.objects.taken_by(causes.candidate)
        ours = self.drift.level(theirs, own, causes.reference, causes.candidate, taken)
        report = rest = compare_calls(theirs, ours, self._limits, self._count_node)
        if not report.ok and attributes_of(theirs.closure.graph):
            with without_objects(theirs, ours):
                rest = compare_calls(theirs, ours, self._limits, self._count_node)
        self.objects.are_harmless |= rest.ok and bool(
            taken or self.objects.taken_by(causes.reference)
        )
        if is_only_in_objects := rest.ok and not report.ok:
            self.objects.note(theirs, own)
        report = Tracer(causes, theirs, ours).improve(report)
        if report.ok and (variable := _updated_otherwise(theirs, ours)):
            report = Report.cannot_tell(
                f"the outputs agree, but {variable} is not updated to the same bits. diff tells "
                "rounding from a fault only in the updates of PyTorch's calls."
            )
        return self._verdict(report, theirs, ours)._replace(is_only_in_objects=is_only_in_objects)

    def _verdict(self, report: Report, theirs: Run, ours: Run) -> Verdict:
        node = ours.closure.graph.nodes.get(report.node or "")
        if report.site is None and node is not None:
            report.site = Site((), node)
        report.against = Against(theirs, self._limits)
        return Verdict(report, ours)

    def _count_node(self, *where: object) -> None:
        self.nodes += 1


def _updated_otherwise(reference: Run, candidate: Run) -> str:
    """A variable that a session's or a function's call leaves with a value that the other lacks."""
    calls = candidate, reference
    if all(call.closure.graph.is_recording or not call.closure.updated_variables for call in calls):
        return ""
    ours, theirs = map(_updates, calls)
    lone = (
        name
        for side, other in ((ours, theirs), (theirs, ours))
        for name in side
        if side[name] not in other.values()
    )
    return next(lone, "")


def _updates(call: Run) -> dict[str, int]:
    run, to_numpy = call.trial(muted=True), call.backend.to_numpy
    run.advance()
    return {s.name: checksum(to_numpy(run.root.state(s))) for s in run.closure.updated_variables}
