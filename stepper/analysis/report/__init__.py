"""What `check`, `why`, `diff` and `precision` found."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from stepper.analysis.report.fields import (
    Against,
    Compared,
    Drift,
    FailureGroup,
    Fields,
    Gap,
    Kept,
    Kind,
    Site,
)
from stepper.analysis.report.text import gap_text, notes_of, text_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor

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
    "gap_text",
    "report_error",
]


@dataclasses.dataclass
class Report(Fields):
    """What `check`, `why`, `diff` or `precision` found: a verdict and its evidence.

    It is truthy if nothing is wrong. `str()` gives the text that the command line prints.

    >>> report = st.check(sess, st.log(-1.0, name="y"))
    >>> bool(report), report.status, report.summary
    (False, 1, 'NaN starts at node "y" (Log).')
    """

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
        """The finding that a candidate's node is unlike the reference's."""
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
        data = {k: v for k, v in values.items() if k in always or v not in (None, [], {})}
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
        """The last lines of the account, made from the fields."""
        return notes_of(self)

    def __str__(self) -> str:
        return text_of(self)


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


def by_node(failures: Mapping[str, tuple[str, str]]) -> list[FailureGroup]:
    """Groups files by the name and op of the node that each fails at, the largest group first."""
    files: dict[tuple[str, str], list[str]] = {}
    for file, place in failures.items():
        files.setdefault(place, []).append(file)
    groups = (FailureGroup(node=node, op=op, files=each) for (node, op), each in files.items())
    return sorted(groups, key=lambda group: -len(group["files"]))


def about_failure(error: OpError) -> dict[str, str]:
    """A failure as `later_failure` holds it."""
    return about(error.op) | {"reason": error.reason}
