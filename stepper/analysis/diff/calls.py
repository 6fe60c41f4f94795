"""Where `diff` begins, for two calls that may have been given different inputs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from stepper.analysis.diff.comparison import Comparison
from stepper.analysis.diff.recordings import compare_recordings, is_whole_recording
from stepper.analysis.diff.returned import unless_unseen
from stepper.analysis.diff.signatures import differing_inputs, share_inputs
from stepper.analysis.report import Report, Site, about
from stepper.analysis.tolerance import Limits
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.errors import StepperError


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
        return unless_unseen(compare_recordings(reference, candidate, limits, watch), *graphs)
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
    return unless_unseen(report, *graphs) if is_whole else report
