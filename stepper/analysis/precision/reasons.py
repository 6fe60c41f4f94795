"""Says why each node of a plan has to stay float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import cast

from stepper.analysis.precision.choices import Choices, Plan
from stepper.analysis.precision.judging import Outcome
from stepper.analysis.report import Kept, about
from stepper.graph import Node, Tensor
from stepper.values.dtypes import float_info

#: Takes what `Trials.outcome` does. Gives the name of a feed on which that fails, and how.
Witness = Callable[[Plan, str | None], tuple[str, Outcome]]


def kept_nodes(choices: Choices, plan: Plan, witness: Witness) -> list[Kept]:
    """A row for each node of a plan, and one for each loop, branch or call that holds any."""
    rows: dict[str, Kept] = {}
    narrow = choices.narrow(plan)
    for number, group in enumerate(choices.groups(plan)):
        for name in choices.in_order(group):
            node = choices.nodes[name][0]
            feed, outcome = witness(plan - {name}, None)

            def is_about_range(name: str = name, dropped: Outcome = outcome) -> bool:
                # With float32's range and the narrow type's digits, is most of the error gone?
                return witness(plan, name)[1].excess < max(1, dropped.excess / 2)

            reason, cause = _reason(choices, node, choices.spared(node, narrow), is_about_range)
            row = _row(
                node,
                name=name,
                reason=reason,
                cause=cause,
                group=number,
            )
            if feed:
                row["feed"] = feed
            if outcome.gap is not None:
                row["gap"] = outcome.gap
            if outcome.failure is not None:
                row["failure"] = outcome.failure
            if reason == "lost accuracy":
                row["cause"] = _harm(outcome)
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
    choices: Choices, node: Node, spared: list[Tensor], is_about_range: Callable[[], bool]
) -> tuple[str, str]:
    def called(tensor: Tensor) -> str:
        return "its output" if tensor.node is node else f"its input {tensor.name}"

    extents = {called(tensor): choices.survey.extents[tensor] for tensor in spared}
    huge = {what: each.overflow or each.mask for what, each in extents.items()}
    for what in (what for what, each in extents.items() if each.overflow):
        return "overflow", f"{what} reaches {huge[what]:.3g}"
    smallest = float(float_info(choices.survey.dtype).smallest_normal)
    tiny = {what: each.underflow for what, each in extents.items() if each.underflow < smallest}
    if not ((tiny or any(huge.values())) and is_about_range()):
        return "lost accuracy", ""
    for what in filter(huge.__getitem__, huge):
        return "overflow", f"{what} reaches {huge[what]:.3g}"
    what = min(tiny, key=tiny.__getitem__)
    return "underflow", f"{what} gets as small as {tiny[what]:.3g}"


def _harm(outcome: Outcome) -> str:
    if (gap := outcome.gap) is None:
        return f"without it {outcome.failure}"
    place = f"{gap['tensor']}{gap.get('index') or ''}"
    return f"without it {place} is {gap.get('actual')}, not {gap.get('expected')}"
