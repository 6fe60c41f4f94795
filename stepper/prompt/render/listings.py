"""The tables of `lt`, `list_tensors` and `list_profile`, and those printed at the end of a call."""

from __future__ import annotations

from collections.abc import Sequence
from os.path import basename

from stepper.analysis.modules.flow import DataFlow
from stepper.analysis.profile import Cost
from stepper.engine.frame import Frame
from stepper.engine.node_stepper import NodeStepper
from stepper.graph import FramePath, Node, Tensor
from stepper.prompt.render import nodes
from stepper.prompt.render.tables import columns, cropped, short_op, short_value
from stepper.prompt.render.tensors import health, summary
from stepper.text import counted, size_text
from stepper.values.arrays import describe, is_opaque, leaves, size_of

_MOST_AT_END = 20


def _cut(shown: int, total: int, advice: str) -> list[str]:
    return [f"Showing {shown:,} of {total:,}. {advice}"] if shown < total else []


def _fits(table: Sequence[Sequence[str]], width: int | None) -> bool:
    return width is None or max(map(len, columns(table, indent="  "))) <= width


def order_lines(
    stepper: NodeStepper,
    frame: Frame,
    shown: Sequence[Node],
    total: int,
    width: int | None,
    current: Node | None = None,
) -> list[str]:
    """What `lt` prints: some of the `total` nodes, the current one, and the legend."""
    following = next(frame.pending(), None)
    rows = nodes.rows(stepper, frame, shown, following, width) or ["  No nodes."]
    notes = _cut(len(shown), total, "lt NAME or lt -l FIRST -u LAST shows others.")
    if current is not None and current is not following:
        arrow = ", and --> is at the next to run" if following in shown else ""
        notes.append(f"The current node is row {frame.closure.position[current] + 1}{arrow}.")
    return [*nodes.place_of(frame), *rows, *notes, "", *nodes.LEGEND]


def fetch_lines(stepper: NodeStepper) -> list[str]:
    """A row for each fetch of a call that has ended."""
    run = stepper.run
    fetched = [fetch for fetch in leaves(run.fetches) if isinstance(fetch, Tensor)]
    table = [
        [t.name, summary(run.backend.to_numpy(run.root.value(t)))] for t in fetched[:_MOST_AT_END]
    ]
    return [*columns(table, indent="  "), *_cut(len(table), len(fetched), "run_info lists them.")]


def passing_lines(name: str, passing: Sequence[tuple[FramePath, Tensor]]) -> list[str]:
    """A table of the tensors that passed the filter of `run -f NAME`."""
    table = [[t.name, t.node.op, " > ".join(map(str, path))] for path, t in passing[:_MOST_AT_END]]
    return [
        f"{counted(len(passing), 'tensor')} passed the filter {name}:",
        *columns(table, indent="  "),
        *_cut(len(table), len(passing), f"list_tensors -f {name} lists them."),
        "`why` names the origin of a NaN or an Inf, and `restart` rewinds this call.",
    ]


def tensor_table(
    tensors: Sequence[tuple[Frame, Tensor]], total: int, flow: DataFlow, width: int | None
) -> list[str]:
    """A table of some of `total` tensors, with their sizes and health."""
    table = [["Tensor", "Op", "Type", "Size", "Health"]]
    for frame, tensor in tensors:
        value = frame.context.backend.to_numpy(frame.value(tensor))
        state = health(value, tensor, flow)
        facts = ["?", "?"] if is_opaque(value) else [size_text(size_of(value)), state]
        table.append([tensor.name, tensor.node.op, describe(value), *facts])
    if not _fits(table, width):
        table = [[n, cropped(short_op(op), 12), short_value(t), *rest] for n, op, t, *rest in table]
    lines = columns(table, right=(3,), indent="  ", width=width) if tensors else []
    return [
        f"{counted(total, 'tensor')}:",
        *lines,
        *_cut(len(tensors), total, "Narrow it with -n."),
    ]


def profile_table(
    rows: Sequence[Cost], grouped_by: str | None, most: int, width: int | None
) -> list[str]:
    """A table of the first `most` costs, each with its share of the time."""
    seconds, count = sum(row.seconds for row in rows), sum(row.nodes for row in rows)
    title = {None: "Node", "op_type": "Op type", "line": "Source line"}[grouped_by]
    table = [
        [title, "Time", "Share", "Bytes", *(["Nodes"] if grouped_by else ["Op type", "Source"])]
    ]
    for row in rows[:most]:
        numbers = [
            f"{row.seconds * 1e3:.3f} ms",
            f"{row.seconds / (seconds or 1):.1%}",
            size_text(row.bytes),
        ]
        table.append(
            [
                row.name or "unknown",
                *numbers,
                *([str(row.nodes)] if grouped_by else [row.op, row.source]),
            ]
        )
    if not grouped_by and not _fits(table, width):
        table = [[*row[:4], cropped(short_op(row[4]), 12), basename(row[5])] for row in table]
    if not any(row[-1] for row in table[1:]):
        table[0].pop()
    total = f"Profile of {counted(count, 'node')}, {seconds * 1e3:.3f} ms in all:"
    return [
        total,
        *columns(table, right=(1, 2, 3), indent="  ", width=width),
        *_cut(most, len(rows), "Narrow it with -n."),
    ]
