"""Why the updates of two recordings differ, although their gradients agree."""

from __future__ import annotations

from typing import Any

from stepper.analysis.diff.results import OWN, Kept, Recorded
from stepper.analysis.diff.sides import first_use
from stepper.analysis.diff.starts import Beside, Starts
from stepper.analysis.report import Report, Site
from stepper.analysis.tolerance import EXACT, compare
from stepper.engine.traits import GRADIENT, OPTIMIZER
from stepper.graph import Tensor
from stepper.text import abridged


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


def lost_state(starts: Starts, start: Tensor) -> Report | None:
    """The finding, if a differing start is optimizer state that one side begins afresh."""
    states = [each for each in starts.kept() if each.kind not in (OWN, GRADIENT) and each.ends]
    first = next((each for each in states if start in (each.ours.start, each.theirs.start)), None)
    if first is None:
        return None

    def fresh_side(state: Beside) -> str | None:
        ours = _is_fresh(starts.candidate, state.ours)
        is_alike = ours == _is_fresh(starts.reference, state.theirs)
        return None if is_alike else "candidate" if ours else "reference"

    if (who := fresh_side(first)) is None:
        return None
    lost = [each for each in states if fresh_side(each) == who]
    kinds = ", ".join(dict.fromkeys(each.kind for each in lost))
    owners = abridged([*dict.fromkeys(each.owners.ours.name for each in lost)])
    assert first.ends is not None
    summary = f"The {who}'s optimizer has lost its state."
    report = Report.at(Site((), first.ends.ours.node), "mismatch", summary)
    report.cause = (
        f"it starts afresh for {owners}, where the other side's has {kinds} from earlier steps. "
        "An optimizer that is made anew needs load_state_dict"
    )
    return report


def _is_fresh(side: Recorded, state: Kept) -> bool:
    """Whether the optimizer makes this state within the call, or finds it all 0."""
    if state.start is None:
        return True
    array = side.array(state.start)
    return array is not None and not array.astype(bool).any()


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
