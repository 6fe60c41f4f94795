"""Fills the templates. Every value is escaped, and cut to a bounded length."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stepper.analysis.report import Report
from stepper.analysis.report.quantisation import decibels, worst_respect
from stepper.engine.run import Run
from stepper.page.charts import CHART_HEIGHT, CHART_WIDTH
from stepper.page.contents import MOST_IN_A_TABLE, contents_of
from stepper.page.drawing import BOX_HEIGHT, BOX_WIDTH
from stepper.sharing.calls import redactor_for
from stepper.text import counted, printable
from stepper.version import __version__

_LONGEST_TEXT = 1000


def page_of(report: Report, run: Run | None, title: str) -> str:
    """A report as a whole HTML document. With the call that it is about, it shows more."""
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
