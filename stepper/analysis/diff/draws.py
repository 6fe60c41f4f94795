"""Gives two runs the same random numbers, so that chance does not tell them apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from stepper.analysis.diff.sides import on_outputs, with_feeds
from stepper.analysis.report import Report, called
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.traits import GENERATOR, traits_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value

#: The attributes that change a distribution, each with the value that it has if it is not given.
_PARAMETERS = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0}


def is_random(node: Node) -> bool:
    """Whether a node may draw random numbers, itself or in a body."""
    has_stream = not all(state.is_variable for state in node.updates)
    return has_stream or GENERATOR in node.attrs or traits_of(node).random


def draws_of(call: Run, after_each: Stop | None = None) -> dict[Tensor, Value]:
    """The stored values of a call's draws that depend on nothing but a shape, in order.

    Only those can be handed to another run. Dropout's result would hide an error in its input.
    """
    nodes = (node for node in call.closure.order if node not in call.closure.cut)
    tensors = [node.outputs[0] for node in nodes if traits_of(node).random]
    if not tensors:
        return {}
    run = with_feeds(call, {}, tensors).trial(muted=True)
    # The comparison will meet any error too, and report it.
    with suppress(OpError):
        run.advance(after_each)
        return {tensor: run.root.value(tensor) for tensor in tensors}
    return {}


def shared_draws(reference: Run, candidate: Run) -> dict[Tensor, Value]:
    """For each draw of the candidate, the reference's next one of that distribution and shape."""
    waiting, shared, backend = defaultdict(list), {}, candidate.backend
    for tensor, stored in draws_of(reference).items():
        value = reference.backend.to_numpy(stored)
        waiting[_distribution(tensor.node), np.shape(value)].append(value)

    def share(frame: Frame, tensor: Tensor) -> None:
        # One draw can decide the shape of the next, as durations do in speech.
        if traits_of(tensor.node).random:
            own = frame.value(tensor)
            if values := waiting[_distribution(tensor.node), np.shape(backend.to_numpy(own))]:
                shared[tensor] = backend.from_numpy(values.pop(0), tensor, own)
                frame.substitute(tensor.node, tensor.slot, shared[tensor])

    if waiting:
        draws_of(candidate, on_outputs(share))
    return shared


def _distribution(node: Node) -> Hashable:
    return node.word, *(node.attrs.get(*parameter) for parameter in _PARAMETERS.items())


def left_to_chance(node: Node) -> Report:
    """The verdict on outputs that differ where two sides could not be given the same draws."""
    report = Report.cannot_tell(
        f"node {called(node)} draws random numbers that the other side cannot be given, and the "
        "outputs differ. Turn its randomness off, or make its random numbers an input."
    )
    report.draws_random = True
    return report
