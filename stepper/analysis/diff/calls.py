"""Where `diff` begins, for two calls that may have been given different inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from stepper.analysis.diff.causes import at_the_write
from stepper.analysis.diff.comparison import Comparison, ReferenceFailsError
from stepper.analysis.diff.judge import gap_of
from stepper.analysis.diff.results import (
    LoggedNumbers,
    ResultGroup,
    ResultMatches,
    attributes_of,
    unless_uncompared,
    wrong_return,
)
from stepper.analysis.diff.sides import first_use, made_from, with_feeds
from stepper.analysis.diff.signatures import differing_inputs, share_inputs
from stepper.analysis.diff.training_steps import (
    ChangedSettings,
    cut_gradient,
    lone_update,
    lost_state,
    wrong_accumulation,
)
from stepper.analysis.diff.variables import OWN, RecordedSide, VariableMatches
from stepper.analysis.report import Report, Site, about, called, gap_text
from stepper.analysis.tolerance import EXACT, Limits
from stepper.closure import reach
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.engine.traits import GRADIENT, KIND, OWNER
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Role, Tensor, Value
from stepper.text import abridged


def compare_calls(
    reference: Run,
    candidate: Run,
    limits: Limits,
    watch: Stop | None = None,
    compare: Callable[[Run, Run, Limits, Stop | None], Comparison] = Comparison,
) -> Report:
    """Where two calls part, which may have been given different inputs. Neither is changed."""
    graphs = reference.closure.graph, candidate.closure.graph
    if is_whole_recording(reference) and is_whole_recording(candidate):
        return unless_uncompared(compare_recordings(reference, candidate, limits, watch), *graphs)
    inputs = differing_inputs(reference, candidate)
    report = compare(reference, candidate, limits, watch).report
    if inputs and report.status == 1:
        # A node is only to blame if it is wrong on the reference's inputs.
        ours, theirs = next(iter(inputs.items()))
        gap, summary = report.output_gap, "The outputs differ, and so do the inputs."
        report = Report.at(Site((), ours.node), "mismatch", summary, ours)
        report.reference, report.output_gap = about(theirs.node), gap
        with suppress(StepperError):
            same = compare(reference, share_inputs(reference, candidate, inputs), limits, watch)
            report.cause = "on the same inputs the models agree" if same.report.ok else None
            report = same.report if same.report.status == 1 else report
    report.differing_inputs = [tensor.name for tensor in inputs]
    # A side that was given other fetches is not asked about all that it returned.
    is_whole = all(
        is_whole_recording(c) for c in (reference, candidate) if c.closure.graph.is_recording
    )
    return unless_uncompared(report, *graphs) if is_whole else report


def is_whole_recording(call: Run) -> bool:
    """Whether a call replays all that a program did, and not just some fetches."""
    graph = call.closure.graph
    return graph.is_recording and {*call.closure.targets}.issuperset(graph.targets)


def compare_recordings(
    reference: Run, candidate: Run, limits: Limits, watch: Stop | None = None
) -> Report:
    """Where two recorded calls part. Neither is changed."""
    sides = RecordedSide(reference), RecordedSide(candidate)
    for side in sides:
        try:
            side.advance(watch)
        except UnimplementedError as error:
            summary = f"Cannot tell: node {called(error.op)} stops the replay."
            report = Report.at(Site(error.path, error.op), "cannot_tell", summary)
            report.cause = error.reason
            return report
        except OpError as error:
            if side.call is reference:
                raise ReferenceFailsError(f"The reference cannot run. {error}") from error
            theirs, ours = reference.trial(muted=True), candidate.trial(muted=True)
            return Comparison(theirs, ours, limits, watch, outputs={}).report
    return _Verdict(VariableMatches(*sides), limits, watch).report()


class _Verdict:
    def __init__(self, starts: VariableMatches, limits: Limits, watch: Stop | None) -> None:
        self._starts, self._limits, self._watch = starts, limits, watch
        self._stages = ResultMatches(starts)

    def report(self) -> Report:
        """A node is only to blame if it is wrong on what the reference began with."""
        starts = self._starts
        rounded = [*starts.rounded, *LoggedNumbers().rounded(starts, self._stages.results, ())]
        report = shared = self._compare(starts.feeds([*rounded, *starts.differing]))
        differing = [*dict.fromkeys([*(link.ours for link in starts.differing), *starts.one_sided])]
        if differing:
            own = self._compare(starts.feeds(rounded), locates=False)
            # Other weights can make up for other nodes, as when a batch norm is folded into them.
            if own.ok or not self._names_a_node_for_sure(shared):
                report = self._blame_start(differing[0], own, shared) if own.status == 1 else own
        graphs = starts.reference.graph, starts.candidate.graph
        if report.ok and (returned := wrong_return(*graphs, self._limits)) is not None:
            report = returned
        report.differing_inputs += [tensor.name for tensor in differing if _is_input(tensor)]
        report.differing_weights = [tensor.name for tensor in differing if not _is_input(tensor)]
        return report

    def _compare(self, feeds: Mapping[Tensor, Value], locates: bool = True) -> Report:
        """Both stages, with these values in the place of the candidate's own."""
        starts, stages, limits = self._starts, self._stages, self._limits
        first = self._judge(stages.first, {}, feeds, limits, locates)
        if first.status != 1 or self._is_in_backward_pass(first):
            cut = cut_gradient(starts, stages.lone, stages.gradients if first.status == 1 else [])
            if cut is not None:
                cut.output_gap = first.output_gap
                return cut
        is_pinned = first.local_gap and not first.stretch
        if stages.is_split and not is_pinned and self._is_at_gradient(first):
            accumulated = wrong_accumulation(starts, stages.gradients)
            accumulated.output_gap = first.output_gap
            return accumulated
        if first.status == 1:
            return first
        settings = ChangedSettings(starts)
        if limits == Limits() and settings.has_number():
            # A slight decay moves a weight by no more than rounding does, but at every step.
            limits = Limits(*EXACT)
        gradients = [each.ends for each in stages.gradients if each.ends and stages.second.pairs]
        theirs = {link.theirs: starts.reference.stored(link.theirs) for link in gradients}
        ours = {**feeds, **starts.feeds(gradients)}
        second = self._judge(stages.second, theirs, ours, limits, locates=False)
        if locates and second.output_gap and second.site is None:
            # Every variable is updated alike, so the first that is wrong will do for the search.
            first_wrong = stages.second.only(second.output_gap["tensor"])
            second = self._judge(first_wrong, theirs, ours, limits, locates)
            if second.status != 1:
                second = self._judge(stages.second, theirs, ours, limits, locates)
        finding = second if second.status == 1 else lone_update(starts, stages.lone)
        if finding is not None:
            finding.cause, finding.differing_settings = (
                str(settings) or finding.cause,
                settings.texts(),
            )
            return finding
        if first.ok and second.ok:
            return self._agreement(first, second)
        return second if first.ok else first

    def _judge(
        self,
        stage: ResultGroup,
        their_feeds: Mapping[Tensor, Value],
        our_feeds: Mapping[Tensor, Value],
        limits: Limits,
        locates: bool,
    ) -> Report:
        theirs, ours = [*stage.pairs.values(), *stage.their_spare], [*stage.pairs, *stage.our_spare]
        if not theirs:
            return Report(True, "", extra_outputs=[tensor.name for tensor in ours])
        bases = filter(None, map(stage.scales.bases.get, theirs))
        report = Comparison(
            _fetching(self._starts.reference, theirs, their_feeds, bases),
            _fetching(self._starts.candidate, ours, our_feeds),
            limits,
            self._watch,
            outputs=stage.pairs,
            scales=stage.scales,
            locates=locates,
        ).report
        report = at_the_write(report, self._starts.reference.graph)
        if gap := report.output_gap:
            gap["tensor"] = stage.labels.get(gap["tensor"], gap["tensor"])
        return report

    def _is_at_gradient(self, finding: Report) -> bool:
        """Whether the outputs and the losses are right, as far as they pair."""
        stage = self._stages.first
        gradients = {
            stage.labels[o.name] for o, t in stage.pairs.items() if t in stage.scales.peers
        }
        return (finding.output_gap or {}).get("tensor") in gradients

    def _is_in_backward_pass(self, finding: Report) -> bool:
        """Whether only gradients are wrong, and no forward node was found to be."""
        tensors = () if finding.site is None else finding.site.node.outputs
        return self._is_at_gradient(finding) and all(
            map(self._starts.candidate.is_backward, tensors)
        )

    def _agreement(self, first: Report, second: Report) -> Report:
        stages = self._stages
        states = (each for each in stages.lone if each.kind not in (OWN, GRADIENT))
        unseen = [*self._starts.unlinked_results(), *(s.ours.name or s.theirs.name for s in states)]
        if unseen:
            rest = f" The models agree on {stages}." if stages else ""
            report = Report.cannot_tell(f"only one side has {abridged(unseen)}.{rest}")
        elif not stages:
            report = Report.cannot_tell("the calls have no result in common. Have both return one.")
        else:
            report = Report(True, f"The models agree on {stages}.")
        report.uncompared, report.extra_outputs = stages.uncompared, first.extra_outputs
        graphs = self._starts.reference.graph, self._starts.candidate.graph
        theirs, ours = (attributes_of(graph) | graph.returned for graph in graphs)
        report.uncompared = [*report.uncompared, *(key for key in ours if key not in theirs)]
        report.paired = (first.paired or 0) + (second.paired or 0)
        report.unpaired = (first.unpaired or 0) + (second.unpaired or 0)
        return report

    def _names_a_node_for_sure(self, shared: Report) -> bool:
        """Whether a finding on the reference's starting values is to be believed.

        A number that Python read, such as an optimizer's step, stays as it was recorded.
        """
        if shared.status != 1 or shared.site is None or self._starts.one_sided:
            return False
        changed = reach((link.ours for link in self._starts.differing), made_from)
        reads = (node for tensor in changed for node in tensor.consumers if node.word == "read")
        return all(read.rank > shared.site.node.rank for read in reads)

    def _blame_start(self, start: Tensor, own: Report, shared: Report) -> Report:
        """The finding that an input or a variable differs, at the line that first uses it."""
        starts, user, is_input = self._starts, first_use(start), _is_input(start)
        if (lost := lost_state(starts, start)) is not None:
            lost.output_gap = own.output_gap
            return lost
        what = "input" if is_input else "weight"
        summary = (
            f"The outputs differ, and so do the {'inputs' if is_input else 'starting weights'}."
        )
        report = Report.at(Site((), start.node if is_input else user), "mismatch", summary)
        report.module, report.source = about(user).get("module"), about(user).get("source")
        report.weight, report.output_gap = None if is_input else start.name, own.output_gap
        if link := next((each for each in starts.differing if each.ours is start), None):
            gap = gap_of(link.our_view.label(start.name), *starts.values(link), EXACT)
            report.reference = about(first_use(link.theirs))
            report.cause = f"the {what} {gap['tensor']} {gap_text(gap)}"
            report.cause += f"; on the same {what}s the models agree" * shared.ok
            return report
        is_ours = start.node in starts.candidate.closure.position
        report.site = report.site if is_ours else None
        report.cause = f"only the {'candidate' if is_ours else 'reference'} began with {start.name}"
        if start.node.attrs.get(KIND) == GRADIENT:
            report.cause += ", a gradient that no zero_grad() has cleared"
        return report


def _is_input(start: Tensor) -> bool:
    return start.node.role is Role.PLACEHOLDER and OWNER not in start.node.attrs


def _fetching(
    side: RecordedSide,
    results: list[Tensor],
    feeds: Mapping[Tensor, Value],
    more: Iterable[Tensor] = (),
) -> Run:
    """A side's call for just these results. What Python read is of no concern to it."""
    call = with_feeds(side.call, feeds, [*results, *more]).trial(muted=True)
    call.fetches = results
    return call
