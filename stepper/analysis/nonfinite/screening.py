"""A first, cheap look for NaN and Inf, which is all that a healthy run needs."""

from __future__ import annotations

from stepper.analysis.nonfinite.overflows import hidden_overflow
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor


def _carried(schedule: Schedule) -> set[Tensor]:
    """The tensors that need no look, since a later one would show their NaNs and Infs."""
    carried: set[Tensor] = set()
    for node in schedule.steps.keys() - schedule.idle:
        if (shows := traits_of(node).shows) != "none":
            carried.update(node.inputs if shows == "all" else node.inputs[:1])
    return carried


def nodes_run_cleanly(run: Run, watch: Stop | None) -> int | None:
    """How many nodes ran, if none failed or overflowed, and no value had a NaN or an Inf."""
    if any(run.context.overrides.values()):
        return None
    all_finite, carried, count = run.backend.all_finite, _carried(run.root.plan), 0

    def is_spoiled(frame: Frame, node: Node) -> bool:
        nonlocal count
        count += 1
        if watch is not None:
            watch(frame, node)
        held, updates = frame.handles.held, () if node in frame.schedule.idle else node.updates
        values = [held.get(tensor) for tensor in node.outputs if tensor not in carried]
        values += [frame.journal.after(s, node) for s in updates if s.is_variable]
        return not all(map(all_finite, values)) or hidden_overflow(frame, node) is not None

    try:
        return None if run.trial().advance(is_spoiled) else count
    except OpError:
        return None
