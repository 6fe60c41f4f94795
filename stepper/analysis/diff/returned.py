"""Compares what two recorded functions returned besides tensors: numbers, arrays and text.

Python made these, so no node stands for them and no replay changes them.
"""

from __future__ import annotations

from stepper.analysis.diff.gaps import gap_from
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Limits, Tolerance, compare
from stepper.graph import Graph


def wrong_return(reference: Graph, candidate: Graph, limits: Limits) -> Report | None:
    """The finding that two calls whose tensors agree return something else under one key."""
    # Python's floats are wide, but no more precise than the tensors that they were read from.
    dtypes = {t.dtype for graph in (reference, candidate) for t in graph.tensors.values()}
    inherited = [Tolerance.of_dtype(dtype) for dtype in dtypes if dtype is not None]
    for key, expected in reference.returned.items():
        if (actual := candidate.returned.get(key)) is None:
            continue
        tolerance = limits.over(max([Tolerance.of([expected, actual]), *inherited]))
        if (difference := compare(expected, actual, tolerance)).excess > 1:
            gap = gap_from(key, expected, actual, difference)
            report = Report(False, "The functions return other values.", "mismatch", output_gap=gap)
            report.cause = "their tensors agree, so look at what Python or numpy makes of those"
            return report
    return None
