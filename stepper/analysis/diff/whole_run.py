"""Compares one model's stepped outputs with those of its framework's own optimised run."""

from __future__ import annotations

import numpy as np

from stepper.analysis.diff.evidence import agreement
from stepper.analysis.diff.gaps import gap_from
from stepper.analysis.diff.rounding import Outliers, beyond_rounding
from stepper.analysis.diff.sides import Side
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report, Site, called, report_error
from stepper.analysis.tolerance import Limits, compare
from stepper.engine.frame import Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError


def against_whole_run(run: Run, limits: Limits, watch: Stop | None = None) -> Report:
    """Whether stepping a model gives what the framework gives when it runs the model whole."""
    backend, side = run.backend, Side(run, muted=True)
    precision = side.precision
    outputs, stepped = backend.graph.outputs, run.trial()
    try:
        stepped.advance(in_turn(precision.note, watch))
    except OpError as error:
        return report_error(error)
    with np.errstate(all="ignore"):
        whole = backend.run_whole(run.context.feeds)
    for tensor, stored in zip(outputs, whole, strict=True):
        tolerance, own = limits.over(precision[tensor]), stepped.root.value(tensor)
        if backend.largest_difference(stored, own) <= tolerance.atol:
            continue
        expected, actual = backend.to_numpy(stored), backend.to_numpy(own)
        difference = compare(expected, actual, tolerance)
        if difference.excess <= 1:
            small = Outliers.of(None, expected, actual, tolerance)
            if small is None or not beyond_rounding({tensor: small}, side, None, watch):
                continue
            difference = small.difference(np.shape(expected))
        # A NaN or Inf that only stepping makes shows where fusing changes the arithmetic.
        origin = check(run, watch=watch)
        site = origin.site or Site((), tensor.node)
        summary = (
            f"Stepping and the whole optimised run differ, from node {called(site.node)} or before."
        )
        report = Report.at(site, "mismatch", summary, None if origin.site else tensor)
        report.cause = origin.cause and f"node by node, {origin.cause}"
        report.draws_random = not all(state.is_variable for state in run.closure.states) or None
        report.whole_run_gap = gap_from(tensor.name, expected, actual, difference)
        return report
    return agreement("Stepping and the whole optimised run", stepped, outputs)
