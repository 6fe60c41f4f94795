"""Judges a pair of calls whose results are not the same bits.

Both are saved, opened in this process and compared as recordings. Rounding that has added up over
earlier calls is taken out first, so that it is not mistaken for a fault of this one.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

from stepper.analysis.diff.calls import compare_calls, compares_updates
from stepper.analysis.diff.layouts import TensorView
from stepper.analysis.diff.match import Match
from stepper.analysis.diff.results import LoggedNumbers, ResultMatches, attributes_of
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.variables import OWN, RecordedSide, VariableMatches
from stepper.analysis.report import Against, Drift, Report, Site
from stepper.analysis.tolerance import Limits, Tolerance, compare
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import OpError, RecordedPathWarning, StepperError
from stepper.graph import Role, Shape, Tensor, Value
from stepper.patches import replaced
from stepper.programs.diff.causes import CauseFinder, InputCauses, RepeatedCall
from stepper.programs.diff.garbage import GraphCollector
from stepper.programs.diff.messages import CallMade, Outline
from stepper.programs.diff.process import ProgramProcess
from stepper.sharing.load import open_call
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
        self._collector = GraphCollector()

    def compare(self, ours: CallMade) -> Verdict:
        """The verdict on the candidate's call and the reference's."""
        self._collector.collect()
        try:
            theirs, outline = (program.outline() for program in self._programs)
            if self._script.is_repeated and not ours.summary.is_cut_short:
                return self._with_calls(RepeatedCall(theirs, outline).first_cause())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RecordedPathWarning)
                return self._compare_replays(InputCauses(theirs, outline, self._script.is_repeated))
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

    def _compare_replays(self, causes: InputCauses) -> Verdict:
        theirs, own = self._fetch()
        taken = self.objects.taken_by(causes.candidate)
        ours = self.drift.without_drift(theirs, own, causes.reference, causes.candidate, taken)
        report = rest = compare_calls(theirs, ours, self._limits, self._count_node)
        if not report.ok and attributes_of(theirs.closure.graph):
            with without_objects(theirs, ours):
                rest = compare_calls(theirs, ours, self._limits, self._count_node)
        self.objects.are_harmless |= rest.ok and bool(
            taken or self.objects.taken_by(causes.reference)
        )
        if is_only_in_objects := rest.ok and not report.ok:
            self.objects.note(theirs, own)
        report = CauseFinder(causes, theirs, ours).improve(report)
        if report.ok and (variable := _updated_otherwise(theirs, ours)):
            report = Report.cannot_tell(
                f"the outputs agree, but {variable} is not updated to the same bits. diff tells "
                "rounding from a fault only in an optimizer's updates."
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
    """A variable that a session's or a function's call leaves with a value that the other lacks.

    A training step's weights and optimizer state have been compared already. Its other variables,
    such as the sums of its metrics, may differ by rounding.
    """
    calls = candidate, reference
    if all(call.closure.graph.is_recording or not call.closure.updated_variables for call in calls):
        return ""
    is_training = compares_updates(*calls)
    ours, theirs = (_final_values(call, without_parameters=is_training) for call in calls)

    if not is_training:
        ours, theirs = ({name: checksum(v) for name, v in side.items()} for side in (ours, theirs))

    def agree(one: Value, other: Value) -> bool:
        if not is_training:
            return bool(one == other)
        return compare(one, other, Tolerance.of([one, other])).excess <= 1

    lone = (
        name
        for side, others in ((ours, theirs), (theirs, ours))
        for name, value in side.items()
        if not any(agree(value, other) for other in others.values())
    )
    return next(lone, "")


def _final_values(call: Run, *, without_parameters: bool) -> dict[str, Value]:
    run, training = call.trial(muted=True), call.closure.graph.training
    run.advance()
    parameters = training.parameters if training and without_parameters else []
    compared = {slot.value for each in parameters for slot in each.state.values() if slot.new_value}
    compared |= {each.value for each in parameters if each.new_value}
    return {
        state.name: call.backend.to_numpy(run.root.state(state))
        for state in run.closure.updated_variables
        if state.tensor not in compared
    }


# Between two calls, the same code on both sides may widen a gap by this factor.
_WIDENING = 2

#: A tensor's name and shape, by which it is known again in the next call's graph.
_Form: TypeAlias = tuple[str, Shape | None]


class DriftTracker:
    """Knows how far each variable of two programs has come apart in calls that agree."""

    def __init__(self) -> None:
        #: The weight that is furthest apart as the latest call begins.
        self.furthest: Drift | None = None
        self._widest: dict[str, float] = {}
        self._logged = LoggedNumbers()
        #: The matched variables, kept since they cannot be matched by value once they drift.
        self._links: dict[tuple[_Form, _Form], tuple[TensorView, TensorView]] = {}

    def without_drift(
        self, reference: Run, candidate: Run, theirs: Outline, ours: Outline, faulty: Container[str]
    ) -> Run:
        """The candidate's call, begun with the reference's values wherever those have drifted.

        The `faulty` inputs are known to differ by more than rounding, and so stay as they are.
        """
        sides = RecordedSide(reference), RecordedSide(candidate)
        try:
            for side in sides:
                side.advance(None)
        except OpError:
            return candidate
        starts = VariableMatches(*sides, self._known_links(*sides))

        def has_drifted(link: Match) -> bool:
            widest = self._widest.get(link.our_view.label(_variable_of(link.ours).name))
            if widest is not None:
                return starts.gap(link)[0] <= _WIDENING * widest
            origins = ours.rows[link.ours.name].origin, theirs.rows[link.theirs.name].origin
            return all(origin.is_carried for origin in origins) and link.ours.name not in faulty

        drifted = [*filter(has_drifted, starts.differing)]
        self._note(starts, drifted)
        logged = self._logged.rounded(starts, ResultMatches(starts).results, drifted)
        return with_feeds(candidate, starts.feeds([*drifted, *logged]))

    def _known_links(self, reference: RecordedSide, candidate: RecordedSide) -> list[Match]:
        ours, theirs = ({_form(t): t for t in side.kept} for side in (candidate, reference))
        return [
            Match(ours[our_form], theirs[their_form], *views)
            for (our_form, their_form), views in self._links.items()
            if our_form in ours and their_form in theirs
        ]

    def _note(self, starts: VariableMatches, drifted: list[Match]) -> None:
        shares = {}
        for link in drifted:
            gap, norm = starts.gap(link)
            if link.ours.trainable and norm:
                shares[link.our_view.label(link.ours.name)] = gap / norm
        if shares:
            name = max(shares, key=shares.__getitem__)
            self.furthest = Drift(tensor=name, share=shares[name])
        for link, kind, ours, theirs in starts.kept():
            if kind == OWN and link.ours.node.role is Role.VARIABLE:
                self._links[_form(link.ours), _form(link.theirs)] = link.our_view, link.their_view
            if ours.end and theirs.end:
                ends = link.carried_to(ours.end, theirs.end)
                name = ends.our_view.label(ours.name)
                self._widest[name] = max(self._widest.get(name, 0.0), starts.gap(ends)[0])


def _form(tensor: Tensor) -> _Form:
    return tensor.name, tensor.shape


def _variable_of(tensor: Tensor) -> Tensor:
    """A variable itself, or the one that an input is copied into, as a checkpoint is."""
    copies = (node for node in tensor.consumers if node.op_kind == "copy")
    return next((n.inputs[0] for n in copies if n.inputs[0].node.role is Role.VARIABLE), tensor)


class DifferingObjects:
    """Lets later calls show whether it matters that a returned object, such as a cache, differs.

    Two caches may differ at padded positions, or in their layout, and lead to the same results.
    """

    def __init__(self) -> None:
        #: Whether a call has taken such tensors, each side its own, and has agreed.
        self.are_harmless = False
        self._checksums: set[int] = set()

    def note(self, *calls: Run) -> None:
        """Remember the tensors in the objects that these calls return."""
        self._checksums = set()
        for side in map(RecordedSide, calls):
            side.advance(None)
            values = map(side.value, attributes_of(side.graph).values())
            self._checksums.update(map(checksum, values))

    def taken_by(self, outline: Outline) -> set[str]:
        """The names of a call's inputs that are such tensors."""
        inputs = (row for row in outline.rows.values() if row.role is Role.PLACEHOLDER)
        return {r.name for r in inputs if r.origin.is_carried and r.checksum in self._checksums}


@contextmanager
def without_objects(*calls: Run) -> Iterator[None]:
    """Have the tensors in returned objects count as no results, for the length of a block."""
    with ExitStack() as stack:
        for graph in (call.closure.graph for call in calls):
            inside = set(attributes_of(graph).values())
            aliases = {key: t for key, t in graph.output_aliases.items() if t not in inside}
            stack.enter_context(replaced(graph, "output_aliases", aliases))
            targets = [target for target in graph.targets if target not in inside]
            stack.enter_context(replaced(graph, "targets", targets))
        yield
