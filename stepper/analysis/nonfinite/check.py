"""Finds the NaNs and Infs that matter, by repairing their origins and seeing what changes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stepper.analysis.nonfinite.causes import WHOLLY_MASKED, explain, explain_failure
from stepper.analysis.nonfinite.origins import holds
from stepper.analysis.nonfinite.overflows import hidden_overflow
from stepper.analysis.nonfinite.trials import Focus, Harm, Trials
from stepper.analysis.report import Report, Site, about, about_failure, called
from stepper.analysis.tolerance import Tolerance
from stepper.closure import needs, reach
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.errors import NotStoredError, OpError
from stepper.graph import Node, Role, Tensor
from stepper.text import counted

# Each origin that matters costs a few runs to find, and a fault in an optimizer has hundreds.
_MOST_FOUND = 12
# A loss scaler halves its scale until the gradients fit, also to below 1.
_LOWER_SCALES = (1.0, 2.0**-16)
_NONE: Set[Tensor] = frozenset()


def check(
    run: Run, focus: Focus | None = None, watch: Stop | None = None, finite: Set[Tensor] = _NONE
) -> Report:
    """Report the NaN, Inf or error that ruins a call's fetches and updates, or just one tensor.

    The run is left as it is. `finite` has the results that are known to be finite in the
    framework's own run of the call.
    """
    if focus is not None or _loss_scale(run) is None:
        return _check(run, focus, watch, finite)
    # The scaler skips a step that overflows, so only a fault that no scale cures matters.
    findings = []
    for lower in _LOWER_SCALES:
        if (report := _check(unscaled(run, lower), None, watch, finite)).ok:
            return report
        findings.append(report)
    findings[0].at_any_scale = True
    return findings[0]


def unscaled(run: Run, lower: float = _LOWER_SCALES[0]) -> Run:
    """A call as `check` reports on it: with a lower loss scale, if it has a loss scale."""
    if (scale := _loss_scale(run)) is None:
        return run
    injected = {scale: run.backend.from_numpy(np.full(scale.shape or (), lower), scale)}
    overrides = run.context.overrides | {(): injected | run.context.overrides.get((), {})}
    return run.trial(overrides=overrides, muted=True)


def _loss_scale(run: Run) -> Tensor | None:
    training = run.closure.graph.training
    scale = training.loss_scale if training else None
    return scale if scale in run.closure.tensors else None


def _check(run: Run, focus: Focus | None, watch: Stop | None, finite: Set[Tensor]) -> Report:
    if focus is None and (count := nodes_run_cleanly(run, watch)) is not None:
        return _with_harmless(_clean(count), ())
    with np.errstate(all="ignore"):
        trials = Trials(run, focus, watch)
        original, search = trials.original, _OriginSearch(trials, finite)
    is_plain = original.spoiled and len(trials.independent) == 1
    if trials.blocked and not isinstance(original.error, NotStoredError) and not is_plain:
        return Report.cannot_tell(
            f"to see what a NaN or an Inf does, the node {trials.blocked.op.name} must run on "
            "other inputs than those that it was saved with, and its op is not here."
        )
    if search.harmful:
        return _report_origins(trials, search)
    if original.error is not None:
        report = explain_failure(run, original.error)
    elif spoiled := [t for t in original.spoiled if not (search.rewritten and t in finite)]:
        report = _report_deliberate(trials, spoiled)
    elif (draw := trials.draws_from_nothing()) is not None:
        report = Report.at(draw, "inf", f"Node {called(draw.node)} has no class to draw.")
        report.cause = f"a row {WHOLLY_MASKED}"
        _note_masks(report, trials, draw.node)
    elif trials.unrepeated is not None:
        return Report.cannot_tell(
            f"The node {trials.unrepeated.name} gives a NaN or an Inf to Python code, and stepper "
            "cannot see what that does with it. Mask it before the call."
        )
    elif focus is not None:
        report = Report(True, f"{focus.tensor.name} is finite, and no NaN or Inf affects it.")
    else:
        report = _clean(trials.survey.nodes_run)
    return _with_harmless(report, list(trials.survey.origins))


def _clean(count: int) -> Report:
    return Report(True, f"Clean: no NaN or Inf matters in {counted(count, 'node')}.")


@dataclass
class _OriginSearch:
    """Sorts the first origin of each chain into harmful and harmless, by halving the list."""

    trials: Trials
    finite: Set[Tensor]
    harmful: dict[Site, Harm] = field(default_factory=dict)
    harmless: list[Site] = field(default_factory=list)
    #: Those that do harm only node by node, since the framework compiles them away.
    rewritten: list[Site] = field(default_factory=list)
    untried: int = 0

    def __post_init__(self) -> None:
        origins, independent = self.trials.survey.origins, self.trials.independent
        if independent:
            self._sort(independent, [])
        if self.rewritten and self.harmless:
            self.trials.note_rewritten(self.rewritten)
            doubtful, self.harmless = self.harmless, []
            self._sort(doubtful, [])
        for site in independent:
            if origins[site].is_infinite_weight and site not in self.harmful:
                self.harmful = {site: Harm([])} | self.harmful
        self.harmless = [s for s in self.harmless + self.rewritten if s not in self.harmful]

    def _sort(self, sites: list[Site], beside: list[Site]) -> None:
        if len(self.harmful) >= _MOST_FOUND:
            self.untried += len(sites)
        elif (harm := self.trials.harm([*sites, *beside])) is None:
            self.harmless += sites
        elif len(sites) == 1 and is_rewritten(self.trials, sites[0], harm, self.finite):
            self.rewritten += sites
        elif len(sites) == 1:
            self.harmful[sites[0]] = harm
        else:
            found, first, second = (
                len(self.harmful) + len(self.rewritten),
                sites[: len(sites) // 2],
                sites[len(sites) // 2 :],
            )
            self._sort(first, beside)
            self._sort(second, beside)
            if len(self.harmful) + len(self.rewritten) == found:
                # Neither half does harm alone, so each needs the other.
                del self.harmless[-len(sites) :]
                self._sort(first, beside + second)


def _report_origins(trials: Trials, search: _OriginSearch) -> Report:
    (site, harm), *others = search.harmful.items()
    survey, origin = trials.survey, trials.survey.origins[site]
    path = _path(trials, site, harm.changed, harm.handed_to)
    infinite = origin.is_infinite_weight and not origin.is_nan
    report = explain(trials.run, site, infinite=infinite, path=path)
    report.path = path
    if report.kind == "nan" and site.node.forward is None:
        _note_unmasking(report, trials)
    report.handed_to = harm.handed_to and about(harm.handed_to.node)
    after = reach([site.outermost], trials.run.closure.successors.__getitem__)
    if report.kind == "inf" and site not in survey.hidden:
        turning = (s for s, each in survey.origins.items() if each.turns_an_inf and s != site)
        turned = next((s for s in turning if s.outermost in after), None)
        report.becomes_nan = turned and about(turned.node)
    elif origin.turns_an_inf:
        _note_masks(report, trials, site.node)
    if trials.original.error is not None:
        report.later_failure = about_failure(trials.original.error)
    elif harm.by_decision:
        deciding = (s.node for s in survey.decisions if s.outermost in after)
        report.decision = about(min(deciding, key=lambda node: node.rank, default=site.node))
    elif harm.changed and not set(harm.changed) & set(trials.original.spoiled):
        still_finite = trials.run.backend.all_finite(trials.original.values.get(harm.changed[0]))
        report.changes = harm.changed[0].name if still_finite else None
    nodes = dict.fromkeys(other.node for other, _ in others if other.node is not site.node)
    report.other_origins = [*map(about, nodes)]
    report.untried_origins = search.untried or None
    return _with_harmless(report, search.harmless)


def _report_deliberate(trials: Trials, spoiled: list[Tensor]) -> Report:
    """The report if a result is not finite and no origin did it, as when a mask gets into it."""
    sources, origins = trials.survey.deliberate, list(trials.survey.origins)
    if not sources and origins:
        return explain(trials.run, origins[0])
    if not sources:
        # It came out of a value that cannot be looked into, so all that is known is where it ends.
        is_nan = holds(np.isnan, trials.run.backend.to_numpy(trials.original.spoiled[spoiled[0]]))
        summary = f"{spoiled[0].name} ends up not finite."
        return Report.at(Site((), spoiled[0].node), "nan" if is_nan else "inf", summary)
    first = bisect_left(
        range(len(sources) - 1), True, key=lambda k: trials.spoils_without(sources[k + 1 :])
    )
    report = explain(trials.run, sources[first], infinite=True)
    report.path, report.reaches = _path(trials, sources[first], spoiled), spoiled[0].name
    return report


def _note_unmasking(report: Report, trials: Trials) -> None:
    """Add to the cause if a NaN that a mask keeps from the loss still gets into the gradients."""
    way = [node for node in trials.run.closure.order if node.name in report.path]
    forward = next((node.forward for node in way if node.forward is not None), None)
    if forward and any(node.forward is forward for node in way if node in trials.survey.unmasking):
        line = forward.source
        place = f" at {Path(line.file).name}:{line.line}" if line else ""
        note = f"a mask does not stop it in the gradient of {forward.name}{place}: 0 * NaN is NaN"
        report.cause = "; ".join(filter(None, [report.cause, note]))


def _note_masks(report: Report, trials: Trials, masked: Node) -> None:
    masks = [site.node for site in _deliberate_before(trials, masked)]
    report.masks = [(node.outputs[0] if node.outputs else node).name for node in masks]
    report.mask_sources = [*dict.fromkeys(str(node.source) for node in masks if node.source)]


def _deliberate_before(trials: Trials, node: Node) -> list[Site]:
    behind = reach([node], lambda later: trials.survey.unhealthy.intersection(needs(later))) - {
        node
    }
    # A body's input has the name of the outer value that it stands for.
    names = {tensor.name for earlier in behind for tensor in earlier.outputs}
    return [s for s in trials.survey.deliberate if any(t.name in names for t in s.node.outputs)]


def _path(trials: Trials, site: Site, results: list[Tensor], end: Site | None = None) -> list[str]:
    """From the site to a result, by nodes that are not finite where there is such a way."""
    import networkx as nx

    closure, start = trials.run.closure, site.outermost
    ends = {tensor.node for tensor in results} - {start}
    ends |= {end.outermost} if end else set()
    ends |= {n for n in closure.stateful if any(s.tensor in results for s in n.updates)}
    lengths, ways = nx.dijkstra_predecessor_and_distance(
        nx.from_dict_of_lists({**closure.successors}, nx.DiGraph),
        start,
        weight=lambda _, node, edge: 1 if node in trials.survey.unhealthy else 1000,
    )[::-1]
    way = [min(closure.sorted(ends & lengths.keys()), key=lengths.__getitem__, default=start)]
    while way[-1] is not start:
        way.append(ways[way[-1]][0])
    return [node.name for node in ([site.node] if site.path else []) + way[::-1]]


def _with_harmless(report: Report, harmless: Sequence[Site]) -> Report:
    report.harmless = len(harmless)
    report.harmless_nodes = list(dict.fromkeys(site.node.name for site in harmless))
    return report


# A first, cheap look, which is all that a healthy run needs


def _carried(schedule: Schedule) -> set[Tensor]:
    """The tensors that need no look, since a later one would show their NaNs and Infs."""
    carried: set[Tensor] = set()
    for node in schedule.steps.keys() - schedule.idle:
        if (shows := traits_of(node).shows) != "none":
            carried.update(node.inputs if shows == "all" else node.inputs[:1])
    return carried


def nodes_run_cleanly(run: Run, watch: Stop | None) -> int | None:
    """How many nodes ran, if none failed or overflowed, and no value had a NaN or an Inf."""
    if any(run.context.overrides.values()):
        return None
    all_finite, carried, count = run.backend.all_finite, _carried(run.root.plan), 0

    def is_spoiled(frame: Frame, node: Node) -> bool:
        nonlocal count
        count += 1
        if watch is not None:
            watch(frame, node)
        held, updates = frame.handles.held, () if node in frame.schedule.idle else node.updates
        values = [held.get(tensor) for tensor in node.outputs if tensor not in carried]
        values += [frame.journal.after(s, node) for s in updates if s.is_variable]
        return not all(map(all_finite, values)) or hidden_overflow(frame, node) is not None

    try:
        return None if run.trial().advance(is_spoiled) else count
    except OpError:
        return None


# Origins that a compiler removes


def is_rewritten(trials: Trials, site: Site, harm: Harm, finite: Set[Tensor]) -> bool:
    """Whether an origin exists only node by node, because the framework's compiler removes it.

    XLA makes `one_hot * x` a selection, and TensorFlow makes `log(softmax(x))` one safe op. The
    evidence is that the origin only makes some results NaN or Inf, by ops that cannot lose one, and
    that those results are `finite` in the framework's own run.
    """
    survey, origin = trials.survey, trials.survey.origins[site]
    # A CPU keeps float32 between nodes, but half-precision hardware has the overflow.
    is_half = not origin.is_nan and origin.tolerance == Tolerance.of([np.float16(0)])
    if is_half or harm.by_decision or not (harm.spoils_all and finite >= set(harm.changed)):
        return False
    after = reach([site.outermost], trials.run.closure.successors.__getitem__)
    after |= {inner for node in after for body in node.bodies for inner in body.all_nodes()}
    if any(decision.node in after for decision in survey.decisions):
        return False
    return all(map(_passes_on, (after & survey.unhealthy) - {site.node}))


def _passes_on(node: Node) -> bool:
    """Whether every kernel for it keeps a NaN. A fused relu, for one, may turn it into 0."""
    traits = traits_of(node)
    moves = traits.layout or traits.joins or traits.selects or traits.looks_up
    is_arithmetic = traits.overflows or traits.shows != "none"
    is_plumbing = node.role is not Role.OP or bool(node.bodies or node.updates)
    return moves or is_arithmetic or is_plumbing or node.op_kind == "where"
