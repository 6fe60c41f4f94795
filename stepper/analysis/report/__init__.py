"""What `check`, `why`, `diff` and `precision` found.

A `Report` is a core and a section for each command. A section is a dataclass with its own fields
and a method that prints them. The report inherits them all, so its attributes and JSON are flat.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepper.analysis.report.check import CheckSection, ScriptSection
from stepper.analysis.report.core import FailureGroup, FeedsSection, Kind, by_node
from stepper.analysis.report.diff import DiffSection, Drift, Gap, TwoProgramsSection, gap_text
from stepper.analysis.report.precision import Kept, PrecisionSection
from stepper.analysis.report.quantisation import QuantisationSection
from stepper.analysis.tolerance import Limits
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import FramePath, Node, Tensor, Value
from stepper.text import abridged, printable

__all__ = [
    "Against",
    "Compared",
    "Drift",
    "FailureGroup",
    "Gap",
    "Kept",
    "Kind",
    "Report",
    "Site",
    "about",
    "about_failure",
    "by_node",
    "called",
    "caveats_of",
    "evidence_of",
    "gap_text",
    "report_error",
]


class Site(NamedTuple):
    """A node, with the passes of the loops, branches and functions that it runs inside."""

    path: FramePath
    node: Node

    @property
    def outermost(self) -> Node:
        """The top-level node whose body holds this one, or this one if it is at the top level."""
        return self.path[0].node if self.path else self.node

    @property
    def frames(self) -> list[dict[str, Any]]:
        """The loops, branches and calls around the node, as a report lists them."""
        return [{"node": place.node.name, "iteration": place.iteration} for place in self.path]


class Against(NamedTuple):
    """What `diff` compared a call with, and at which tolerances."""

    #: None if the call was compared with the framework's own run of the same model.
    reference: Run | None
    limits: Limits


class Compared(NamedTuple):
    """The two numpy values that a gap was measured between."""

    gap: Gap
    expected: Value
    actual: Value


# A dataclass takes its bases' fields from the last base to the first, and the JSON has that order.
@dataclasses.dataclass
class Report(
    FeedsSection,
    ScriptSection,
    QuantisationSection,
    PrecisionSection,
    TwoProgramsSection,
    DiffSection,
    CheckSection,
):
    """What `check`, `why`, `diff` or `precision` found: a verdict and its evidence.

    It is truthy if nothing is wrong. `str()` gives the text that the command line prints.

    >>> report = st.check(sess, st.log(-1.0, name="y"))
    >>> bool(report), report.status, report.summary
    (False, 1, 'NaN starts at node "y" (Log).')
    """

    #: For a saved call whose verdict is different now: the summary that it was saved with.
    when_saved: str | None = None

    # The remaining fields hold live objects, which JSON and pickle leave out.
    #: The node that `node` names and the error that `cause` describes, for the prompt to go to.
    site: Site | None = dataclasses.field(default=None, repr=False, compare=False)
    error: OpError | None = dataclasses.field(default=None, repr=False, compare=False)
    #: From `diff` at the command line or the prompt: the other side, to be saved with this one.
    against: Against | None = dataclasses.field(default=None, repr=False, compare=False)
    #: From `diff`: the values behind the gap that is nearest to the fault, for a page to draw.
    compared: Compared | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, site: Site, kind: Kind, summary: str, tensor: Tensor | None = None) -> Report:
        """A finding at a node."""
        node, forward = site.node, site.node.forward
        tensor = next(iter(node.outputs), None) if tensor is None else tensor
        source = (forward and forward.source) or node.source
        return cls(
            ok=False,
            summary=summary,
            kind=kind,
            node=node.name,
            op=node.op,
            tensor=None if tensor is None else tensor.name,
            frames=site.frames,
            module=node.module or None,
            source=str(source) if source else None,
            forward=forward.name if forward else None,
            site=site,
        )

    @classmethod
    def parting(
        cls, node: Node, counterpart: Node, cause: str, tensor: Tensor | None = None
    ) -> Report:
        """The finding that a candidate's node computes something else than the reference's."""
        summary = f"The models part at node {called(node)}."
        report = cls.at(Site((), node), "mismatch", summary, tensor)
        report.reference, report.cause = about(counterpart), cause or None
        return report

    @classmethod
    def cannot_tell(cls, reason: str) -> Report:
        """Neither a finding nor clean. The reason says what was not seen, and what to do."""
        return cls(False, f"Cannot tell: {reason}", "cannot_tell")

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """The report that `data` describes, where `data` is from `to_dict` or from `--json`.

        >>> data = st.check(sess, st.log(-1.0, name="y")).to_dict()
        >>> st.Report.from_dict(data).node
        'y'
        """
        return cls(**{f.name: data[f.name] for f in dataclasses.fields(cls) if f.name in data})

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not empty, as plain JSON values. It is what `--json` prints.

        >>> data = st.check(sess, st.log(-1.0, name="y")).to_dict()
        >>> data["ok"], data["kind"], data["node"]
        (False, 'nan', 'y')
        """
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        always = () if self.ok else ("kind", "node", "op", "tensor", "frames")
        data = {k: v for k, v in values.items() if k in always or not _is_empty(v)}
        if self.index is not None:
            data["index"] = self.index
        if self.keep is not None:
            data["keep"] = self.keep
        if self.checked is not None:
            data |= {"failed": [*self.failures], "unread": [*self.read_errors]}
        return data | ({"notes": notes} if (notes := self.notes) else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (self.to_dict(),)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def status(self) -> int:
        """The exit status: 0 for clean, 1 for a finding, 2 for "cannot tell"."""
        return 2 if self.kind == "cannot_tell" else int(not self.ok)

    @property
    def notes(self) -> list[str]:
        """The sentences that are printed after the evidence, section by section."""
        is_made_up = bool(self.made_up)
        return [
            *self._check_notes(),
            *self._script_notes(changes_a_result=bool(self.changes)),
            *self._diff_notes(),
            *self._two_programs_notes(),
            *self._precision_notes(worst_feed=self.worst, is_made_up=is_made_up),
            *self._quantisation_notes(keep=self.keep, is_made_up=is_made_up),
            *self._folder_notes(is_precision=bool(self.to), is_quantised=bool(self.quantised)),
            *([f"When it was saved: {self.when_saved}"] if self.when_saved else []),
        ]

    def __str__(self) -> str:
        rows = evidence_of(self)
        width = max((len(label) for label, _ in rows), default=0)
        lines = [f"  {label:<{width}}  {text}" for label, text in rows]
        lines += self._kept_lines()
        return printable("\n".join([self.summary, *lines, *self.notes, *caveats_of(self)]))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | dict) and not value)


def evidence_of(report: Report) -> list[tuple[str, str]]:
    """The labelled rows that are printed under the summary, such as the source and the cause."""
    reference = report.reference or {}
    rows = [
        ("run", report.run and _run_text(report)),
        ("run", report.while_initializing and "one that sets up, and so has no number"),
        ("run", report.after_last_call and "after the last call"),
        ("process", report.process),
        *(("in", f"{frame['node']}, pass {frame['iteration']}") for frame in report.frames),
        ("gradient of", report.forward),
        ("module", report.module),
        ("source", report.source),
        ("cause", report.cause),
        ("first at", report.index and f"{report.tensor}{report.index}"),
        *(("input", f"{name}: {value}") for name, value in report.inputs.items()),
        ("reference", reference and f"{reference['node']} ({reference['op']})"),
        ("  module", reference.get("module")),
        ("  source", reference.get("source")),
        ("path", len(report.path) > 1 and abridged(report.path, " -> ")),
    ]
    return [(label, str(text)) for label, text in rows if text]


def _run_text(report: Report) -> str:
    steps = {
        "optimizer step": report.optimizer_step,
        "after optimizer step": report.after_optimizer_step,
        "the reference's call": report.reference_run,
    }
    parts = (
        f"{words} {number}"
        for words, number in (steps | {"rank": report.rank}).items()
        if number is not None
    )
    return ", ".join([f"#{report.run}", *parts])


def caveats_of(report: Report) -> list[str]:
    """The very last line of the printed report, if the verdict is based on made-up inputs."""
    return [f"This rests on made-up inputs: {', '.join(report.made_up)}."] * bool(report.made_up)


def called(node: Node) -> str:
    """A node as a sentence names it, such as `"log_p" (Log)`."""
    return f'"{node.name}" ({node.op})'


def report_error(error: OpError) -> Report:
    """The finding that a node fails, with its kernel's own reason."""
    report = Report.at(Site(error.path, error.op), "error", f"Node {called(error.op)} fails.")
    report.cause, report.inputs, report.error = error.reason, dict(error.inputs), error
    return report


def about(node: Node) -> dict[str, str]:
    """A node's name, op, module and source line, as a report's fields hold them."""
    facts = {
        "node": node.name,
        "op": node.op,
        "module": node.module,
        "source": str((node.forward and node.forward.source) or node.source or ""),
    }
    return {key: text for key, text in facts.items() if text}


def about_failure(error: OpError) -> dict[str, str]:
    """A failing node and its error's reason, as a report's `later_failure` holds them."""
    return about(error.op) | {"reason": error.reason}
