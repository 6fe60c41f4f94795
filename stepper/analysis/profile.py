"""The time and bytes that a run's nodes took."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stepper.engine.frame import Frame
from stepper.graph import Node


class Cost(NamedTuple):
    """The time and the memory that a node, or a group of nodes, takes."""

    name: str
    op: str
    source: str
    nodes: int
    seconds: float
    bytes: int


def costs(frame: Frame, wanted: Callable[[Node], bool]) -> list[Cost]:
    """One row for each node that has run, in order. A loop's time includes its bodies'."""
    return [
        Cost(
            node.name,
            node.op,
            f"{node.source.file}:{node.source.line}" if node.source else "",
            1,
            seconds,
            sum(map(frame.size_of, node.outputs)),
        )
        for node, seconds in frame.done.items()
        if wanted(node)
    ]


def devices(frame: Frame, node: Node) -> set[str]:
    """Where the results of a node that has run are or, if it gives none, its inputs."""
    tensors = filter(frame.has_value, node.outputs or node.inputs)
    values = [*map(frame.value, tensors)] or [None]
    return {*map(frame.context.backend.device_of, values)}


def totals(rows: Iterable[Cost], key: Callable[[Cost], str]) -> list[Cost]:
    """The rows added up, in one group for each key."""
    groups: dict[str, Cost] = {}
    for row in rows:
        name = key(row)
        total = groups.get(name, Cost(name, "", "", 0, 0.0, 0))
        groups[name] = total._replace(
            nodes=total.nodes + 1,
            seconds=total.seconds + row.seconds,
            bytes=total.bytes + row.bytes,
        )
    return list(groups.values())


def chrome_trace(rows: Iterable[Cost]) -> dict[str, Any]:
    """The rows end to end, since the time spent at the prompt between them is of no interest."""
    events, start = [], 0.0
    for row in rows:
        microseconds = row.seconds * 1e6
        details = {"op": row.op, "bytes": row.bytes, "source": row.source}
        where = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": microseconds}
        events.append({"name": row.name, "cat": row.op, **where, "args": details})
        start += microseconds
    return {"traceEvents": events, "displayTimeUnit": "ms"}
