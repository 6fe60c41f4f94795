"""The causes that only training steps have: a cut gradient, micro-batches, and the optimizer.

No injection can prove these. A gradient that is cut off has no node to be wrong, and a backward
pass over other micro-batches has none of the other side's values.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.sides import first_use, made_from, stand_in
from stepper.analysis.diff.variables import (
    GRADIENT,
    OWN,
    RecordedSide,
    StatePair,
    StateValues,
    VariableMatches,
)
from stepper.analysis.diff.windows import count_sliced_ops
from stepper.analysis.report import Report, Site, about
from stepper.analysis.tolerance import EXACT, Tolerance, compare, compare_arrays
from stepper.closure import reach, upstream
from stepper.engine.traits import settings_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import abridged
from stepper.training import Parameter
from stepper.values.dtypes import widened

_SPLIT = "the runs split the batch differently"


# A gradient that is cut off


def cut_gradient(
    variables: VariableMatches, one_sided: list[StatePair], paired: list[StatePair]
) -> Report | None:
    """The place past which one side takes no gradient, if that explains all that are wrong.

    `one_sided` has what only one side computes, and `paired` the gradients that may differ.
    """
    # Clipping scales all gradients when one changes, so those that only differ so are let pass.
    wrong = [each.owners for each in paired if _differs(variables, each, but_for_scale=True)]
    if not (wrong or one_sided):
        wrong = [each.owners for each in paired if _differs(variables, each, but_for_scale=False)]
    gradients = [each for each in one_sided if each.kind == GRADIENT]
    ours = _GradientCuts(variables.candidate, variables.reference, "candidate").find(
        {each.owners.ours: each.theirs.end for each in gradients if each.theirs.end},
        [match.ours for match in wrong],
    )
    if ours is not None:
        return Report.parting(*ours)
    theirs = _GradientCuts(variables.reference, variables.candidate, "reference").find(
        {each.owners.theirs: each.ours.end for each in gradients if each.ours.end},
        [match.theirs for match in wrong],
    )
    return theirs and Report.parting(theirs[1], theirs[0], theirs[2])


def _differs(variables: VariableMatches, gradients: StatePair, but_for_scale: bool) -> bool:
    assert gradients.ends is not None
    values = variables.values(gradients.ends)
    rtol = Tolerance.of(values).rtol
    largest = variables.reference.gradient_scales[gradients.owners.theirs.node.module]
    expected, actual = map(numbers, values)
    if expected is None or actual is None or expected.shape != actual.shape:
        return True
    expected, actual = widened(expected), widened(actual)
    if but_for_scale and (size := np.abs(actual).sum()):
        actual = actual * (np.abs(expected).sum() / size)
    return compare_arrays(expected, actual, Tolerance(rtol, rtol * largest)).excess > 1


class _GradientCuts:
    """Looks for where `side` loses a gradient that `other` has. `who` names it in messages."""

    def __init__(self, side: RecordedSide, other: RecordedSide, who: str) -> None:
        self._side, self._other, self._who = side, other, who
        self._differentiated = [node.forward for node in side.closure.order if node.forward]
        self._theirs = [node.forward for node in other.closure.order if node.forward]

    def find(
        self, lacking: dict[Tensor, Tensor], wrong: list[Tensor]
    ) -> tuple[Node, Node, str] | None:
        """This side's node, the other's, and the cause.

        `lacking` has the other side's gradient for each variable that this side has none for.
        """
        missing = [owner for owner, gradient in lacking.items() if self._is_nonzero(gradient)]
        names = abridged([*dict.fromkeys(owner.name for owner in missing or wrong)])
        effect = (
            f"the {self._who} has no gradient for {names}"
            if missing
            else f"the gradient of {names} differs"
        )
        is_shorter = bool(wrong) and len(self._differentiated) < len(self._theirs)
        if (missing or is_shorter) and (cut := self._stray_detach([*missing, *wrong])):
            same = self._counterpart(cut.inputs[0], _forward_tensors(self._other))
            return cut, same or cut, f"the {self._who} detaches a tensor here, so {effect}"
        if not missing:
            return None
        owner = missing[0]
        gradient = lacking[owner].node
        nodes = first_use(owner), gradient.forward or gradient
        if owner.node.role is Role.VARIABLE and not owner.trainable:
            return *nodes, f"{owner.name} is frozen, so {effect}"
        if not self._differentiated:
            return *nodes, f"the {self._who} has no backward pass"
        if last := self._last_without_gradient(owner):
            return *last, f"no gradient comes back through it, so {effect}"
        return *nodes, effect

    def _is_nonzero(self, gradient: Tensor) -> bool:
        array = self._other.array(gradient)
        return array is None or bool(array.astype(bool).any())

    def _stray_detach(self, owners: Collection[Tensor]) -> Node | None:
        """The first `detach` after all these variables that the other side lacks."""
        shared = [node.inputs[0] for node in self._other.closure.order if node.op_kind == "detach"]
        for cut in (node for node in self._side.closure.order if node.op_kind == "detach"):
            earlier = reach(cut.inputs, lambda tensor: tensor.node.inputs)
            is_cause = earlier.issuperset(owners) and self._leads_to_a_loss(cut)
            if is_cause and self._counterpart(cut.inputs[0], shared) is None:
                return cut
        return None

    def _leads_to_a_loss(self, cut: Node) -> bool:
        """Whether a detached tensor goes on to a loss, as against only being logged."""
        later = (t for t in _forward_from(cut.inputs[0]) if t.node.rank > cut.rank)
        return not {t.node for t in reach(later, _forward_from)}.isdisjoint(self._differentiated)

    def _last_without_gradient(self, owner: Tensor) -> tuple[Node, Node] | None:
        """The last node after a variable that only the other side takes the gradient of."""
        ours, theirs = set(self._differentiated), set(self._theirs)
        differentiated = [t for t in _forward_tensors(self._other) if t.node in theirs]
        for tensor in reversed(self._side.in_order(reach([owner], _forward_from))):
            alike = (t for t in differentiated if t.node.op == tensor.node.op)
            if tensor.node not in ours and (same := self._counterpart(tensor, alike)):
                return tensor.node, same
        return None

    def _counterpart(self, tensor: Tensor, among: Iterable[Tensor]) -> Node | None:
        """The node of the first of the other side's tensors that has this one's value."""
        for each in (t for t in among if t.shape == tensor.shape):
            values = self._other.value(each), self._side.value(tensor)
            if compare(*values, Tolerance.of(values)).excess <= 1:
                return each.node
        return None


def _forward_tensors(side: RecordedSide) -> list[Tensor]:
    return [tensor for node in side.closure.order if not node.forward for tensor in node.outputs]


def _forward_from(tensor: Tensor) -> list[Tensor]:
    return [later for later in made_from(tensor) if not later.node.forward]


# Gradients that are added up over other micro-batches


def has_other_micro_batches(first: RecordedSide, second: RecordedSide) -> bool:
    """Whether a call has several losses, on batches of other sizes than the other call's."""
    closures = first.closure, second.closure
    is_accumulated = len(first.losses) * len(second.losses) > 1
    return is_accumulated and bool(count_sliced_ops(*closures) or count_sliced_ops(*closures[::-1]))


def wrong_accumulation(variables: VariableMatches, gradients: list[StatePair]) -> Report:
    """The report on gradients that differ, at the line of the loss that is accumulated."""
    sides = variables.reference, variables.candidate
    side = max(sides[::-1], key=lambda each: len(each.losses))
    report, place = Report(False, "The gradients differ.", "mismatch"), side.losses[0].node
    counts = _unequal_counts(side)
    if (factor := _common_factor(gradients, *sides)) not in (None, 1):
        report.summary = f"Every gradient is {factor:.4g} times the reference's."
        report.cause = f"{_SPLIT}, so see what each loss is divided by"
    elif counts and _common_factor(gradients, *map(_with_equal_counts, sides)) == 1:
        place, who = next(iter(counts)).node, "reference" if side is sides[0] else "candidate"
        report.cause = (
            f"the {who} takes a mean of means, but its micro-batches count unequal numbers of "
            f"labels: {abridged([f'{count:g}' for count in counts.values()])}. "
            "With each divided by the same number, the gradients agree"
        )
    elif draws := [
        node
        for node in _forward(side)
        if node.op_kind == "dropout" or settings_of(node).get("dropout")
    ]:
        place = draws[0]
        report = Report.cannot_tell(
            f"the gradients differ, but {_SPLIT}, and so {place.name} may draw other random "
            "numbers. Compare them without dropout."
        )
    else:
        report.cause = (
            f"{_SPLIT}, so no node can be named. Compare them on one micro-batch. "
            "If they then agree, look at the losses' weights, a batch norm, or where zero_grad() is"
        )
    report.module, report.source = about(place).get("module"), about(place).get("source")
    return report


def _forward(side: RecordedSide) -> list[Node]:
    """The nodes that the losses are computed by."""
    return side.closure.sorted(upstream(side.losses) & side.closure.position.keys())


def _unequal_counts(side: RecordedSide) -> dict[Tensor, float]:
    """Each micro-batch's number of labels, unless they are all the same."""
    # A loss over labels gives its count as a second result, and its gradient divides by that.
    tensors = (
        t for node in _forward(side) if node.op_kind == "label_loss" for t in node.outputs[1:]
    )
    counts = {tensor: float(side.value(tensor)) for tensor in tensors}
    return counts if len(set(counts.values())) > 1 else {}


def _with_equal_counts(side: RecordedSide) -> RecordedSide:
    """The call as it would be if every label weighed the same."""
    if not (counts := _unequal_counts(side)):
        return side
    mean = np.asarray(np.mean([*counts.values()]))
    return side.with_values({tensor: stand_in(side.run.root, tensor, mean) for tensor in counts})


def _common_factor(
    gradients: list[StatePair], reference: RecordedSide, candidate: RecordedSide
) -> float | None:
    """The number that turns all of the reference's gradients into the candidate's, if one does.

    It is exactly 1 if they agree.
    """
    theirs = ours = both = rtol = 0.0
    for match in (each.ends for each in gradients if each.ends):
        values: tuple[Value, Value] = (
            match.their_view.of(reference.value(match.theirs)),
            match.our_view.of(candidate.value(match.ours)),
        )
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
    if squared_sine > max(rtol**2, 1e-12):
        return None
    return factor if abs(factor - 1) > rtol else 1


# Updates that differ although the gradients agree


class ChangedSettings(dict[str, tuple[Any, Any]]):
    """The optimizers' settings that differ, each with the candidate's value and the reference's."""

    def __init__(self, variables: VariableMatches) -> None:
        for match in variables.matches:
            ours = _settings_of(variables.candidate.parameters[match.ours])
            theirs = _settings_of(variables.reference.parameters[match.theirs])
            for name, value in ours.items():
                if theirs.get(name, value) != value:
                    self.setdefault(name, (value, theirs[name]))

    def has_number(self) -> bool:
        """Whether a rate differs, and not just a switch, which may have no effect."""
        return any({*map(type, pair)} <= {int, float, list} for pair in self.values())

    def texts(self) -> dict[str, str]:
        """Each as text, such as `0.002, not 0.001`."""
        return {name: f"{ours}, not {theirs}" for name, (ours, theirs) in self.items()}

    def __str__(self) -> str:
        return "; ".join(
            f"the optimizer is {text}"
            if name == "optimizer"
            else f"the optimizer's {name} is {text}"
            for name, text in self.texts().items()
        )


def _settings_of(parameter: Parameter) -> dict[str, Any]:
    is_stepped = parameter.optimizer and parameter.new_value
    return {"optimizer": parameter.optimizer, **parameter.settings} if is_stepped else {}


def lost_state(variables: VariableMatches, start: Tensor) -> Report | None:
    """The finding, if `start` differs because one side's optimizer has no state yet."""
    states = [each for each in variables.kept() if each.kind not in (OWN, GRADIENT) and each.ends]
    first = next((each for each in states if start in (each.ours.start, each.theirs.start)), None)
    if first is None:
        return None

    def fresh_side(state: StatePair) -> str | None:
        ours = _is_fresh(variables.candidate, state.ours)
        is_alike = ours == _is_fresh(variables.reference, state.theirs)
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


def _is_fresh(side: RecordedSide, state: StateValues) -> bool:
    """Whether the optimizer makes this state within the call, or finds it all 0."""
    if state.start is None:
        return True
    array = side.array(state.start)
    return array is not None and not array.astype(bool).any()


def one_sided_update(variables: VariableMatches, one_sided: list[StatePair]) -> Report | None:
    """A finding for the first variable, or optimizer's state, that only one side changes."""
    for owners, kind, ours, theirs in one_sided:
        side, kept = (variables.candidate, ours) if ours.end else (variables.reference, theirs)
        both = (
            variables.candidate.parameters[owners.ours],
            variables.reference.parameters[owners.theirs],
        )
        # A step that is written by hand keeps its state where it cannot be seen.
        if kind == GRADIENT or (kind != OWN and not all(map(_settings_of, both))):
            continue
        start, end = kept.start, kept.end
        if start and end and not compare(side.value(start), side.value(end), EXACT).excess:
            continue
        node, other = (
            last.node if (last := state.end or owner.new_value) else first_use(owner.value)
            for state, owner in zip((ours, theirs), both, strict=True)
        )
        who = "candidate" if ours.end else "reference"
        return Report.parting(node, other, f"only the {who} updates {kept.name}")
    return None
