"""Compares what two recorded functions returned besides their outputs.

Python made the numbers, arrays and text, so no node stands for them and no replay changes them.
"""

from __future__ import annotations

from dataclasses import replace

from stepper.analysis.diff.gaps import gap_from
from stepper.analysis.report import Report
from stepper.analysis.tolerance import EXACT, Limits, Tolerance, compare
from stepper.graph import Graph, Tensor
from stepper.text import abridged


def narrowest_tolerance(*graphs: Graph) -> Tolerance:
    """Python's floats are wide, but no more precise than the tensors that they were read from."""
    dtypes = {tensor.dtype for graph in graphs for tensor in graph.tensors.values()}
    return max((Tolerance.of_dtype(d) for d in dtypes if d is not None), default=EXACT)


def attributes_of(graph: Graph) -> dict[str, Tensor]:
    """The tensors within the objects that a recorded call returned, by their paths."""
    aliases = graph.output_aliases.items() if graph.is_recording else ()
    return {path: tensor for path, tensor in aliases if tensor not in graph.outputs}


def unless_unseen(report: Report, reference: Graph, candidate: Graph) -> Report:
    """The report, or "cannot tell" if it is agreement and something returned was not compared."""
    if report.status == 1:
        return report
    graphs = reference, candidate
    opaque = [*dict.fromkeys(path for graph in graphs for path in graph.opaque)]
    if not (report.extra_outputs or all(graph.is_recording or graph.opaque for graph in graphs)):
        # A model file has only tensors, and leaves out an object such as a cache on purpose.
        report.uncompared += [*attributes_of(reference), *attributes_of(candidate), *opaque]
        return report
    theirs, ours = (attributes_of(graph) | graph.returned for graph in graphs)
    if opaque:
        report.opaque, reason = opaque, f"stepper cannot look into {abridged(opaque)}."
    elif lacking := [path for path in theirs if path not in ours]:
        reason = f"nothing that the candidate returns pairs with {abridged(lacking)}."
    else:
        return report
    summary = f"Cannot tell: {reason} Return the tensors to compare. {report.summary}"
    return replace(report, ok=False, kind="cannot_tell", summary=summary) if report.ok else report


def wrong_return(reference: Graph, candidate: Graph, limits: Limits) -> Report | None:
    """The finding that two calls whose tensors agree return something else under one key."""
    inherited = narrowest_tolerance(reference, candidate)
    for key, expected in reference.returned.items():
        if (actual := candidate.returned.get(key)) is None:
            continue
        tolerance = limits.over(max(Tolerance.of([expected, actual]), inherited))
        if (difference := compare(expected, actual, tolerance)).excess > 1:
            gap = gap_from(key, expected, actual, difference)
            report = Report(False, "The functions return other values.", "mismatch", output_gap=gap)
            report.cause = "their tensors agree, so look at what Python or numpy makes of those"
            return report
    return None
