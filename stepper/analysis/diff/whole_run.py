"""Compares one model's stepped outputs with those of a run of the whole model.

That is its framework's own optimised run, unless a `runner` is given.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepper.analysis.diff.alignment import is_weight
from stepper.analysis.diff.cuts import CutSearch
from stepper.analysis.diff.draws import draws_of, is_random, left_to_chance
from stepper.analysis.diff.evidence import agreement
from stepper.analysis.diff.gaps import gap_from
from stepper.analysis.diff.sides import Side, with_feeds
from stepper.analysis.diff.wrong_output import WrongOutput, wrong_outputs
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Compared, Report, Site, called, report_error
from stepper.analysis.tolerance import Limits
from stepper.closure import reach
from stepper.engine.backend import Backend
from stepper.engine.frame import Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError, RunnerCrashError, RunnerError, StepperError
from stepper.graph import Node, Tensor, Value
from stepper.text import counted


def against_whole_run(
    run: Run, limits: Limits, watch: Stop | None = None, runner: Any = None
) -> Report:
    """Whether stepping a model gives what a runtime gives when it runs the model whole."""
    if runner is not None:
        run = run.trial(backend=run.backend.run_by(runner))
    if run.backend.runs_cuts:
        run = with_feeds(run, draws_of(run))
    backend, side = run.backend, Side(run, muted=run.context.muted)
    outputs = backend.graph.outputs
    try:
        side.run.advance(in_turn(side.precision.note, watch))
    except OpError as error:
        return report_error(error)
    try:
        with np.errstate(all="ignore"):
            whole = map(backend.to_numpy, backend.run_whole(run.context.feeds))
    except RunnerError as error:
        return _report_refusal(side, error)
    results = dict(zip(outputs, whole, strict=True))
    for wrong in wrong_outputs(side, results, limits, watch):
        if (report := _report_mismatch(wrong, results, watch)) is not None:
            stepped = side.value(wrong.tensor)
            gap = gap_from(wrong.tensor.name, wrong.other, stepped, wrong.difference)
            report.whole_run_gap, report.compared = gap, Compared(gap, wrong.other, stepped)
            return report
    return agreement(f"Stepping and {backend.whole_run_name}", side.run, outputs)


def _report_mismatch(
    wrong: WrongOutput, whole: Mapping[Tensor, Value], watch: Stop | None
) -> Report | None:
    """None if no node is wrong, and rounding explains the difference."""

    def spoils_the_output(result: Mapping[Tensor, Value] | StepperError) -> bool:
        return not isinstance(result, StepperError) and wrong.is_caused_by(result, watch)

    side, search = wrong.side, CutSearch(wrong.side, spoils_the_output)
    search.check_order(whole)
    stretch = search.smallest() if side.backend.runs_cuts else []
    if (not stretch or search.only_rounds(stretch)) and wrong.only_rounds(watch):
        return None
    suspects = stretch or side.closure.sorted(_computed_for(wrong.tensor, side))
    if (drawing := next(filter(is_random, suspects), None)) is not None:
        return left_to_chance(drawing)
    # A NaN or Inf that only stepping makes shows where fusing changes the arithmetic.
    origin = check(side.call, watch=watch)
    if origin.site and stretch and origin.site.outermost not in stretch:
        origin = Report(True, "")
    site = origin.site or Site((), _first_with_data(stretch) if stretch else wrong.tensor.node)
    where = (
        f"at node {called(site.node)}" if stretch else f"from node {called(site.node)} or before"
    )
    summary = f"Stepping and {side.backend.whole_run_name} differ, {where}."
    report = Report.at(site, "mismatch", summary, None if origin.site or stretch else wrong.tensor)
    if origin.cause:
        report.cause = f"node by node, {origin.cause}"
    elif stretch:
        report.cause = _cause(stretch, search, side.backend)
    if stretch:
        report.stretch = [node.name for node in stretch]
        report.differs_later = search.is_faulty_after(stretch) or None
    if search.refusal is not None and len(stretch) != 1:
        report.cut_refused = str(search.refusal)
    return report


def _computed_for(output: Tensor, side: Side) -> set[Node]:
    """The nodes that an output comes from, as far back as the tensors that are fed."""
    given = side.run.root.given
    tensors = reach([output], lambda tensor: [t for t in tensor.node.inputs if t not in given])
    return {tensor.node for tensor in tensors}


def _report_refusal(side: Side, error: RunnerError) -> Report:
    is_crash = isinstance(error, RunnerCrashError)
    kind = RunnerCrashError if is_crash else StepperError
    search = CutSearch(side, lambda result: isinstance(result, kind))
    if not (stretch := search.smallest()):
        raise error
    node, does = _first_with_data(stretch), "crashes" if is_crash else "fails in"
    summary = f"Node {called(node)} can be stepped, but {does} {side.backend.whole_run_name}."
    report = Report.at(Site((), node), "error", summary)
    report.cause, report.stretch = error.reason, [node.name for node in stretch]
    return report


def _first_with_data(stretch: Sequence[Node]) -> Node:
    """The first node that does more than prepare a weight."""
    return next((node for node in stretch if not all(map(is_weight, node.outputs))), stretch[0])


def _cause(stretch: Sequence[Node], search: CutSearch, backend: Backend) -> str:
    if search.only_rounds(stretch):
        if any(map(backend.quantised_op, stretch)):
            return "its codes are one step off at most, as when fused nodes round differently"
        return "the difference here is as small as rounding, and later nodes magnify it"
    if len(stretch) == 1:
        return "run alone on the stepped inputs, it gives another value"
    together = f"{counted(len(stretch), 'node')}, run together on the stepped inputs, give"
    if search.is_exhausted or search.refusal is not None:
        return f"{together} another value"
    return f"{together} another value, and no fewer do: they may be fused"
