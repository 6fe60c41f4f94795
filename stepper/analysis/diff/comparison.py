"""The steps of a comparison, from two calls to the report.

1. Run both models, and compare their outputs: by their signal (`tolerance`), and small elements at
   their own size (`rounding`). Outputs that agree must be able to show a fault (`evidence`).
2. Run the candidate again, and find its tensors among the reference's (`matching`).
3. Find the smallest stretch that is wrong on the reference's own inputs (`search`), also within
   loops (`unrolling`) and fused nodes (`fused`). Two recordings may work on other shapes
   (`parts`, `part_search`), or have positions in a narrower dtype (`tables`).
4. Say what differs there (`causes`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial

import numpy as np

from stepper.analysis.diff.bodies import Unrolled
from stepper.analysis.diff.causes import Cause, cause_of, stretch_of, with_neighbours
from stepper.analysis.diff.judge import (
    AccumulatedError,
    Outliers,
    agreement,
    beyond_rounding,
    drift_of,
    gap_from,
    gap_of,
)
from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.locate import (
    Replacements,
    faded_fault,
    faint_fault,
    narrow_table,
    wrong_part,
)
from stepper.analysis.diff.match import Matching
from stepper.analysis.diff.search import Divergence, FaultSearch
from stepper.analysis.diff.sides import (
    Reference,
    Scales,
    align,
    behind,
    on_outputs,
    share_of_memory,
    with_feeds,
)
from stepper.analysis.diff.signatures import (
    is_random,
    left_to_chance,
    missing_inputs,
    outputs_of,
    pair_outputs,
    shared_draws,
    without_labels,
)
from stepper.analysis.diff.weights import is_same_node
from stepper.analysis.diff.windows import fault_in_parts
from stepper.analysis.report import (
    Compared,
    Gap,
    Report,
    Site,
    about,
    about_failure,
    called,
    report_error,
)
from stepper.analysis.tolerance import Limits, Signal, Tolerance
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError, StepperError
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array

# An error below this share of the tolerance is one node's rounding, and growth is counted from it.
_ROUNDING = 0.01


class ReferenceFailsError(StepperError):
    """The reference fails on its inputs, so there is nothing to compare with."""


class Comparison:
    """Compares two calls that have the same inputs. Neither is changed."""

    _matching: Matching

    def __init__(
        self,
        reference: Run,
        candidate: Run,
        limits: Limits,
        watch: Stop | None = None,
        *,
        outputs: Mapping[Tensor, Tensor] | None = None,
        scales: Scales | None = None,
        locates: bool = True,
    ) -> None:
        """`outputs` pairs the fetches, if their names will not.

        Unless it `locates`, it only says whether the outputs differ.
        """
        self._limits = limits
        self._watch = watch
        self._locates = locates
        self._fetched = pair_outputs(reference, candidate) if outputs is None else outputs
        if not self._fetched and outputs is None:
            raise StepperError("There is nothing to compare: a model has no outputs.")
        self._outputs = dict(without_labels(*pair) for pair in self._fetched.items())
        try:
            self._reference = Reference(reference, watch, scales)
        except OpError as error:
            raise ReferenceFailsError(f"The reference cannot run. {error}") from error
        self._are_recordings = all(c.closure.graph.is_recording for c in (reference, candidate))
        self._places = align(reference.closure, candidate.closure)
        self._forced: dict[Tensor, Array] = {}
        self._signal = cache(self._signal_of)
        self._candidate = self._with_the_same_draws(candidate)
        self._missing = [] if outputs is not None else missing_inputs(reference, candidate)
        self.report = self._conclude()
        self.report.missing_inputs = [tensor.name for tensor in self._missing]

    def _conclude(self) -> Report:
        report = self._judge()
        if report.paired is None:
            report.paired, report.unpaired = len(self._matching.pairs), len(self._matching.unpaired)
        return report

    def drift(self) -> list[AccumulatedError]:
        """Each paired tensor's error when the candidate runs on its own, in order."""
        return drift_of(self._matching, self._watch)

    def has_weak_output(self) -> bool:
        """Whether an output is all 0 or partly NaN, so that other inputs might show more."""
        arrays = [a for a in map(self._reference.array, self._outputs.values()) if a is not None]
        return any(not array.astype(bool).any() or (array != array).any() for array in arrays)

    # Running the candidate

    def _with_the_same_draws(self, candidate: Run) -> Run:
        """Two recordings keep their own draws: that they differ there is a finding."""
        draws = {} if self._are_recordings else shared_draws(self._reference.call, candidate)
        overrides = candidate.context.overrides
        return candidate.trial(overrides={**overrides, (): draws | overrides.get((), {})})

    def _pair(self) -> Matching:
        matching = Matching(
            self._reference, self._candidate, self._places, self._outputs, self._limits
        )
        return matching.advance(self._watch, self._forced)

    def _force(self, fault: Divergence) -> bool:
        """Pair again with the reference's value in a tensor's place. False if it is no array."""
        array = numbers(fault.expected)
        if array is None or self._matching.array(fault.ours) is None:
            return False
        self._forced[fault.ours] = array
        self._matching = self._pair()
        return True

    def _run(self, replaced: Replacements | None = None) -> Run:
        """The candidate's own run, or one in which some tensors take the values that these give."""

        def correct(frame: Frame, tensor: Tensor) -> None:
            if replaced and tensor in replaced:
                frame.substitute(tensor.node, tensor.slot, replaced[tensor]())

        call = self._candidate
        if not self._outputs.keys() <= self._fetched.keys():
            call = with_feeds(call, {}, [*call.closure.targets, *self._outputs])
        muted = call.context.muted or bool(replaced)
        trial = call.trial(muted=muted, memory_limit=share_of_memory(call))
        trial.advance(in_turn(on_outputs(correct), self._watch))
        return trial

    # The outputs

    def _judge(self) -> Report:
        try:
            # This first run also fires any effects, which the later ones reuse.
            plain = self._run()
        except OpError as error:
            self._matching = self._pair()
            search = FaultSearch(self._matching, self._watch)
            fault = search.behind_failure() if self._matching.error else None
            if fault is None:
                return report_error(error)
            report = self._blame(fault)
            report.later_failure = about_failure(error)
            return report
        self._matching = self._pair()
        gaps, outliers = self._compare_outputs(plain)
        if gaps and not self._locates:
            gap = next(iter(gaps.values()))
            return Report(False, "The outputs differ.", "mismatch", output_gap=gap)
        if gaps:
            finding = self._behind(gaps, lambda run: not self._compare_outputs(run)[0])
            if finding is None and (self._is_at_kinks(gaps) or self._only_rounds(plain, gaps)):
                return self._agreement()
            finding = self._error_growth() if finding is None else finding
            ours, finding.output_gap = next(iter(gaps.items()))
            values = self._reference.value(self._outputs[ours]), _value(plain, ours)
            finding.compared = finding.compared or Compared(gaps[ours], *values)
            return finding
        outliers = beyond_rounding(outliers, self._matching, self._reference, self._watch)
        finding = self._behind(outliers, partial(self._are_mended, outliers)) if outliers else None
        if finding is None:
            return self._agreement()
        ours, wrong = next(iter(outliers.items()))
        expected = self._reference.value(self._outputs[ours])
        difference = wrong.difference(np.shape(expected))
        finding.output_gap = gap_from(ours.name, expected, _value(plain, ours), difference)
        return finding

    def _signal_of(self, theirs: Tensor) -> Signal:
        reference = self._reference
        if reference.is_of_training(theirs):
            return Signal(reference.value(theirs), has_channels=False, has_rows=False)
        return Signal.of(theirs, reference.value)

    def _compare_outputs(self, run: Run) -> tuple[dict[Tensor, Gap], dict[Tensor, Outliers]]:
        """The outputs that are past the tolerance, and the small elements that may be."""
        gaps, outliers, matching = {}, {}, self._matching
        for ours, theirs in self._outputs.items():
            if matching.is_identical(theirs, run.root.value(ours)):
                continue
            expected, actual = self._reference.value(theirs), _value(run, ours)
            difference = self._signal(theirs).compare(actual, matching.tolerance(theirs, ours))
            # By the output's own dtype: a narrower one on one way to it must not excuse the rest.
            own = self._reference.fitted(Tolerance.of([expected, actual]), theirs)
            if difference.excess > 1:
                gaps[ours] = gap_from(ours.name, expected, actual, difference)
            elif self._reference.is_of_training(theirs):
                continue
            elif found := Outliers.of(theirs, expected, actual, self._limits.over(own)):
                outliers[ours] = found
        return gaps, outliers

    def _is_at_kinks(self, gaps: Collection[Tensor]) -> bool:
        """Whether gradients differ only because rounding took a ReLU's input across 0."""
        matching = self._matching
        are_gradients = all(self._reference.is_gradient(self._outputs[ours]) for ours in gaps)
        if not are_gradients or self._limits != Limits():
            return False
        forward = (tensor for tensor in matching.pairs if tensor not in matching.backward)
        kinks = [t for t in forward if any(traits_of(node).jumps for node in t.consumers)]
        replaced = {tensor: partial(matching.stored, tensor) for tensor in kinks}
        return bool(kinks) and not self._compare_outputs(self._run(replaced))[0]

    def _only_rounds(self, run: Run, gaps: Collection[Tensor]) -> bool:
        """Whether these outputs are only a little past the tolerance, and rounding explains it."""
        outliers = {}
        for ours in gaps:
            theirs = self._outputs[ours]
            values = self._signal(theirs), _value(run, ours), self._matching.tolerance(theirs, ours)
            if (found := Outliers.near_misses(theirs, *values, self._limits)) is None:
                return False
            outliers[ours] = found
        return not beyond_rounding(outliers, self._matching, self._reference, self._watch)

    @staticmethod
    def _are_mended(outliers: Mapping[Tensor, Outliers], run: Run) -> bool:
        return all(each.are_mended_in(_value(run, ours)) for ours, each in outliers.items())

    def _agreement(self) -> Report:
        reference, compared = self._reference, set(self._fetched.values())
        if lacking := [t for t in outputs_of(reference.call) if t not in compared]:
            summary = f"The candidate has no output to set beside {lacking[0].name}."
            return Report(False, summary, "mismatch", reference=about(lacking[0].node))
        report = agreement("The models", reference.run, self._outputs.values())
        extra = (t for t in outputs_of(self._candidate) if t not in self._fetched)
        report.extra_outputs = [tensor.name for tensor in extra]
        return report

    # The fault

    def _behind(self, wrong: Collection[Tensor], is_right: Callable[[Run], bool]) -> Report | None:
        """The report on the node that is wrong, if one is. `is_right` judges a run's outputs."""
        reference, candidate = self._reference, self._candidate
        if not self._are_recordings:
            return self._find(is_right)
        table = narrow_table(self._matching, wrong)
        if table is not None and table.is_certain:
            return table.report
        outputs = {ours: self._outputs[ours] for ours in wrong}
        report = fault_in_parts(reference, candidate, outputs, self._limits, self._watch)
        report = self._find(is_right) if report is None else report
        return table.report if report is None and table is not None else report

    def _find(self, is_right: Callable[[Run], bool]) -> Report | None:
        def is_mended_by(replaced: Replacements) -> bool:
            with suppress(OpError):
                return is_right(self._run(replaced))
            return False

        while (matching := self._matching).error is None and (
            wrong := {ours: t for ours, t in self._outputs.items() if ours in matching.unpaired}
        ):
            # Where the forward pass is wrong, the gradients have nothing to add.
            wrong = {
                ours: t for ours, t in wrong.items() if not matching.is_backward(ours)
            } or wrong
            found = FaultSearch(matching, self._watch).behind_outputs(wrong)
            position = matching.closure.position
            earlier = (t for t in matching.unpaired if position[t.node] < position[found.ours.node])
            found = faded_fault(matching, is_mended_by, earlier) or found
            # The same node only magnifies the rounding of its inputs, unless it overflows.
            is_same = is_same_node(matching, found.ours.node, found.theirs.node)
            if not (is_same and matching.backend.all_finite(matching.stored(found.ours))):
                return self._blame(found)
            # It may hide a fault further on, so the search goes on from the reference's value.
            if found.ours in self._forced or not self._force(found):
                return None
        if matching.error is not None:
            return report_error(matching.error)
        if (fault := faint_fault(matching, is_mended_by, self._watch)) is not None:
            return self._blame(fault)
        # The search took a pair back.
        self._matching = self._pair()
        return None

    def _error_growth(self) -> Report:
        worst = max(self.drift(), key=lambda drift: drift.after / max(drift.before, _ROUNDING))
        node = worst.tensor.node
        summary = (
            "No single node is wrong, but the outputs differ. "
            f"The error grows most at node {called(node)}."
        )
        report = Report.at(Site((), node), "mismatch", summary, worst.tensor)
        report.reference = about(worst.theirs.node)
        report.cause = (
            f"the error goes from {worst.before:.2g} to {worst.after:.2g} times the tolerance"
        )
        return report

    def _blame(self, fault: Divergence) -> Report:
        cause = cause_of(self._matching, fault)
        drawing = [[*filter(is_random, nodes)] for nodes in (fault.nodes, fault.counterparts)]
        if cause is None and all(drawing) and not self._are_recordings:
            return left_to_chance(drawing[0][0])
        if not (cause and cause.is_pinned) and (lost := self._lost_input(fault)):
            text = f"the reference uses its input {lost.name} here, which the candidate lacks"
            report = self._report(fault, stretch_of(fault)._replace(text=text))
        elif cause is None and (part := wrong_part(self._matching, fault)):
            text = f"it is unlike the same step inside {part.theirs.node.name}"
            report = self._report(part, Cause(part.ours.node, part.theirs.node, text))
        else:
            report = self._report(fault, cause or stretch_of(fault))
        if (inner := self._inside_bodies(fault)) is not None:
            # A trip count or a direction that differs shows within the passes only by its effects.
            report = report if cause and cause.is_about_passes else inner
        # With the fault put right, the tensors after it pair too, which the plot needs.
        self._force(fault)
        return report

    def _lost_input(self, fault: Divergence) -> Tensor | None:
        """A missing input that the reference's stretch takes by no tensor that both models have."""
        unshared = (
            self._reference.closure.tensors - self._matching.found if self._missing else set()
        )
        taken = behind([fault.theirs], unshared)
        return next((tensor for tensor in self._missing if tensor in taken), None)

    def _report(self, fault: Divergence, cause: Cause) -> Report:
        tensor = fault.ours if cause.node is fault.ours.node else None
        report = Report.parting(cause.node, cause.counterpart, cause.text, tensor)
        report.weight = cause.weight
        nodes = with_neighbours(self._matching, fault)
        if not cause.is_pinned and max(len(nodes), len(fault.counterparts)) > 1:
            report.stretch = [*dict.fromkeys(node.name for node in nodes)]
            report.reference_stretch = [*dict.fromkeys(node.name for node in fault.counterparts)]
        actual = self._matching.value(fault.ours)
        tolerance = self._matching.tolerance(fault.theirs, fault.ours)
        report.local_gap = gap_of(fault.ours.name, fault.expected, actual, tolerance)
        report.compared = Compared(report.local_gap, fault.expected, actual)
        return report

    def _inside_bodies(self, fault: Divergence) -> Report | None:
        """The fault within the passes, if either stretch has a loop, a branch or a call."""
        if not (fault.counterparts and any(n.bodies for n in (*fault.nodes, *fault.counterparts))):
            return None
        try:
            theirs = Unrolled(self._reference, fault.counterparts, [fault.theirs], self._watch)
            ours = Unrolled(self._matching, fault.nodes, [fault.ours], self._watch)
            report = Comparison(theirs.call, ours.call, self._limits, self._watch).report
        except StepperError:
            return None
        if report.site is None or report.local_gap is None:
            return None
        report.site = ours.original(report.site)
        report.frames = report.site.frames
        return report


def _value(run: Run, tensor: Tensor) -> Value:
    return run.backend.to_numpy(run.root.value(tensor))
