"""All that a page shows. What a report and its call do not have is left out."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stepper.analysis.report import Report, caveats_of, evidence_of
from stepper.engine.run import Run
from stepper.graph import Node
from stepper.page.charts import Chart, charts_of
from stepper.page.drawing import Drawing, draw
from stepper.page.heat_map import HeatMap, map_of_differences
from stepper.page.replay import Replay
from stepper.page.tree import Row, rows_of
from stepper.sharing.calls import trimmed
from stepper.sharing.text import Redactor

#: A table has so many rows at most, and so many nodes are marked in the tree.
MOST_IN_A_TABLE = 200
_COSTLIEST = 3
_SOURCE = re.compile(r"(.+?):(\d+): (.+)")


class Excerpt(NamedTuple):
    """A line that the report names."""

    file: str
    line: str
    code: str


@dataclass
class Contents:
    """The parts of a page."""

    facts: list[tuple[str, str]]
    notes: list[str]
    charts: list[Chart] = field(default_factory=list)
    #: Whether a point of a chart may stand for several calls.
    joins_calls: bool = False
    #: By whose they are: "" for the report's own node, and "reference".
    excerpts: dict[str, Excerpt] = field(default_factory=dict)
    drawing: Drawing | None = None
    heat_map: HeatMap | None = None
    tree: Row | None = None


def contents_of(report: Report, run: Run | None, redactor: Redactor) -> Contents:
    """Gather the parts. If the report names a node, the call is replayed."""
    # These have tables of their own.
    notes = [*replace(report, ranking=[], outputs=[]).notes, *caveats_of(report)]
    contents = Contents([], notes)
    if report.history:
        contents.charts = charts_of(report.history)
        contents.joins_calls = any(first < last for first, last in report.history["spans"])
    other = report.against and report.against.reference
    if other and report.quantised == "reference":
        run, other = other, run
    site, unhealthy = report.site, set()
    if site is not None and run is not None and site.outermost in run.closure.position:
        with trimmed([run], report, redactor) as (call,):
            contents.drawing = drawing = draw(report, site, call.run.closure)
            replay = Replay(report, site, call, [box.element for box in drawing.boxes])
        drawing.label(replay.readings)
        contents.heat_map, unhealthy = replay.heat_map, replay.unhealthy
    gaps = report.local_gap, report.output_gap, report.whole_run_gap
    if report.compared is not None and report.compared.gap in gaps:
        is_local = report.compared.gap == report.local_gap
        subject = "On the reference's own inputs, it" if is_local else "It"
        contents.heat_map = map_of_differences(report.compared, subject)
    if run is not None:
        contents.tree = _tree(report, run, unhealthy)
    contents.excerpts = _excerpts(report)
    # The drawing has the path, and an excerpt its line.
    shown = {"{}:{}: {}".format(*each) for each in contents.excerpts.values()}
    contents.facts = [
        (label, text)
        for label, text in evidence_of(report)
        if text not in shown and not (label == "path" and contents.drawing)
    ]
    return contents


def _excerpts(report: Report) -> dict[str, Excerpt]:
    sources = {"": report.source, "reference": (report.reference or {}).get("source")}
    found = {whose: _SOURCE.fullmatch(source or "") for whose, source in sources.items()}
    return {whose: Excerpt(*match.groups()) for whose, match in found.items() if match}


def _tree(report: Report, run: Run, unhealthy: set[Node]) -> Row | None:
    order = run.closure.order
    bodies = dict.fromkeys(g for node in order for body in node.bodies for g in body.with_bodies())
    nodes = [*order, *(node for body in bodies for node in body.nodes.values())]
    by_name = {row["node"]: "among the costliest" for row in report.ranking[:_COSTLIEST]}
    by_name |= {row["node"]: "in float32" for row in report.kept[:MOST_IN_A_TABLE]}
    marks = {node: by_name[node.name] for node in nodes if node.name in by_name}
    return rows_of(nodes, report.site.node if report.site else None, marks, unhealthy)
