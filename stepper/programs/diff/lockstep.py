"""Runs two programs in turns, pairs their calls, and gives the one verdict."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import TextIO

from stepper.analysis.report import Report
from stepper.analysis.tolerance import Limits
from stepper.programs.diff.files import CANDIDATE, REFERENCE, FileVersions
from stepper.programs.diff.judge import Judge, Verdict
from stepper.programs.diff.messages import CallMade, ProgramEnded, Script
from stepper.programs.diff.process import ProgramProcess
from stepper.programs.diff.signals import Signalled, Signals
from stepper.prompt.render.progress import ProgressLine
from stepper.text import abridged, counted


def diff_scripts(
    reference: Script, candidate: Script, limits: Limits, stdout: TextIO, *, wants_calls: bool
) -> Verdict:
    """Find where two programs first differ. Both have ended when this returns.

    What they print goes to `stdout`.

    With `wants_calls`, a finding comes with both sides' calls even if it was made without them.
    """
    names = _names(reference, candidate)
    signals = Signals()
    with (
        closing(FileVersions()) as files,
        ProgramProcess(CANDIDATE, names[1], candidate, stdout, files, signals) as ours,
        ProgramProcess(REFERENCE, names[0], reference, stdout, files, signals) as theirs,
    ):
        judge = Judge(theirs, ours, limits, wants_calls)

        def send(number: int) -> None:
            theirs.send_signal(number)
            ours.send_signal(number)

        with signals.passed_to(send), ProgressLine(lambda: _progress(ours.calls, judge.nodes)):
            try:
                return _Lockstep(theirs, ours, judge, files).run()
            except Signalled:
                # The one whose turn it is has begun to handle the signal.
                for program in (theirs, ours) if files.turn == REFERENCE else (ours, theirs):
                    program.run_on()
                raise


def _progress(calls: int, nodes: int) -> str:
    return f"Run #{max(calls, 1)}" + (f", {counted(nodes, 'node')} run" if nodes else "")


def _names(reference: Script, candidate: Script) -> tuple[str, str]:
    if reference.is_repeated:
        return "the first run", "the second run"
    if reference.path == candidate.path:
        return "the reference", "the candidate"
    return str(reference.path), str(candidate.path)


class _Lockstep:
    """Takes a call from each program in turn, until a pair differs or a program ends."""

    def __init__(
        self,
        reference: ProgramProcess,
        candidate: ProgramProcess,
        judge: Judge,
        files: FileVersions,
    ) -> None:
        self._reference, self._candidate = reference, candidate
        self._judge, self._files = judge, files
        self._is_repeated = candidate.script.is_repeated
        self._agreeing = 0
        #: The first call whose results were not the same bits.
        self._rounds_since: int | None = None
        self._has_trained = self._has_evidence = False
        #: For each program, how many of its calls the other has nothing to set beside.
        self._unpaired: Counter[str] = Counter()
        #: The first results that only one side had, in a call that agrees.
        self._uncompared: list[str] = []
        #: The first reason of each kind why the programs cannot be said to agree.
        self._unseen: dict[str, str] = {}
        #: The first verdict on calls that differ only in the objects that they return.
        self._on_objects: Verdict | None = None

    def run(self) -> Verdict:
        last, first = self._take_turns(), self._on_objects
        if first is None or self._judge.objects.are_harmless:
            return last
        # A finding says more than an earlier "cannot tell".
        return last if (first.report.status, last.report.status) == (2, 1) else first

    def _take_turns(self) -> Verdict:
        reference, candidate = self._reference, self._candidate
        theirs, ours = reference.next(), candidate.next()
        while True:
            if isinstance(theirs, CallMade) and self._is_extra(theirs, ours, is_reference=True):
                theirs = self._pass_over(reference, theirs)
            elif isinstance(ours, CallMade) and self._is_extra(ours, theirs, is_reference=False):
                ours = self._pass_over(candidate, ours)
            elif isinstance(theirs, ProgramEnded) or isinstance(ours, ProgramEnded):
                return self._with_history(Verdict(self._at_end(theirs, ours)))
            elif (verdict := self._compare(theirs, ours)) is not None:
                return self._with_history(verdict)
            else:
                theirs, ours = reference.next(), candidate.next()

    # Pairing

    def _is_extra(self, call: CallMade, other: CallMade | ProgramEnded, is_reference: bool) -> bool:
        """Whether a call has no counterpart, as when only one of the programs validates."""
        summary = call.summary
        if summary.is_cut_short:
            # The program's end will tell of the error. Only a candidate's op can be blamed for it.
            return is_reference or not summary.has_failed_op or _is_past_calls(other)
        if call.number is None:
            return isinstance(other, ProgramEnded) or other.number is not None
        if summary.is_training:
            return False
        if isinstance(other, CallMade) and other.summary.is_cut_short:
            return other.summary.is_training
        if isinstance(other, ProgramEnded) and other.failure:
            return False
        return self._has_trained if _is_past_calls(other) else _is_training(other)

    def _pass_over(self, program: ProgramProcess, call: CallMade) -> CallMade | ProgramEnded:
        if call.number is not None and not call.summary.is_cut_short:
            self._unpaired[program.name] += 1
        return program.next()

    def _compare(self, theirs: CallMade, ours: CallMade) -> Verdict | None:
        """The verdict, if a pair of calls settles it."""
        summary = ours.summary
        where = "after the last call" if ours.number is None else f"in call #{ours.number}"
        if summary.is_cut_short or not ours.has_results_of(theirs):
            verdict = self._judge.compare(ours)
            verdict = verdict._replace(report=_placed(verdict.report, theirs, ours))
            if verdict.is_only_in_objects:
                self._on_objects = self._on_objects or self._with_history(verdict)
            elif not verdict.report.ok:
                return verdict
            self._rounds_since = self._rounds_since or self._candidate.calls
            self._uncompared = self._uncompared or verdict.report.uncompared
            if theirs.dropped_reads or ours.dropped_reads:
                reason = f"what the programs read {where} differs, in a stretch too long to keep."
                self._unseen.setdefault("dropped", reason)
        if opaque := [*dict.fromkeys([*theirs.summary.opaque, *summary.opaque])]:
            reason = f"stepper cannot look into {abridged(opaque)}, which is returned {where}."
            self._unseen.setdefault("opaque", f"{reason} Return its tensors instead.")
        if summary.is_nonfinite and theirs.summary.is_nonfinite:
            reason = f"both sides have a NaN or an Inf {where}, which proves nothing."
            self._unseen.setdefault("nonfinite", f"{reason} `stepper check` finds its cause.")
        self._agreeing += ours.number is not None and "nonfinite" not in self._unseen
        self._has_trained |= summary.is_training
        self._has_evidence |= theirs.has_results and ours.has_results
        return None

    # The end

    def _at_end(self, theirs: CallMade | ProgramEnded, ours: CallMade | ProgramEnded) -> Report:
        """The verdict once one of the programs has ended."""
        reference, candidate = self._reference, self._candidate
        ends = [event for event in (theirs, ours) if isinstance(event, ProgramEnded)]
        unseen = [*(reason for end in ends for reason in end.unseen), *self._unseen.values()]
        failure = next((end.failure for end in ends if end.failure), "")
        if path := self._files.shared_path_in(failure):
            unseen.insert(
                0,
                f"the programs share {path}, which a child process or native code has changed, "
                f"and one {failure.rstrip('.')}. Give each program a path of its own.",
            )
        elif isinstance(theirs, ProgramEnded) and theirs.failure:
            is_shared = isinstance(ours, ProgramEnded) and ours.failure == theirs.failure
            unseen.insert(0, f"{'each side' if is_shared else reference.name} {theirs.failure}")
        elif isinstance(ours, ProgramEnded) and ours.failure:
            summary = f"Only {candidate.name} {ours.failure}"
            return Report(False, summary, "error", run=candidate.calls + 1)
        elif len(ends) == 1 and not ends[0].unseen:
            ended, other = (reference, candidate) if ends[0] is theirs else (candidate, reference)
            calls = counted(ended.calls, "call")
            summary = (
                f"The programs part: {ended.name} ends after {calls}, and {other.name} goes on."
            )
            return Report(False, summary, "mismatch", run=ended.calls + 1)
        if not (unseen or self._has_evidence):
            unseen.append(
                "no call that both made has a result. Have them call a module, or print a tensor."
            )
        if unseen:
            return replace(Report.cannot_tell(unseen[0]), unseen=[*dict.fromkeys(unseen)])
        subject = "The two runs" if self._is_repeated else "The programs"
        exactly = "" if self._rounds_since else ", bit for bit"
        return Report(True, f"{subject} agree on {counted(self._agreeing, 'call')}{exactly}.")

    def _with_history(self, verdict: Verdict) -> Verdict:
        report = verdict.report
        report.agreeing_calls, report.unpaired_calls = self._agreeing, dict(self._unpaired)
        report.rounds_since, report.drift = self._rounds_since, self._judge.drift.furthest
        report.uncompared = report.uncompared or self._uncompared
        return verdict


def _is_past_calls(event: CallMade | ProgramEnded) -> bool:
    return isinstance(event, ProgramEnded) or event.number is None


def _is_training(event: CallMade | ProgramEnded) -> bool:
    return isinstance(event, CallMade) and event.summary.is_training


def _placed(report: Report, theirs: CallMade, ours: CallMade) -> Report:
    """A report on a pair of calls, with their numbers."""
    report = replace(report, run=ours.number, **ours.labels)
    report.after_last_call = ours.number is None or None
    if theirs.number != ours.number:
        report.reference_run = theirs.number
    if report.optimizer_step == ours.number:
        report.optimizer_step = None
    return report
