"""Going over what a call has computed so far. In a loop a tensor has a value for each pass."""

from __future__ import annotations

from collections.abc import Callable, Container
from copy import copy
from dataclasses import replace

import numpy as np

from stepper.engine.descent import Descent
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.errors import NotComputedError
from stepper.graph import Node, Tensor, Value, only_tensor
from stepper.text import counted


def revisit(run: Run, visit: Stop, opens: Callable[[Node], bool]) -> None:
    """Visit each node that has run, in the order that they did, until `visit` says to stop.

    For the loops, branches and calls that it `opens`, the passes that are over are computed again
    on the side. The run stays where it is, and no effect fires twice.
    """
    stopped = False

    def stops_in(frame: Frame, node: Node, last_pass: int | None = None) -> bool:
        if not node.bodies or node in frame.schedule.idle or not opens(node):
            return False
        aside, descent = copy(frame), Descent[Frame](node, frame.arguments(node))
        aside.context = replace(frame.context, touched=set(), updated=set())
        try:
            descent.run(aside, watch, last_pass)
        finally:
            descent.close()
        return stopped

    def watch(frame: Frame, node: Node) -> bool:
        nonlocal stopped
        stopped = bool(visit(frame, node))
        return stopped

    with np.errstate(all="ignore"):
        for frame in run.frames:
            if any(stops_in(frame, node) or watch(frame, node) for node in frame.done):
                return
            descent = frame.descent
            if (
                descent
                and descent.passes_over
                and stops_in(frame, descent.node, descent.passes_over)
            ):
                return


def occurrence(run: Run, name: str, number: int) -> tuple[Tensor, Value]:
    """A tensor, and in numpy form one of the values that it has had, counting from 0."""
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

    revisit(run, is_wanted, lambda node: _holds(node, tensors))
    if found:
        return found[0]
    raise NotComputedError(
        f"{name} has been computed {counted(count, 'time')} so far, so it has no value number "
        f"{number}. The first is number 0."
    )


def _holds(node: Node, wanted: Container[Node]) -> bool:
    return any(inner in wanted for body in node.bodies for inner in body.all_nodes())
