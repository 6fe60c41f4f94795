"""Compares a quantised model with its reference, from their two calls to the report.

1. Run both models. The verdict is on the signal-to-noise ratio of the outputs (`noise`).
2. Cut the candidate into `segments` that end in tensors which the reference has too (`match`).
   A segment is faulty if it is further off than rounding can take it, and `causes` says why.
   Loops and branches are unrolled for this (`bodies`).
3. Group the segments into `layers`, and rank those by what they cost the outputs.
4. If the outputs are too noisy, find the layers to leave in float.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from stepper.analysis.diff.comparison import Comparison
from stepper.analysis.diff.judge import AccumulatedError
from stepper.analysis.quantisation.bodies import UnrolledModels
from stepper.analysis.quantisation.causes import fault_cause, misread_codes, rounding_cause
from stepper.analysis.quantisation.codes import Codes, is_quantised
from stepper.analysis.quantisation.layers import Layers, RankedLayer, layers_to_keep, rank
from stepper.analysis.quantisation.match import Segments, with_faults_matched
from stepper.analysis.quantisation.noise import ExpectedOutput, ExpectedOutputs
from stepper.analysis.quantisation.segments import Segment
from stepper.analysis.report import Report, Site, about, called, report_error
from stepper.analysis.report.quantisation import LayerFault, LayerNoise, OutputNoise, decibels
from stepper.analysis.tolerance import Limits, Signal
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError
from stepper.text import abridged
from stepper.values.dtypes import is_float

DEFAULT_MIN_SNR = 20.0
# A fault is the finding, whatever the threshold, if it makes a tenth of the outputs' noise.
_A_TENTH_DB = 10.0
_CLIPPED_SHARE = 0.1
_PARTING = "The models part at node {}."
_Row = TypeVar("_Row", LayerFault, LayerNoise)


def compare_models(
    reference: Run,
    candidate: Run,
    limits: Limits,
    watch: Stop | None = None,
    min_snr: float | None = None,
) -> Comparison:
    """Compare two calls: by signal-to-noise ratio if one is quantised, and else by tolerance.

    A tolerance in `limits` is used in either case. `min_snr` is the least ratio that passes, in dB.
    """
    if limits == Limits() and (is_quantised(candidate) or is_quantised(reference)):
        threshold = DEFAULT_MIN_SNR if min_snr is None else min_snr
        return QuantisedComparison(reference, candidate, threshold, watch)
    comparison = Comparison(reference, candidate, limits, watch)
    comparison.report.min_snr = min_snr
    return comparison


def check_min_snr(min_snr: float | None, limits: Limits, *, has_two_models: bool) -> None:
    """Raise a `StepperError` if the user's least signal-to-noise ratio cannot be used."""
    if min_snr is None:
        return
    if not math.isfinite(min_snr):
        raise StepperError(
            f"The least signal-to-noise ratio must be a number of dB, not {min_snr}."
        )
    if limits != Limits():
        raise StepperError("Give either a least signal-to-noise ratio or tolerances, not both.")
    if not has_two_models:
        raise StepperError("A least signal-to-noise ratio needs two models.")


def is_from_clipping(report: Report) -> bool:
    """Whether a failed comparison may only be due to inputs outside the calibrated ranges."""
    if report.ok or report.min_snr is None or report.snr_db is None:
        return False
    clipping = [row for row in report.ranking if row["clipped_share"] > _CLIPPED_SHARE]
    others = [row["output_db"] for row in report.ranking if row not in clipping]
    is_fault = any(fault["node"] == report.node for fault in report.faults)
    return bool(clipping) and not is_fault and min(others, default=math.inf) >= report.min_snr


class QuantisedComparison(Comparison):
    """Compares two calls that have the same inputs, of which one or both are quantised."""

    def __init__(self, reference: Run, candidate: Run, min_snr: float, watch: Stop | None) -> None:
        self._min_snr = min_snr
        super().__init__(reference, candidate, Limits(), watch)

    def drift(self) -> list[AccumulatedError]:
        """How the error grows from node to node. It is empty if only noise was measured."""
        return [] if self.report.paired is None else super().drift()

    def _conclude(self) -> Report:
        reference = self._reference
        self._codes, their_codes = Codes(self._candidate), Codes(reference.call)
        try:
            # This first run also fires any effects, which the later ones reuse.
            plain = self._run()
        except OpError as error:
            return report_error(error)
        value_of = partial(their_codes.real_value, reference.run.root)
        expected = {
            ours: ExpectedOutput(Signal.of(theirs, value_of))
            for ours, theirs in self._outputs.items()
        }
        self._expected, self._wanted = ExpectedOutputs(expected, self._codes), [*expected.values()]
        actual = {ours: self._codes.real_value(plain.root, ours) for ours in expected}
        self._figures = {t: output.figures(t.name, actual[t]) for t, output in expected.items()}
        self._snr_db = self._expected.snr_db(actual)

        verdict = self._agreement()
        if verdict.status == 1 or (verdict.status == 2 and self._snr_db >= self._min_snr):
            return verdict
        if with_nans := [t.name for t, o in expected.items() if o.has_nan_unlike(actual[t])]:
            return Report.cannot_tell(
                f"the reference gives NaN in {abridged(with_nans)}, which no code can stand for. "
                "`stepper check` finds where it starts."
            )
        if not their_codes:
            return self._by_layers(verdict)
        return self._both_quantised(verdict, their_codes) if self._codes else self._swapped(verdict)

    def _with_figures(self, report: Report) -> Report:
        worst: OutputNoise = min(
            (self._figures[tensor] for tensor in self._expected.judged), key=lambda f: f["snr_db"]
        )
        report.snr_db, report.min_snr = self._snr_db, self._min_snr
        report.cosine, report.top1 = worst.get("cosine"), worst.get("top1")
        report.outputs, report.quantised = [*self._figures.values()], "candidate"
        return report

    def _by_threshold(self, agreement: Report) -> Report:
        """The verdict by the outputs' signal-to-noise ratio, for a model with no faulty layer."""
        ratio, least = decibels(self._snr_db), f"{self._min_snr:g} dB"
        if self._snr_db < self._min_snr:
            summary = f"Quantisation costs too much: the outputs are at {ratio} dB, below {least}."
            return self._with_figures(Report(False, summary, "mismatch"))
        how = "exactly" if ratio == "exact" else f"at {ratio} dB, where {least} is asked"
        return self._with_figures(replace(agreement, summary=f"{agreement.summary[:-1]}, {how}."))

    # A float reference

    def _by_layers(self, agreement: Report) -> Report:
        """The report if only the candidate is quantised: its first fault, or its worst layers."""
        sides = self._reference, self._candidate, self._codes, self._outputs
        layers = self._layers(Segments(*sides, {}, lambda ours, theirs: True))
        ranked = rank(layers, layers.of_segment.values(), self._expected, self._watch)
        faults, culprit = self._faults(layers, ranked)
        finding = None if culprit is None else _parting(layers, culprit, faults.pop(culprit))
        others, unseen = [*faults.values()], None
        if self._codes.quantised_bodies:
            try:
                inner, within = self._in_bodies()
            except StepperError as error:
                unseen = error
            else:
                finding, others = finding if inner is None else inner, [*within, *others]
        if finding is not None:
            report = self._with_figures(finding)
        else:
            report = self._by_threshold(agreement)
            if not report.ok and ranked:
                report = self._with_remedy(report, layers, ranked)
            elif report.ok and unseen is not None:
                node = called(self._codes.quantised_bodies[0])
                reason = f"a fault within {node} might pass for rounding. {unseen}"
                report = self._with_figures(Report.cannot_tell(reason))
        report.faults = _one_for_each_node([*report.faults, *others])
        report.ranking = _one_for_each_node([each.row for each in ranked])
        return report

    def _layers(self, segments: Segments) -> Layers:
        segments = with_faults_matched(segments.advance(self._watch), self._watch)
        for segment in segments.ending_in.values():
            segment.is_explained &= not misread_codes(segments, segment)
        return Layers(segments)

    def _faults(
        self, layers: Layers, ranked: Sequence[RankedLayer]
    ) -> tuple[dict[Segment, LayerFault], Segment | None]:
        """The faults among these layers, in the order that they run, and the first that matters."""
        segments = layers.segments
        faults = {
            each.layer.segment: _fault(layers, each)
            for each in sorted(ranked, key=lambda e: segments.closure.position[e.layer.end.node])
            if not each.layer.segment.is_explained
        }
        return faults, next((s for s, f in faults.items() if self._matters(segments, s, f)), None)

    def _in_bodies(self) -> tuple[Report | None, list[LayerFault]]:
        """The report on the first fault inside a loop or branch that matters, and the others."""
        flat = UnrolledModels(self._reference.call, self._candidate, self._outputs, self._watch)
        layers = self._layers(flat.segments())
        outputs = ExpectedOutputs(dict(zip(flat.outputs, self._wanted, strict=True)), flat.codes)
        faults, culprit = self._faults(layers, [*flat.faulty(layers, outputs, self._watch)])
        for segment, fault in faults.items():
            fault["node"] = flat.site_of(segment.core).node.name
        finding = None
        if culprit is not None:
            site, theirs = flat.site_of(culprit.core), layers.their_core(culprit)
            found = _parting(layers, culprit, faults.pop(culprit))
            finding = Report.at(site, "mismatch", _PARTING.format(called(site.node)))
            finding.cause, finding.faults = found.cause, found.faults
            finding.reference = about(flat.their_original(theirs))
        return finding, [*faults.values()]

    def _matters(self, segments: Segments, segment: Segment, fault: LayerFault) -> bool:
        """Whether a fault is the verdict, or is too slight and is only listed."""
        if fault["output_db"] < self._min_snr or not is_float(segments.real(segment.end).dtype):
            return True
        # Integer kernels overflow on some processors. That is noise, and no fault of the model's.
        may_be_the_kernel = segment.takes_codes and segment.weights and "cause" not in fault
        return not may_be_the_kernel and fault["output_db"] <= self._snr_db + _A_TENTH_DB

    def _with_remedy(
        self, verdict: Report, layers: Layers, ranked: Sequence[RankedLayer]
    ) -> Report:
        """Add the noisiest layer to a verdict, and the layers to leave in float to mend it."""
        report = self._with_figures(_at(layers, ranked[0].layer.segment, "Worst is node {}."))
        report.summary = f"{verdict.summary}\n{report.summary}"
        if ranked[0].layer.segment.is_explained:
            report.cause = rounding_cause(layers.segments, ranked[0])
        worst_first = [each.layer for each in ranked]
        found = layers_to_keep(layers, worst_first, self._expected, self._min_snr, self._watch)
        if found is not None:
            kept, report.kept_snr_db = found
            names = (name for layer in kept for name in layers.names_to_exclude(layer.segment))
            report.keep = [*dict.fromkeys(names)]
        return report

    # A quantised reference

    def _swapped(self, agreement: Report) -> Report:
        """The report if only the reference is quantised, from comparing the other way round."""
        calls = self._candidate, self._reference.call
        report = QuantisedComparison(*calls, self._min_snr, self._watch).report
        if not report.outputs:
            report = self._by_threshold(agreement)
        # The prompt opens on the candidate, which does not have the node.
        report.quantised, report.site = "reference", None
        return report

    def _both_quantised(self, agreement: Report, their_codes: Codes) -> Report:
        """The report if both are quantised. Only a difference at a float node counts as a fault."""
        exact = super()._conclude()
        if exact.ok:
            return exact
        report = self._by_threshold(agreement)
        if exact.site is not None and exact.reference is not None:
            theirs = self._reference.closure.graph.nodes.get(exact.reference["node"])
            is_rounding = self._codes.involves(exact.site.outermost) or their_codes.involves(theirs)
            if exact.local_gap is not None and not is_rounding:
                report = self._with_figures(replace(exact, output_gap=None))
            elif not report.ok:
                place = f"They first differ at node {called(exact.site.node)}."
                summary = f"{report.summary}\n{place}"
                report = self._with_figures(Report.at(exact.site, "mismatch", summary))
                report.reference = exact.reference
        report.quantised = "both"
        return report


def _parting(layers: Layers, segment: Segment, fault: LayerFault) -> Report:
    """The report that names a faulty segment as where the models begin to differ."""
    report = _at(layers, segment, _PARTING)
    report.cause, report.faults = fault.get("cause"), [fault]
    if report.cause is None and report.stretch:
        report.cause = f"the fault is in one of these nodes: {abridged(report.stretch)}"
    return report


def _at(layers: Layers, segment: Segment, summary: str) -> Report:
    core = segment.core
    report = Report.at(Site((), core), "mismatch", summary.format(called(core)))
    report.reference = about(layers.their_core(segment))
    if not segment.is_explained and len(segment.parts) > 1:
        report.stretch = [node.name for node in segment.parts]
        report.reference_stretch = [node.name for node in layers.segments.their_nodes(segment)]
    return report


def _one_for_each_node(rows: Sequence[_Row]) -> list[_Row]:
    """Each node's first row. One with several outputs, such as an LSTM, is measured at each."""
    first: dict[str, _Row] = {}
    for row in rows:
        first.setdefault(row["node"], row)
    return list(first.values())


def _fault(layers: Layers, ranked: RankedLayer) -> LayerFault:
    segment, row = ranked.layer.segment, ranked.row
    fault = LayerFault(node=row["node"], local_db=row["local_db"], output_db=row["output_db"])
    if cause := fault_cause(layers, segment):
        fault["cause"] = cause
    return fault
