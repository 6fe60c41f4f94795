"""Explains wrong gradients when one run adds them up over other micro-batches than the other.

No step of such a backward pass has the other run's values, so no node can be proved wrong.
"""

from __future__ import annotations

import math

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.parts import count_parts
from stepper.analysis.diff.results import Recorded
from stepper.analysis.diff.sides import stand_in
from stepper.analysis.diff.starts import Beside, Starts
from stepper.analysis.report import Report, about
from stepper.analysis.tolerance import Tolerance
from stepper.closure import upstream
from stepper.engine.traits import settings_of
from stepper.graph import Node, Tensor, Value
from stepper.text import abridged
from stepper.values.dtypes import widened

_SPLIT = "the runs split the batch differently"


def splits_otherwise(first: Recorded, second: Recorded) -> bool:
    """Whether a call has several losses, on batches of other sizes than the other call's."""
    closures = first.closure, second.closure
    is_accumulated = len(first.losses) * len(second.losses) > 1
    return is_accumulated and bool(count_parts(*closures) or count_parts(*closures[::-1]))


def wrong_accumulation(starts: Starts, gradients: list[Beside]) -> Report:
    """The report on gradients that differ, at the line of the loss that is accumulated."""
    sides = starts.reference, starts.candidate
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
        if node.word == "dropout" or settings_of(node).get("dropout")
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


def _forward(side: Recorded) -> list[Node]:
    """The nodes that the losses are computed by."""
    return side.closure.sorted(upstream(side.losses) & side.closure.position.keys())


def _unequal_counts(side: Recorded) -> dict[Tensor, float]:
    """Each micro-batch's number of labels, unless they are all the same."""
    # A loss over labels gives its count as a second result, and its gradient divides by that.
    tensors = (t for node in _forward(side) if node.word == "label_loss" for t in node.outputs[1:])
    counts = {tensor: float(side.value(tensor)) for tensor in tensors}
    return counts if len(set(counts.values())) > 1 else {}


def _with_equal_counts(side: Recorded) -> Recorded:
    """The call as it would be if every label weighed the same."""
    if not (counts := _unequal_counts(side)):
        return side
    mean = np.asarray(np.mean([*counts.values()]))
    return side.with_values({tensor: stand_in(side.run.root, tensor, mean) for tensor in counts})


def _common_factor(
    gradients: list[Beside], reference: Recorded, candidate: Recorded
) -> float | None:
    """The number that turns all of the reference's gradients into the candidate's, if one does.

    It is exactly 1 if they agree.
    """
    theirs = ours = both = rtol = 0.0
    for link in (each.ends for each in gradients if each.ends):
        values: tuple[Value, Value] = (
            link.their_view.of(reference.value(link.theirs)),
            link.our_view.of(candidate.value(link.ours)),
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
