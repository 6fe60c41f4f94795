"""Why the updates of two recordings differ, although their gradients agree."""

from __future__ import annotations

from typing import Any

from stepper.analysis.diff.results import OWN
from stepper.analysis.diff.sides import first_use
from stepper.analysis.diff.starts import Beside, Starts
from stepper.analysis.report import Report
from stepper.analysis.tolerance import EXACT, compare
from stepper.engine.traits import GRADIENT, OPTIMIZER


class Settings(dict[str, tuple[Any, Any]]):
    """The optimizers' settings that differ, each with the candidate's value and the reference's."""

    def __init__(self, starts: Starts) -> None:
        for _, _, ours, theirs in starts.kept():
            for name, value in ours.settings.items():
                if theirs.settings.get(name, value) != value:
                    self.setdefault(name, (value, theirs.settings[name]))

    def has_number(self) -> bool:
        """Whether a rate differs, and not just a switch, which may have no effect."""
        return any({*map(type, pair)} <= {int, float, list} for pair in self.values())

    def texts(self) -> dict[str, str]:
        """As a report holds them."""
        return {name: f"{ours}, not {theirs}" for name, (ours, theirs) in self.items()}

    def __str__(self) -> str:
        return "; ".join(
            f"the optimizer is {text}" if name == OPTIMIZER else f"the optimizer's {name} is {text}"
            for name, text in self.texts().items()
        )


def lone_update(starts: Starts, lone: list[Beside]) -> Report | None:
    """A finding for the first variable, or optimizer's state, that only one side changes."""
    for owners, kind, ours, theirs in lone:
        side, kept = (starts.candidate, ours) if ours.end else (starts.reference, theirs)
        own = starts.candidate.kept[owners.ours][OWN], starts.reference.kept[owners.theirs][OWN]
        # A step that is written by hand keeps its state where it cannot be seen.
        if kind == GRADIENT or (kind != OWN and not (own[0].settings and own[1].settings)):
            continue
        start, end = kept.start, kept.end
        if start and end and not compare(side.value(start), side.value(end), EXACT).excess:
            continue
        node, other = (
            last.node if (last := state.end or variable.end) else first_use(owner)
            for state, variable, owner in zip((ours, theirs), own, owners[:2], strict=True)
        )
        who = "candidate" if ours.end else "reference"
        return Report.parting(node, other, f"only the {who} updates {kept.name}")
    return None
