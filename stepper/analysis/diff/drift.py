"""How the error builds up when the candidate runs on its own."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from stepper.analysis.diff.layouts import closest_layout, numbers, with_masks_of
from stepper.analysis.diff.pairing import Pairing
from stepper.analysis.diff.sides import on_outputs, share_of_memory
from stepper.analysis.tolerance import compare
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.errors import OpError
from stepper.graph import Tensor


class Drift(NamedTuple):
    """How far a tensor is from its pair in a plain run, as a multiple of the tolerance."""

    tensor: Tensor
    theirs: Tensor
    #: The largest error among the node's inputs, and the tensor's own.
    before: float
    after: float


def drift_of(pairing: Pairing, watch: Stop | None) -> list[Drift]:
    """The error of each tensor that pairs, in order, up to any failure."""
    errors: dict[Tensor, float] = {}
    drifts = []

    def measure(frame: Frame, ours: Tensor) -> None:
        before = errors[ours] = max((errors.get(t, 0.0) for t in ours.node.inputs), default=0.0)
        if (theirs := pairing.outputs.get(ours, pairing.pairs.get(ours))) is not None:
            expected = pairing.reference.value(theirs)
            actual = pairing.backend.to_numpy(frame.value(ours))
            if (left := numbers(expected)) is not None and (right := numbers(actual)) is not None:
                expected = with_masks_of(right, closest_layout(left, right))
            errors[ours] = compare(expected, actual, pairing.tolerance(theirs, ours)).excess
            drifts.append(Drift(ours, theirs, before, errors[ours]))

    with suppress(OpError):
        trial = pairing.call.trial(muted=True, memory_limit=share_of_memory(pairing.call))
        trial.advance(in_turn(on_outputs(measure), watch))
    return drifts
