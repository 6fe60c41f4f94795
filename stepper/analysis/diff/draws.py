"""Gives two runs the same random numbers, so that chance does not tell them apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.report import Report, called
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


def draws_of(call: Run) -> dict[Tensor, Value]:
    """The stored values of a call's draws that depend on nothing but a shape, in order.

    Only those can be handed to another run. Dropout's result would hide an error in its input.
    """
    nodes = (node for node in call.closure.order if node not in call.closure.cut)
    tensors = [node.outputs[0] for node in nodes if traits_of(node).random]
    if not tensors:
        return {}
    run = with_feeds(call, {}, tensors).trial(muted=True)
    try:
        run.advance()
    except OpError:
        # The comparison will meet the same error, and report it.
        return {}
    return {tensor: run.root.value(tensor) for tensor in tensors}


def shared_draws(reference: Run, candidate: Run) -> dict[Tensor, Value]:
    """For each draw of the candidate, the reference's next one of that distribution and shape."""

    def kind(tensor: Tensor, value: Value) -> Hashable:
        node = tensor.node
        parameters = (node.attrs.get(*parameter) for parameter in _PARAMETERS.items())
        return node.word, np.shape(value), *parameters

    waiting = defaultdict(list)
    for tensor, stored in draws_of(reference).items():
        value = reference.backend.to_numpy(stored)
        waiting[kind(tensor, value)].append(value)
    shared, backend = {}, candidate.backend
    for tensor, stored in draws_of(candidate).items() if waiting else ():
        if values := waiting[kind(tensor, backend.to_numpy(stored))]:
            shared[tensor] = backend.from_numpy(values.pop(0), tensor, stored)
    return shared


def left_to_chance(node: Node) -> Report:
    """The verdict on outputs that differ where two sides could not be given the same draws."""
    report = Report.cannot_tell(
        f"node {called(node)} draws random numbers that the other side cannot be given, and the "
        "outputs differ. Turn its randomness off, or make its random numbers an input."
    )
    report.draws_random = True
    return report
