"""Says what can be said of wrong gradients when one run adds them up over micro-batches.

No step of such a backward pass has the other run's values, so no node can be proved wrong.
"""

from __future__ import annotations

import math

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.parts import count_parts
from stepper.analysis.diff.starts import Beside, Starts
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance
from stepper.values.dtypes import widened


def wrong_accumulation(starts: Starts, gradients: list[Beside]) -> Report | None:
    """The finding on gradients that differ, if the two runs work on batches of other sizes."""
    closures = starts.reference.closure, starts.candidate.closure
    if not (count_parts(*closures) or count_parts(*closures[::-1])):
        return None
    if (factor := _common_factor(starts, gradients)) is not None:
        report = Report(False, f"Every gradient is {factor:.4g} times the reference's.", "mismatch")
        report.cause = "the runs split the batch differently, so see what each loss is divided by"
    else:
        report = Report(False, "The gradients differ.", "mismatch")
        report.cause = (
            "the runs split the batch differently, so no node can be named. Compare them on one "
            "micro-batch. If they then agree, look at the losses' weights, or at a batch norm"
        )
    return report


def _common_factor(starts: Starts, gradients: list[Beside]) -> float | None:
    """The number that turns all of the reference's gradients into the candidate's, if one does."""
    theirs = ours = both = rtol = 0.0
    for values in (starts.values(each.ends) for each in gradients if each.ends):
        expected, actual = map(numbers, values)
        if expected is None or actual is None or expected.shape != actual.shape:
            return None
        rtol = max(rtol, Tolerance.of(values).rtol)
        expected, actual = (widened(each).real.astype(float) for each in (expected, actual))
        theirs += float(np.vdot(expected, expected))
        ours += float(np.vdot(actual, actual))
        both += float(np.vdot(expected, actual))
    if not (theirs and ours and math.isfinite(theirs * ours)):
        return None
    factor, squared_sine = both / theirs, 1 - both**2 / (theirs * ours)
    return factor if squared_sine <= max(rtol**2, 1e-12) and abs(factor - 1) > rtol else None
