"""Puts a report's page together: gathers its parts, and fills the templates with them.

Every value is escaped, and cut to a bounded length.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stepper.analysis.nonfinite.check import unscaled
from stepper.analysis.nonfinite.origins import argument_tensors, result_tensors
from stepper.analysis.report import Report, Site, caveats_of, evidence_of
from stepper.analysis.report.quantisation import decibels, worst_respect
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError
from stepper.graph import Element, Node, Value
from stepper.page.charts import CHART_HEIGHT, CHART_WIDTH, Chart, charts_of
from stepper.page.heat_map import HeatMap, map_of_differences, map_of_nonfinite
from stepper.page.structure import BOX_HEIGHT, BOX_WIDTH, Diagram, Row, draw, rows_of
from stepper.page.summaries import ValueSummary, summarize
from stepper.saving.saver import with_body_nodes
from stepper.sharing.calls import TrimmedCall, redactor_for, trimmed
from stepper.sharing.text import Redactor
from stepper.text import counted, printable
from stepper.version import __version__

_LONGEST_TEXT = 1000
#: The most rows in a table, and the most nodes that are marked in the tree of modules.
MOST_IN_A_TABLE = 200
_COSTLIEST = 3
_SOURCE = re.compile(r"(.+?):(\d+): (.+)")


def page_of(report: Report, run: Run | None, title: str) -> str:
    """A report as a whole HTML document. Given the report's call, it also shows the graph."""
    templates = Environment(
        loader=PackageLoader("stepper.page", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "short": _short,
        "counted": counted,
        "decibels": decibels,
        "worst_respect": worst_respect,
        "commas": "{:,}".format,
        "percent": "{:.0%}".format,
    }
    templates.globals |= {
        "BOX": (BOX_WIDTH, BOX_HEIGHT),
        "CHART": (CHART_WIDTH, CHART_HEIGHT),
        "MOST": MOST_IN_A_TABLE,
    }
    reference = report.against and report.against.reference
    redactor = redactor_for([each for each in (run, reference) if each], report)
    report = redactor.report(report)
    return templates.get_template("page.html").render(
        report=report, page=contents_of(report, run, redactor), title=title, version=__version__
    )


def _as_text(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(_short(value, _LONGEST_TEXT))
    return value


def _short(text: str, most: int) -> str:
    """Text without its middle if it is too long. A name's end says more than its start."""
    start = most // 3
    return text if len(text) <= most else f"{text[:start]}…{text[start + 1 - most :]}"


class Excerpt(NamedTuple):
    """A source line that the report names."""

    file: str
    line: str
    code: str


@dataclass
class Contents:
    """The parts of a page. Any that the report and its call have no data for stays empty."""

    facts: list[tuple[str, str]]
    notes: list[str]
    charts: list[Chart] = field(default_factory=list)
    #: Whether a point of a chart may stand for several calls.
    joins_calls: bool = False
    #: By whose they are: "" for the report's own node, and "reference".
    excerpts: dict[str, Excerpt] = field(default_factory=dict)
    diagram: Diagram | None = None
    heat_map: HeatMap | None = None
    tree: Row | None = None


def contents_of(report: Report, run: Run | None, redactor: Redactor) -> Contents:
    """Gather the parts of a page. If the report names a node, this runs the call again."""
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
            contents.diagram = diagram = draw(report, site, call.run.closure)
            values = PageValues(report, site, call, [box.element for box in diagram.boxes])
        diagram.label(values.summaries)
        contents.heat_map, unhealthy = values.heat_map, values.unhealthy
    gaps = report.local_gap, report.output_gap, report.whole_run_gap
    if report.compared is not None and report.compared.gap in gaps:
        is_local = report.compared.gap == report.local_gap
        subject = "On the reference's own inputs, it" if is_local else "It"
        contents.heat_map = map_of_differences(report.compared, subject)
    if run is not None:
        contents.tree = _tree(report, run, unhealthy)
    contents.excerpts = _excerpts(report)
    # The diagram has the path, and an excerpt its line.
    shown = {"{}:{}: {}".format(*each) for each in contents.excerpts.values()}
    contents.facts = [
        (label, text)
        for label, text in evidence_of(report)
        if text not in shown and not (label == "path" and contents.diagram)
    ]
    return contents


def _excerpts(report: Report) -> dict[str, Excerpt]:
    sources = {"": report.source, "reference": (report.reference or {}).get("source")}
    found = {whose: _SOURCE.fullmatch(source or "") for whose, source in sources.items()}
    return {whose: Excerpt(*match.groups()) for whose, match in found.items() if match}


def _tree(report: Report, run: Run, unhealthy: set[Node]) -> Row | None:
    nodes = with_body_nodes(run.closure.order)
    by_name = {row["node"]: "among the costliest" for row in report.ranking[:_COSTLIEST]}
    by_name |= {row["node"]: "in float32" for row in report.kept[:MOST_IN_A_TABLE]}
    marks = {node: by_name[node.name] for node in nodes if node.name in by_name}
    return rows_of(nodes, report.site.node if report.site else None, marks, unhealthy)


class PageValues:
    """Runs a copy of a call, and summarizes the values of the tensors and nodes that are drawn.

    In a loop, they are the values of the iteration that the report is about. No value is kept.
    """

    def __init__(
        self, report: Report, site: Site, call: TrimmedCall, wanted: Collection[Element]
    ) -> None:
        self.summaries: dict[Element, ValueSummary] = {}
        #: The nodes that gave a NaN or an Inf, in any pass.
        self.unhealthy: set[Node] = set()
        self.heat_map: HeatMap | None = None
        run = call.run
        #: The range of these would be that of the zeros that stand for what is not read.
        self._partial = {*call.masks, *(tensor.node for tensor in call.masks)}
        self._report, self._site, self._backend = report, site, run.backend
        self._wanted = set(wanted)
        trial = (unscaled(run) if report.at_any_scale else run).trial(muted=True)
        # What comes after a failure has no value, and so none is shown.
        with suppress(StepperError):
            try:
                trial.advance(self._watch)
            except OpError as error:
                frame = trial.frames[-1]
                if Site(frame.path, error.op) == site:
                    self._note_arguments(frame, site.node)

    def _watch(self, frame: Frame, node: Node) -> None:
        results = frame.results(node)
        bad = [value for value in results if not self._backend.all_finite(value)]
        if bad:
            self.unhealthy.add(node)
        if frame.path not in ((), self._site.path):
            return
        for tensor, value in zip(node.outputs, results, strict=False):
            self._note(tensor, value)
        if results:
            self._note(node, (bad or results)[0])
        is_site = Site(frame.path, node) == self._site
        if is_site or not self._wanted.isdisjoint(node.outputs):
            self._note_arguments(frame, node)
        if is_site:
            self._note_results(node, results)

    def _note(self, element: Element | None, value: Value) -> None:
        if element is not None and element in self._wanted:
            summary = summarize(self._backend.to_numpy(value))
            has_no_range = element in self._partial and not summary.health
            self.summaries[element] = ValueSummary(summary.kind) if has_no_range else summary

    def _note_arguments(self, frame: Frame, node: Node) -> None:
        """Summarize a node's inputs as it got them, since a variable may have been updated."""
        for tensor, value in zip(argument_tensors(node), frame.arguments(node), strict=False):
            self._note(tensor, value)

    def _note_results(self, node: Node, results: list[Value]) -> None:
        report = self._report
        for tensor, value in zip(result_tensors(node), results, strict=False):
            if tensor is not None and tensor.name == report.tensor:
                self._note(node, value)
                if report.index is not None:
                    array = self._backend.to_numpy(value)
                    self.heat_map = map_of_nonfinite(tensor.name, array, report.index)
