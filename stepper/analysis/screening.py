"""A first, cheap look for NaN and Inf, which is all that a healthy run needs."""

from __future__ import annotations

from stepper.errors import OpError
from stepper.frame import Frame, Stop
from stepper.graph import Node, Tensor
from stepper.run import Run
from stepper.schedule import Schedule
from stepper.values import all_finite

#: Ops whose output is not finite if one of these inputs is not: all of them, or the first.
_CARRY_ALL = {"add", "sub", "mul", "matmul", "linear", "addmm", "bmm", "mm"}
_CARRY_FIRST = {"div", "neg", "sqrt", "mean", "sum", "reshape", "transpose", "permute"}


def _carried(schedule: Schedule) -> set[Tensor]:
    """The tensors that need no look, since a later one would show their NaNs and Infs."""
    carried: set[Tensor] = set()
    for node in schedule.steps.keys() - schedule.idle:
        word = "" if node.bodies else node.word
        if word in _CARRY_ALL or word in _CARRY_FIRST:
            carried.update(node.inputs if word in _CARRY_ALL else node.inputs[:1])
    return carried


def nodes_run_cleanly(run: Run, watch: Stop | None) -> int | None:
    """How many nodes ran, if none failed and no value at all had a NaN or an Inf."""
    if any(run.context.overrides.values()):
        return None
    expose, carried, count = run.runtime.expose, _carried(run.root.plan), 0

    def is_spoiled(frame: Frame, node: Node) -> bool:
        nonlocal count
        count += 1
        if watch is not None:
            watch(frame, node)
        held, updates = frame.handles.held, () if node in frame.schedule.idle else node.updates
        values = [held.get(tensor) for tensor in node.outputs if tensor not in carried]
        values += [frame.journal.after(s, node) for s in updates if s.is_variable]
        return not all(all_finite(expose(value)) for value in values)

    try:
        return None if run.trial().advance(is_spoiled) else count
    except OpError:
        return None
