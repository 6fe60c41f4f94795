"""Runs the four stages, match, locate, judge and word, on two calls that have the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import numpy as np

from stepper.analysis.diff.bodies import Unrolled
from stepper.analysis.diff.causes import (
    cause_of,
    report_of,
    report_of_error_growth,
    report_of_narrow_positions,
    unshared_draw,
)
from stepper.analysis.diff.judge import (
    AccumulatedError,
    Outliers,
    accumulated_errors,
    agreement,
    beyond_rounding,
    compare_outputs,
    gap_from,
    is_rounding,
    sample_alike,
    samplers_of,
    value_in,
)
from stepper.analysis.diff.locate import locate, narrow_positions, only_magnifies_rounding
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.search import Divergence, FaultSearch
from stepper.analysis.diff.sides import Reference, Replacements, TrainingScales, fetching, run_with
from stepper.analysis.diff.signatures import (
    fixed_axes,
    left_to_chance,
    missing_inputs,
    outputs_of,
    pair_outputs,
    shared_draws,
    without_labels,
)
from stepper.analysis.diff.windows import fault_on_other_shapes
from stepper.analysis.report import (
    Compared,
    Gap,
    Report,
    about,
    about_failure,
    called,
    report_error,
)
from stepper.analysis.tolerance import Limits
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError
from stepper.graph import Tensor


class ReferenceFailsError(StepperError):
    """The reference fails on its inputs, so there is nothing to compare with."""


class Comparison:
    """Compares two calls that have the same inputs, and leaves the verdict in `report`.

    Neither call is changed.
    """

    #: The latest matching. Once a fault is found, it is one that goes on past the fault.
    _matching: Matching

    def __init__(
        self,
        reference: Run,
        candidate: Run,
        limits: Limits,
        watch: Stop | None = None,
        *,
        outputs: Mapping[Tensor, Tensor] | None = None,
        scales: TrainingScales | None = None,
        locates: bool = True,
    ) -> None:
        """`outputs` gives the reference's fetch for each of the candidate's, if names will not.

        With `locates=False`, the report only says whether the outputs differ.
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
        self._candidate = self._with_the_same_draws(candidate)
        self.report = self._conclude()
        if outputs is None:
            self.report.missing_inputs = [t.name for t in missing_inputs(reference, candidate)]
        if outputs is None and self.report.ok:
            self.report.fixed_axes = fixed_axes(reference.closure.graph, candidate.closure.graph)

    def drift(self) -> list[AccumulatedError]:
        """Each matched tensor's error when the candidate runs on its own, in order."""
        return accumulated_errors(self._matching)

    def has_weak_output(self) -> bool:
        """Whether an output is all 0 or partly NaN, so that other inputs might show more."""
        arrays = [a for a in map(self._reference.array, self._outputs.values()) if a is not None]
        return any(not array.astype(bool).any() or (array != array).any() for array in arrays)

    def _with_the_same_draws(self, candidate: Run) -> Run:
        """Give the candidate the reference's random numbers. Two recordings keep their own."""
        draws = {} if self._are_recordings else shared_draws(self._reference.call, candidate)
        overrides = candidate.context.overrides
        return candidate.trial(overrides={**overrides, (): draws | overrides.get((), {})})

    def _run(self) -> Run:
        """The candidate's own run. It comes first, and fires any effects for later runs to use."""
        return run_with(self._candidate, self._outputs, {}, self._watch)

    def _conclude(self) -> Report:
        plain: Run | OpError
        try:
            plain = self._run()
        except OpError as error:
            plain = error
        self._matching = Matching(
            self._reference, self._candidate, self._outputs, self._limits, self._watch
        )
        if isinstance(plain, OpError):
            report = self._on_failure(plain)
        else:
            gaps, outliers = compare_outputs(self._matching, plain)
            report = self._on_gaps(plain, gaps) if gaps else self._on_outliers(plain, outliers)
        if report.ok and (sampled := self._on_samples()) is not None:
            report = sampled
        if report.paired is None:
            report.paired = len(self._matching.matches)
            report.unpaired = len(self._matching.unmatched)
        return report

    # What the candidate's own run can end in

    def _on_failure(self, error: OpError) -> Report:
        """A node of the candidate fails, perhaps because an earlier one is wrong."""
        fault = FaultSearch(self._matching).behind_failure() if self._matching.error else None
        if fault is None:
            return report_error(error)
        report = self._word(fault)
        report.later_failure = about_failure(error)
        return report

    def _on_gaps(self, plain: Run, gaps: Mapping[Tensor, Gap]) -> Report:
        """Some outputs are past the tolerance. That is a finding, unless it is all rounding."""
        ours, gap = next(iter(gaps.items()))
        if not self._locates:
            return Report(False, "The outputs differ.", "mismatch", output_gap=gap)
        finding = self._find(gaps, lambda run: not compare_outputs(self._matching, run)[0])
        if finding is None:
            if is_rounding(self._matching, plain, gaps):
                return self._agreement()
            finding = report_of_error_growth(self._matching)
        values = self._reference.value(self._outputs[ours]), value_in(plain, ours)
        finding.output_gap, finding.compared = gap, finding.compared or Compared(gap, *values)
        return finding

    def _on_outliers(self, plain: Run, outliers: Mapping[Tensor, Outliers]) -> Report:
        """At most some small elements are off. That is a finding only if a node is wrong."""
        wrong = beyond_rounding(outliers, self._matching, self._reference, self._watch)

        def is_right(run: Run) -> bool:
            return all(each.are_fixed_in(value_in(run, ours)) for ours, each in wrong.items())

        finding = self._find(wrong, is_right) if wrong else None
        if finding is None:
            return self._agreement()
        ours, elements = next(iter(wrong.items()))
        expected = self._reference.value(self._outputs[ours])
        difference = elements.difference(np.shape(expected))
        finding.output_gap = gap_from(ours.name, expected, value_in(plain, ours), difference)
        return finding

    def _on_samples(self) -> Report | None:
        """The outputs agree, but samples can by chance. So what they are drawn from must too."""
        ours, theirs = samplers_of(self._matching), samplers_of(self._reference)
        if len(ours) != len(theirs):
            extra = [*max(ours, theirs, key=len)][-1]
            return Report.cannot_tell(
                f"node {called(extra)} draws a sample, and the other side has no such step, so "
                "the outputs may agree by chance. Return the probabilities instead."
            )
        for node, other in zip(ours, theirs, strict=True):
            inputs = Match(ours[node], theirs[other])
            if sample_alike(self._matching, node, other, inputs):
                continue
            report = Comparison(
                fetching(self._reference.call, [inputs.theirs], {}),
                fetching(self._candidate, [inputs.ours], {}),
                self._limits,
                self._watch,
                outputs={inputs.ours: inputs.theirs},
                locates=self._locates,
            ).report
            if report.status == 1:
                report.summary += (
                    f"\nThe outputs agree by chance: node {called(node)} samples from another "
                    "distribution."
                )
                return report
        return None

    def _agreement(self) -> Report:
        """The report for outputs that agree, unless the candidate lacks one."""
        reference, compared = self._reference, set(self._fetched.values())
        if lacking := [t for t in outputs_of(reference.call) if t not in compared]:
            summary = f"The candidate has no output to set beside {lacking[0].name}."
            return Report(False, summary, "mismatch", reference=about(lacking[0].node))
        report = agreement("The models", reference.run, self._outputs.values())
        extra = (t for t in outputs_of(self._candidate) if t not in self._fetched)
        report.extra_outputs = [tensor.name for tensor in extra]
        return report

    # The wrong node

    def _find(self, wrong: Collection[Tensor], is_right: Callable[[Run], bool]) -> Report | None:
        """The report on the node that makes these outputs wrong, or None if no node does.

        `is_right` says whether another run of the candidate has them right.
        """
        if not self._are_recordings:
            return self._locate(is_right)
        positions = narrow_positions(self._matching, wrong)
        narrow = positions and report_of_narrow_positions(self._matching, positions)
        if positions and positions.is_certain:
            return narrow
        report = fault_on_other_shapes(self._matching, wrong)
        report = self._locate(is_right) if report is None else report
        return narrow if report is None else report

    def _locate(self, is_right: Callable[[Run], bool]) -> Report | None:
        def is_fixed_by(replaced: Replacements) -> bool:
            with suppress(OpError):
                return is_right(self._matching.rerun(replaced))
            return False

        while self._matching.error is None:
            if (fault := locate(self._matching, is_fixed_by)) is None:
                return None
            if not only_magnifies_rounding(fault):
                return self._word(fault)
            # It may hide a fault further on, so the search goes on from the reference's value.
            is_new = fault.ours not in self._matching.forced
            if not is_new or (later := fault.matching.continued_from(fault.match)) is None:
                return None
            self._matching = later
        return report_error(self._matching.error)

    def _word(self, fault: Divergence) -> Report:
        cause = cause_of(fault)
        if not self._are_recordings and (drawing := unshared_draw(fault, cause)) is not None:
            return left_to_chance(drawing)
        # A trip count or a direction that differs shows within the passes only by its effects.
        inner = None if cause and cause.is_loop_setting else self._inside_bodies(fault)
        report = report_of(fault, cause) if inner is None else inner
        # With the fault put right, the tensors after it match too, which the plot needs.
        self._matching = fault.matching.continued_from(fault.match) or fault.matching
        return report

    def _inside_bodies(self, fault: Divergence) -> Report | None:
        """If either side of a fault has a loop, a branch or a call, compare those unrolled."""
        if not (fault.counterparts and any(n.bodies for n in (*fault.nodes, *fault.counterparts))):
            return None
        try:
            theirs = Unrolled(self._reference, fault.counterparts, [fault.theirs], self._watch)
            ours = Unrolled(fault.matching, fault.nodes, [fault.ours], self._watch)
            report = Comparison(theirs.call, ours.call, self._limits, self._watch).report
        except StepperError:
            return None
        if report.site is None or report.local_gap is None:
            return None
        report.site = ours.original(report.site)
        report.frames = report.site.frames
        return report
