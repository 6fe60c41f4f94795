"""Puts a plan into a report: why each node must stay float32, and which were not tried."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import cast

from stepper.analysis.precision.plans import Choices, Plan
from stepper.analysis.precision.ranges import is_literal
from stepper.analysis.precision.trials import Deviation
from stepper.analysis.report import Kept, Report, about
from stepper.graph import Node, Role, Tensor
from stepper.text import abridged, counted
from stepper.values.dtypes import float_info

#: Takes what `PlanTrials.deviation` does. Gives the name of the worst feed, and its deviation.
WorstFeed = Callable[[Plan, str | None], tuple[str, Deviation]]


def kept_nodes(choices: Choices, plan: Plan, worst_feed: WorstFeed) -> list[Kept]:
    """A row for each node of a plan, and one for each loop, branch or call that holds any."""
    rows: dict[str, Kept] = {}
    narrow = choices.narrow(plan)
    for number, group in enumerate(choices.groups(plan)):
        for name in choices.in_order(group):
            node = choices.nodes[name][0]
            feed, deviation = worst_feed(plan - {name}, None)

            def is_about_range(name: str = name, dropped: Deviation = deviation) -> bool:
                # With float32's range and the narrow type's digits, is most of the error gone?
                return worst_feed(plan, name)[1].excess < max(1, dropped.excess / 2)

            reason, cause = _reason(choices, node, choices.unrounded(node, narrow), is_about_range)
            row = _row(
                node,
                name=name,
                reason=reason,
                cause=cause,
                group=number,
            )
            if feed:
                row["feed"] = feed
            if deviation.gap is not None:
                row["gap"] = deviation.gap
            if deviation.failure is not None:
                row["failure"] = deviation.failure
            if reason == "lost accuracy":
                row["cause"] = _harm(deviation)
            for owner in _owners(choices, name):
                label, holds = choices.names[owner], f"it holds {name}"
                rows.setdefault(label, _row(owner, label, reason=reason, cause=holds, group=number))
            rows[name] = row
    return [*rows.values()]


def _row(node: Node, name: str, **facts: object) -> Kept:
    if node.trace and node.trace[-1] != node.source:
        facts["library_source"] = str(node.trace[-1])
    return cast(Kept, {**about(node), "node": name, **facts})


def _owners(choices: Choices, name: str) -> Iterator[Node]:
    # A converter that cannot look into a body then leaves all of it alone.
    return (owner for node in choices.nodes[name] for owner in choices.owners.get(node, ()))


def _reason(
    choices: Choices, node: Node, unrounded: list[Tensor], is_about_range: Callable[[], bool]
) -> tuple[str, str]:
    """Why a node is kept, as `overflow`, `underflow` or `lost accuracy`, and the evidence."""

    def called(tensor: Tensor) -> str:
        return "its output" if tensor.node is node else f"its input {tensor.name}"

    by_tensor = {called(tensor): choices.ranges.by_tensor[tensor] for tensor in unrounded}
    huge = {what: each.overflow or each.mask for what, each in by_tensor.items()}
    for what in (what for what, each in by_tensor.items() if each.overflow):
        return "overflow", f"{what} reaches {huge[what]:.3g}"
    smallest = float(float_info(choices.ranges.dtype).smallest_normal)
    tiny = {what: each.underflow for what, each in by_tensor.items() if each.underflow < smallest}
    if not ((tiny or any(huge.values())) and is_about_range()):
        return "lost accuracy", ""
    for what in filter(huge.__getitem__, huge):
        return "overflow", f"{what} reaches {huge[what]:.3g}"
    what = min(tiny, key=tiny.__getitem__)
    return "underflow", f"{what} gets as small as {tiny[what]:.3g}"


def _harm(deviation: Deviation) -> str:
    if (gap := deviation.gap) is None:
        return f"without it {deviation.failure}"
    place = f"{gap['tensor']}{gap.get('index') or ''}"
    return f"without it {place} is {gap.get('actual')}, not {gap.get('expected')}"


def why_nothing_to_plan(choices: Choices) -> str | None:
    """Why a model has no node to choose a dtype for, or None if it has some."""
    ranges = choices.ranges
    nodes = [node for each in choices.nodes.values() for node in each if not is_literal(node)]
    if ranges.already_narrow and all(node.op_kind in ("cast", "identity") for node in nodes):
        return "the model computes in 16 bits already. Give its float32 original."
    if nodes:
        return None
    if ops := sorted({node.op for node in choices.unsupported}):
        return f"its ops have no {ranges.dtype.name} form: {abridged(ops)}."
    return "the model computes nothing in float32."


def report_plan(choices: Choices, plan: Plan, kept: list[Kept], feeds: int) -> Report:
    """The report for a plan that holds on so many feeds."""
    ranges, given, names = choices.ranges, choices.conversion.names, choices.names
    nodes = {node for node in names if node.role in (Role.OP, Role.EFFECT) or node in given}
    verdict = f"{len(kept):,} of {counted(len(nodes), 'node')}" if kept else "no node"
    where = f"in {ranges.dtype.name} on {counted(feeds, 'feed')}"
    report = Report(True, f"For the outputs to agree {where}, {verdict} must stay float32.")
    report.keep, report.kept = [row["node"] for row in kept], kept
    report.unsupported = [*dict.fromkeys(names[node] for node in choices.unsupported)]
    idle = (
        b for node in ranges.ran for b in node.bodies if not ranges.ran.keys() & b.nodes.values()
    )
    inside = (node for body in idle for node in body.all_nodes())
    report.not_run = [*dict.fromkeys(names[node] for node in inside if node in nodes)]
    unnamed = {names[node] for node, name in given.items() if not name}
    report.unnamed = [name for name in report.keep if name in unnamed]
    narrow = choices.narrow(plan)
    huge = (tensor for tensor, each in ranges.by_tensor.items() if each.overflow or each.mask)
    report.clamped = [t.name for t in huge if t.node in narrow and is_literal(t.node)]
    report.already_narrow = len(ranges.already_narrow) or None
    return report
