"""What `check`, `why` and `diff` found."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from stepper.errors import OpError
from stepper.graph import Node, Path, Tensor
from stepper.text import abridged, printable

Kind = Literal["nan", "inf", "error", "mismatch"]


class Site(NamedTuple):
    """A node in one pass."""

    path: Path
    node: Node

    @property
    def outermost(self) -> Node:
        return self.path[0].node if self.path else self.node

    @property
    def frames(self) -> list[dict[str, Any]]:
        return [{"node": place.node.name, "iteration": place.iteration} for place in self.path]


@dataclass
class Report:
    """`str()` gives the account in words, and `to_dict()` the same as `--json`."""

    ok: bool
    summary: str
    kind: Kind | None = None
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    #: The loops, branches and calls around the node, from the outside in.
    frames: list[dict[str, Any]] = field(default_factory=list)
    module: str | None = None
    source: str | None = None
    #: For a gradient node, the node that it is the gradient of.
    forward: str | None = None
    cause: str | None = None
    #: The first bad element, and what each input held there.
    index: list[int] | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    #: The nodes from this one to the fetch that it spoils.
    path: list[str] = field(default_factory=list)
    harmless: int | None = None
    #: From `diff`: the reference's counterpart, a weight that differs, and the pairing's counts.
    reference: dict[str, str] | None = None
    weight: str | None = None
    paired: int | None = None
    unpaired: int | None = None
    #: The number of the script's call.
    run: int | None = None
    made_up: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    site: Site | None = field(default=None, repr=False)
    error: OpError | None = field(default=None, repr=False)

    @classmethod
    def at(cls, site: Site, kind: Kind, summary: str, tensor: Tensor | None = None) -> Report:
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

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        always = () if self.ok else ("kind", "node", "op", "tensor", "frames")
        return {k: v for k, v in values.items() if k in always or v not in (None, [], {})}

    def __str__(self) -> str:
        reference = self.reference or {}
        rows = [
            ("run", self.run and f"#{self.run}"),
            *(("in", f"{frame['node']}, pass {frame['iteration']}") for frame in self.frames),
            ("gradient of", self.forward),
            ("module", self.module),
            ("source", self.source),
            ("cause", self.cause),
            ("first at", self.index and f"{self.tensor}{self.index}"),
            *(("input", f"{name}: {value}") for name, value in self.inputs.items()),
            ("reference", reference and f"{reference['node']} ({reference['op']})"),
            ("  module", reference.get("module")),
            ("  source", reference.get("source")),
            ("path", len(self.path) > 1 and abridged(self.path, " -> ")),
        ]
        width = max((len(label) for label, text in rows if text), default=0)
        lines = [f"  {label:<{width}}  {text}" for label, text in rows if text]
        made_up = [f"This rests on made-up inputs: {', '.join(self.made_up)}."] * bool(self.made_up)
        return printable("\n".join([self.summary, *lines, *self.notes, *made_up]))


def called(node: Node) -> str:
    return f'"{node.name}" ({node.op})'


def report_error(error: OpError) -> Report:
    assert error.op is not None
    report = Report.at(Site(error.path, error.op), "error", f"Node {called(error.op)} fails.")
    report.cause, report.inputs, report.error = error.reason, dict(error.inputs), error
    return report
