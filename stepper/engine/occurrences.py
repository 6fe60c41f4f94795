"""The values that a tensor has had so far in a call. In a loop it has one for each pass."""

from __future__ import annotations

from collections.abc import Container
from copy import copy
from dataclasses import replace

import numpy as np

from stepper.engine.descent import Descent
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import NotComputedError
from stepper.graph import Node, Tensor, Value, only_tensor
from stepper.text import counted


def occurrence(run: Run, name: str, number: int) -> tuple[Tensor, Value]:
    """A tensor and its value, in numpy form, from the time that it was computed, counting from 0.

    Passes that are over are computed again on the side, so the run stays where it is.
    """
    named = (graph.find(name) for graph in run.closure.graph.with_bodies())
    tensors = {tensor.node: tensor for tensor in map(only_tensor, filter(None, named))}
    found: list[tuple[Tensor, Value]] = []
    count = 0

    def is_wanted(frame: Frame, node: Node) -> bool:
        nonlocal count
        if node in tensors and frame.has_value(tensors[node]):
            if count == number:
                found.append((tensors[node], run.backend.to_numpy(frame.value(tensors[node]))))
            count += 1
        return bool(found)

    def replay(frame: Frame, node: Node, last_pass: int | None = None) -> None:
        if not found and node not in frame.schedule.idle and _holds(node, tensors):
            aside, descent = copy(frame), Descent[Frame](node, frame.arguments(node))
            aside.context = replace(frame.context, touched=set(), updated=set())
            try:
                descent.run(aside, is_wanted, last_pass)
            finally:
                descent.close()

    with np.errstate(all="ignore"):
        for frame in run.frames:
            for node in frame.done:
                replay(frame, node)
                if found or is_wanted(frame, node):
                    return found[0]
            if frame.descent is not None and frame.descent.passes_over:
                replay(frame, frame.descent.node, frame.descent.passes_over)
    if found:
        return found[0]
    raise NotComputedError(
        f"{name} has been computed {counted(count, 'time')} so far, so it has no value number "
        f"{number}. The first is number 0."
    )


def _holds(node: Node, wanted: Container[Node]) -> bool:
    return any(inner in wanted for body in node.bodies for inner in body.all_nodes())
