"""Finds where a gradient is cut off in one recording and not in the other."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.results import Recorded
from stepper.analysis.diff.sides import first_use, made_from
from stepper.analysis.diff.starts import Beside, Starts
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance, compare, compare_arrays
from stepper.closure import reach
from stepper.engine.traits import GRADIENT
from stepper.graph import Node, Role, Tensor
from stepper.text import abridged
from stepper.values.dtypes import widened


def cut_gradient(starts: Starts, lone: list[Beside], paired: list[Beside]) -> Report | None:
    """The place past which one side takes no gradient, if that explains all that are wrong.

    `lone` has what only one side computes, and `paired` the gradients that may differ.
    """
    # Clipping scales all gradients when one changes, so those that only differ so are let pass.
    wrong = [each.owners for each in paired if _differs(starts, each, but_for_scale=True)]
    if not (wrong or lone):
        wrong = [each.owners for each in paired if _differs(starts, each, but_for_scale=False)]
    gradients = [each for each in lone if each.kind == GRADIENT]
    ours = _Cuts(starts.candidate, starts.reference, "candidate").find(
        {each.owners.ours: each.theirs.end for each in gradients if each.theirs.end},
        [link.ours for link in wrong],
    )
    if ours is not None:
        return Report.parting(*ours)
    theirs = _Cuts(starts.reference, starts.candidate, "reference").find(
        {each.owners.theirs: each.ours.end for each in gradients if each.ours.end},
        [link.theirs for link in wrong],
    )
    return theirs and Report.parting(theirs[1], theirs[0], theirs[2])


def _differs(starts: Starts, gradients: Beside, but_for_scale: bool) -> bool:
    assert gradients.ends is not None
    values = starts.values(gradients.ends)
    rtol = Tolerance.of(values).rtol
    peer = starts.reference.gradient_scales[gradients.owners.theirs.node.module]
    expected, actual = map(numbers, values)
    if expected is None or actual is None or expected.shape != actual.shape:
        return True
    expected, actual = widened(expected), widened(actual)
    if but_for_scale and (size := np.abs(actual).sum()):
        actual = actual * (np.abs(expected).sum() / size)
    return compare_arrays(expected, actual, Tolerance(rtol, rtol * peer)).excess > 1


class _Cuts:
    """The search in one side, which may be either."""

    def __init__(self, side: Recorded, other: Recorded, who: str) -> None:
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
        shared = [node.inputs[0] for node in self._other.closure.order if node.word == "detach"]
        for cut in (node for node in self._side.closure.order if node.word == "detach"):
            earlier = reach(cut.inputs, lambda tensor: tensor.node.inputs)
            is_cause = earlier.issuperset(owners) and self._leads_to_a_loss(cut)
            if is_cause and self._counterpart(cut.inputs[0], shared) is None:
                return cut
        return None

    def _leads_to_a_loss(self, cut: Node) -> bool:
        """What is detached only to be logged does not."""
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


def _forward_tensors(side: Recorded) -> list[Tensor]:
    return [tensor for node in side.closure.order if not node.forward for tensor in node.outputs]


def _forward_from(tensor: Tensor) -> list[Tensor]:
    return [later for later in made_from(tensor) if not later.node.forward]
