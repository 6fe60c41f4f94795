"""Finds the first NaN or Inf that matters, by repairing origins and seeing what changes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from stepper.analysis.nonfinite.causes import explain
from stepper.analysis.nonfinite.origins import Repair, holds, result_tensors
from stepper.analysis.nonfinite.screening import nodes_run_cleanly
from stepper.analysis.nonfinite.trials import Focus, Outcome, Trials
from stepper.analysis.report import Report, Site, about, about_failure, report_error
from stepper.analysis.tolerance import EXACT, Tolerance, compare
from stepper.closure import needs, reach
from stepper.engine.backend import Backend
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.graph import Node, Tensor, Value
from stepper.text import counted

# Of both signs and unlike sizes, so that a comparison, a maximum or a relu cannot hide them all.
_REPAIRS = (Repair(0.75), Repair(-3.5), Repair(1234.5))
# The largest number may overflow again at once. This one shows which origin reaches a result.
_TAME = Repair(0.75, 1.0)


def check(run: Run, focus: Focus | None = None, watch: Stop | None = None) -> Report:
    """What spoils a call's fetches and updates, or just one tensor. The run is left as it is."""
    if focus is None and (count := nodes_run_cleanly(run, watch)) is not None:
        return _with_harmless(_clean(count), ())
    trials = Trials(run, focus, watch)
    origins, original = list(trials.origins), trials.original
    effects_of = _effects(trials)
    if origins and effects_of(origins) is not None:
        # Leaving more origins alone never does less harm, so bisection finds the first that does.
        first = bisect_left(
            range(len(origins) - 1), True, key=lambda k: effects_of(origins[: k + 1]) is not None
        )
        return _report_origin(trials, origins, first, effects_of)
    if original.error is not None:
        report = report_error(original.error)
    elif spoiled := original.spoiled:
        report = _report_deliberate(trials, spoiled)
    elif focus is not None:
        report = Report(True, f"{focus.tensor.name} is finite, and no NaN or Inf affects it.")
    else:
        report = _clean(trials.nodes_run)
    return _with_harmless(report, origins)


def _clean(count: int) -> Report:
    return Report(True, f"Clean: no NaN or Inf matters in {counted(count, 'node')}.")


def _effects(trials: Trials) -> Callable[[Sequence[Site]], list[Tensor] | None]:
    """A function from origins that are left alone to the results they change; None if no harm."""
    origins = list(trials.origins)
    repairs = list(_REPAIRS if any(trials.origins.values()) else _REPAIRS[:1])
    if trials.original.spoiled:
        repairs.append(_TAME)
    least = _inherited_tolerances(trials)
    all_repaired = cache(lambda repair: trials.repaired(origins, repair))

    @cache
    def effects_of(left_alone: frozenset[Site]) -> list[Tensor] | None:
        others = [site for site in origins if site not in left_alone]
        for repair in repairs:
            left = trials.repaired(others, repair) if others else trials.original
            mended = all_repaired(repair)
            if repair is _TAME:
                return [t for t in left.spoiled if t not in mended.spoiled] or None
            if _ending(left) != _ending(mended):
                return []
            if changed := _changed(trials.run.backend, left, mended, least):
                return changed
        return None

    return lambda left_alone: effects_of(frozenset(left_alone))


def _ending(outcome: Outcome) -> object:
    return outcome.endless, outcome.error and outcome.error.op


def _inherited_tolerances(trials: Trials) -> dict[Tensor, Tolerance]:
    """A result that follows a float16 origin is judged as float16, whatever its own dtype."""
    least: dict[Tensor, Tolerance] = {}
    for tolerance in sorted(set(trials.tolerances.values())):
        origins = [node for node, each in trials.tolerances.items() if each == tolerance]
        for node in reach(origins, trials.run.closure.successors.__getitem__):
            inner = (t for body in node.bodies for t in body.tensors.values())
            results = (*result_tensors(node), *inner)
            least.update((tensor, tolerance) for tensor in results if tensor is not None)
    return least


def _changed(
    backend: Backend, left: Outcome, mended: Outcome, least: Mapping[Tensor, Tolerance]
) -> list[Tensor]:
    def differs(tensor: Tensor, value: Value) -> bool:
        if not backend.largest_difference(value, other := mended.values.get(tensor)):
            return False
        value, other = backend.to_numpy(value), backend.to_numpy(other)
        return (
            compare(value, other, max(least.get(tensor, EXACT), Tolerance.of([value]))).excess > 1
        )

    return [tensor for tensor, value in left.values.items() if differs(tensor, value)]


def _report_origin(
    trials: Trials,
    origins: list[Site],
    first: int,
    effects_of: Callable[[Sequence[Site]], list[Tensor] | None],
) -> Report:
    site, closure = origins[first], trials.run.closure
    report = explain(trials.run, site)
    changed = effects_of(origins[: first + 1]) or []
    report.path = _path(trials, site, changed)
    after = reach([site.outermost], closure.successors.__getitem__)
    following = [other for other in origins[first + 1 :] if other.outermost in after]
    turned = next((other for other in following if other in trials.turning), None)
    if report.kind == "inf" and turned is not None:
        report.becomes_nan = about(turned.node)
    if report.kind == "nan":
        masks = _deliberate_before(trials, site.node)
        report.masks = [(s.node.outputs[0] if s.node.outputs else s.node).name for s in masks]
    if trials.original.error is not None:
        report.later_failure = about_failure(trials.original.error)
    elif changed and not set(changed) & set(trials.original.spoiled):
        report.changes = changed[0].name
    apart = [other for other in origins[first + 1 :] if other.outermost not in after]
    harmless = origins[:first] + (apart if apart and effects_of(apart) is None else [])
    return _with_harmless(report, harmless)


def _report_deliberate(trials: Trials, spoiled: list[Tensor]) -> Report:
    """A result is not finite, and no origin accounts for it."""
    sources, origins = trials.deliberate, list(trials.origins)
    if not sources:
        # It came out of a value that cannot be looked into, so all that is known is where it ends.
        site = Site((), spoiled[0].node)
        is_nan = holds(np.isnan, trials.run.backend.to_numpy(trials.original.values[spoiled[0]]))
        summary = f"{spoiled[0].name} ends up not finite."
        return (
            explain(trials.run, origins[0])
            if origins
            else Report.at(site, "nan" if is_nan else "inf", summary)
        )

    def spoils(k: int) -> bool:
        return bool(trials.repaired([*origins, *sources[k + 1 :]], _TAME, masks=True).spoiled)

    site = sources[bisect_left(range(len(sources) - 1), True, key=spoils)]
    report = explain(trials.run, site, deliberate=True)
    report.path = _path(trials, site, spoiled)
    report.reaches = spoiled[0].name
    return report


def _deliberate_before(trials: Trials, node: Node) -> list[Site]:
    behind = reach([node], lambda later: trials.unhealthy.intersection(needs(later))) - {node}
    # A body's input has the name of the outer value that it stands for.
    names = {tensor.name for earlier in behind for tensor in earlier.outputs}
    return [s for s in trials.deliberate if any(t.name in names for t in s.node.outputs)]


def _path(trials: Trials, site: Site, results: list[Tensor]) -> list[str]:
    """From the site to a result, by nodes that are not finite where there is such a way."""
    import networkx as nx

    closure, start = trials.run.closure, site.outermost
    ends = {tensor.node for tensor in results} - {start}
    ends |= {n for n in closure.stateful if any(s.tensor in results for s in n.updates)}
    lengths, ways = nx.dijkstra_predecessor_and_distance(
        nx.from_dict_of_lists({**closure.successors}, nx.DiGraph),
        start,
        weight=lambda _, node, edge: 1 if node in trials.unhealthy else 1000,
    )[::-1]
    way = [min(closure.sorted(ends & lengths.keys()), key=lengths.__getitem__, default=start)]
    while way[-1] is not start:
        way.append(ways[way[-1]][0])
    return [node.name for node in ([site.node] if site.path else []) + way[::-1]]


def _with_harmless(report: Report, harmless: Sequence[Site]) -> Report:
    report.harmless = len(harmless)
    report.harmless_nodes = list(dict.fromkeys(site.node.name for site in harmless))
    return report
