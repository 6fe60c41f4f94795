"""Compares two calls that may have begun with other inputs or weights.

A node is to blame only if it is wrong on what the reference began with. For two recordings or two
training steps, `variables` matches what they began with and `results` what they leave, and a
`Comparison` judges each group of results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
from stepper.analysis.diff.sides import fetching, first_use, made_from
from stepper.analysis.diff.signatures import differing_inputs, share_inputs
from stepper.analysis.diff.training_steps import (
    ChangedSettings,
    cut_gradient,
    lost_state,
    one_sided_update,
    wrong_accumulation,
)
from stepper.analysis.diff.variables import GRADIENT, OWN, RecordedSide, VariableMatches
from stepper.analysis.report import Report, Site, about, called, gap_text
from stepper.analysis.tolerance import EXACT, Limits
from stepper.closure import reach
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Tensor, Value
from stepper.text import abridged


def compare_calls(
    reference: Run,
    candidate: Run,
    limits: Limits,
    watch: Stop | None = None,
    compare: Callable[[Run, Run, Limits, Stop | None], Comparison] = Comparison,
) -> Report:
    """The report on where two calls part. Neither is changed.

    `watch` is called after each node. `compare` takes the place of `Comparison` for two models, as
    one that knows of quantisation does.
    """
    calls = reference, candidate
    graphs = reference.closure.graph, candidate.closure.graph
    if compares_updates(*calls):
        return unless_uncompared(_compare_with_state(reference, candidate, limits, watch), *graphs)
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
    is_whole = all(_is_whole_recording(c) for c in calls if c.closure.graph.is_recording)
    return unless_uncompared(report, *graphs) if is_whole else report


def compares_updates(*calls: Run) -> bool:
    """Whether `compare_calls` compares these calls' gradients and updates, and not only outputs."""
    return all(map(_is_whole_recording, calls)) or all(map(_is_traced_training_step, calls))


def _is_whole_recording(call: Run) -> bool:
    """Whether a call replays all that a program did, and not just some fetches."""
    graph = call.closure.graph
    return graph.is_recording and {*call.closure.targets}.issuperset(graph.targets)


def _is_traced_training_step(call: Run) -> bool:
    """Whether a call that is no recording computes gradients, and the new weights from them."""
    graph = call.closure.graph
    if graph.is_recording or graph.training is None:
        return False
    stepped = [p.new_value for p in graph.training.parameters if p.gradient and p.new_value]
    return bool(stepped) and all(tensor.node in call.closure.position for tensor in stepped)


def _compare_with_state(
    reference: Run, candidate: Run, limits: Limits, watch: Stop | None
) -> Report:
    """Where two calls part, in their outputs or in their gradients and updates."""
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
    return _StateComparison(VariableMatches(*sides), limits, watch).report()


class _StateComparison:
    """Compares two calls that have state, once their inputs and variables are matched."""

    def __init__(self, variables: VariableMatches, limits: Limits, watch: Stop | None) -> None:
        self._variables, self._limits, self._watch = variables, limits, watch
        self._results = ResultMatches(variables)

    def report(self) -> Report:
        """Compare from the reference's starting values and, if those differ, from their own."""
        variables = self._variables
        logged = LoggedNumbers().rounded(variables, self._results.results, ())
        rounded = [*variables.rounded, *logged]
        report = shared = self._compare(variables.feeds([*rounded, *variables.differing]))
        changed = (match.ours for match in variables.differing)
        differing = [*dict.fromkeys([*changed, *variables.one_sided])]
        if differing:
            own = self._compare(variables.feeds(rounded), locates=False)
            # Other weights can make up for other nodes, as when a batch norm is folded into them.
            if own.ok or not self._can_be_trusted(shared):
                report = self._blame_start(differing[0], own, shared) if own.status == 1 else own
        if report.ok and (returned := wrong_return(variables, self._limits)) is not None:
            report = returned
        report.differing_inputs += [
            tensor.name for tensor in differing if variables.candidate.is_input(tensor)
        ]
        report.differing_weights = [
            tensor.name for tensor in differing if not variables.candidate.is_input(tensor)
        ]
        return report

    def _compare(self, feeds: Mapping[Tensor, Value], locates: bool = True) -> Report:
        """Compare both groups of results, with `feeds` in the place of the candidate's values."""
        first = self._judge(self._results.first, {}, feeds, self._limits, locates)
        if (finding := self._gradient_fault(first)) is not None:
            finding.output_gap = first.output_gap
            return finding
        if first.status == 1:
            return first
        second = self._compare_updates(feeds, locates)
        if first.ok and second.ok:
            return self._agreement(first, second)
        return second if first.ok or second.status == 1 else first

    def _gradient_fault(self, first: Report) -> Report | None:
        """A cut gradient or a wrong accumulation, unless the `first` group has a better finding."""
        variables, results = self._variables, self._results
        if first.status != 1 or self._is_in_backward_pass(first):
            doubted = results.gradients if first.status == 1 else []
            if (cut := cut_gradient(variables, results.one_sided, doubted)) is not None:
                return cut
        is_pinned = first.local_gap and not first.stretch
        if results.is_split and not is_pinned and self._is_at_gradient(first):
            return wrong_accumulation(variables, results.gradients)
        return None

    def _compare_updates(self, feeds: Mapping[Tensor, Value], locates: bool) -> Report:
        """Compare the second group, with the reference's gradients on both sides."""
        variables, results, limits = self._variables, self._results, self._limits
        settings = ChangedSettings(variables)
        if limits == Limits() and settings.has_number():
            # A slight decay moves a weight by no more than rounding does, but at every step.
            limits = Limits(*EXACT)
        gradients = [each.ends for each in results.gradients if each.ends and results.second.pairs]
        theirs = {match.theirs: variables.reference.stored(match.theirs) for match in gradients}
        ours = {**feeds, **variables.feeds(gradients)}
        second = self._judge(results.second, theirs, ours, limits, locates=False)
        if locates and second.output_gap and second.site is None:
            # Every variable is updated alike, so the first that is wrong will do for the search.
            first_wrong = results.second.only(second.output_gap["tensor"])
            second = self._judge(first_wrong, theirs, ours, limits, locates)
            if second.status != 1:
                second = self._judge(results.second, theirs, ours, limits, locates)
        finding = second if second.status == 1 else one_sided_update(variables, results.one_sided)
        if finding is None:
            return second
        finding.cause = str(settings) or finding.cause
        finding.differing_settings = settings.texts()
        return finding

    def _judge(
        self,
        group: ResultGroup,
        their_feeds: Mapping[Tensor, Value],
        our_feeds: Mapping[Tensor, Value],
        limits: Limits,
        locates: bool,
    ) -> Report:
        theirs = [*group.pairs.values(), *group.their_unmatched]
        ours = [*group.pairs, *group.our_unmatched]
        if not theirs:
            return Report(True, "", extra_outputs=[tensor.name for tensor in ours])
        old_values = filter(None, map(group.scales.old_values.get, theirs))
        report = Comparison(
            fetching(self._variables.reference.call, theirs, their_feeds, old_values),
            fetching(self._variables.candidate.call, ours, our_feeds),
            limits,
            self._watch,
            outputs=group.pairs,
            scales=group.scales,
            locates=locates,
        ).report
        report = at_the_write(report, self._variables.reference.graph)
        if gap := report.output_gap:
            gap["tensor"] = group.labels.get(gap["tensor"], gap["tensor"])
        return report

    def _is_at_gradient(self, finding: Report) -> bool:
        """Whether the first wrong result is a gradient, so that outputs and losses are right."""
        group = self._results.first
        scaled = group.scales.module_gradients
        gradients = {group.labels[ours.name] for ours, t in group.pairs.items() if t in scaled}
        return (finding.output_gap or {}).get("tensor") in gradients

    def _is_in_backward_pass(self, finding: Report) -> bool:
        """Whether only gradients are wrong, and no forward node was found to be."""
        tensors = () if finding.site is None else finding.site.node.outputs
        return self._is_at_gradient(finding) and all(
            map(self._variables.candidate.is_backward, tensors)
        )

    def _agreement(self, first: Report, second: Report) -> Report:
        results = self._results
        states = (each for each in results.one_sided if each.kind not in (OWN, GRADIENT))
        unseen = self._variables.unmatched_results()
        unseen += [state.ours.name or state.theirs.name for state in states]
        if unseen:
            rest = f" The models agree on {results}." if results else ""
            report = Report.cannot_tell(f"only one side has {abridged(unseen)}.{rest}")
        elif not results:
            report = Report.cannot_tell("the calls have no result in common. Have both return one.")
        else:
            report = Report(True, f"The models agree on {results}.")
        report.uncompared, report.extra_outputs = results.uncompared, first.extra_outputs
        graphs = self._variables.reference.graph, self._variables.candidate.graph
        theirs, ours = (attributes_of(graph) | graph.returned for graph in graphs)
        report.uncompared = [*report.uncompared, *(key for key in ours if key not in theirs)]
        report.paired = (first.paired or 0) + (second.paired or 0)
        report.unpaired = (first.unpaired or 0) + (second.unpaired or 0)
        return report

    def _can_be_trusted(self, shared: Report) -> bool:
        """Whether a finding on the reference's starting values names the right node.

        It may not if Python read a value that was replaced, such as an optimizer's count of steps,
        since the ops that followed stay as they were recorded.
        """
        if shared.status != 1 or shared.site is None or self._variables.one_sided:
            return False
        changed = reach((match.ours for match in self._variables.differing), made_from)
        reads = (node for tensor in changed for node in tensor.consumers if node.op_kind == "read")
        return all(read.rank > shared.site.node.rank for read in reads)

    def _blame_start(self, start: Tensor, own: Report, shared: Report) -> Report:
        """The finding that an input or a variable differs, at the line that first uses it."""
        variables, user = self._variables, first_use(start)
        is_input = variables.candidate.is_input(start)
        if (lost := lost_state(variables, start)) is not None:
            lost.output_gap = own.output_gap
            return lost
        what = "input" if is_input else "weight"
        summary = (
            f"The outputs differ, and so do the {'inputs' if is_input else 'starting weights'}."
        )
        report = Report.at(Site((), start.node if is_input else user), "mismatch", summary)
        report.module, report.source = about(user).get("module"), about(user).get("source")
        report.weight, report.output_gap = None if is_input else start.name, own.output_gap
        if match := next((each for each in variables.differing if each.ours is start), None):
            gap = gap_of(match.our_view.label(start.name), *variables.values(match), EXACT)
            report.reference = about(first_use(match.theirs))
            report.cause = f"the {what} {gap['tensor']} {gap_text(gap)}"
            report.cause += f"; on the same {what}s the models agree" * shared.ok
            return report
        is_ours = start.node in variables.candidate.closure.position
        report.site = report.site if is_ours else None
        report.cause = f"only the {'candidate' if is_ours else 'reference'} began with {start.name}"
        side = variables.candidate if is_ours else variables.reference
        if any(parameter.old_gradient is start for parameter in side.parameters.values()):
            report.cause += ", a gradient that no zero_grad() has cleared"
        return report
