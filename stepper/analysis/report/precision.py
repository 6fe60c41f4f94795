"""The section of a report that `precision` fills."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NotRequired, TypedDict

from stepper.analysis.report.core import CoreSection
from stepper.analysis.report.diff import Gap
from stepper.text import abridged, counted


class Kept(TypedDict):
    """A node that must stay float32, and why."""

    node: str
    op: str
    module: NotRequired[str]
    source: NotRequired[str]
    #: The line inside a library that made the node, if the user's line only calls that library.
    library_source: NotRequired[str]
    reason: Literal["overflow", "underflow", "lost accuracy"]
    cause: str
    #: Nodes that pass float32 values to each other have the same number.
    group: int
    #: What happens if just this node is converted too: a feed that then goes wrong, and either
    #: its worst output or the error that it raises.
    feed: NotRequired[str]
    gap: NotRequired[Gap]
    failure: NotRequired[str]


@dataclass
class PrecisionSection(CoreSection):
    """The nodes that must stay float32 when a model is converted to a 16-bit dtype."""

    #: The dtype that the model is converted to.
    to: str | None = None
    #: The names of the nodes to leave in float32. `diff` of a quantised model fills this too.
    keep: list[str] | None = None
    kept: list[Kept] = field(default_factory=list)
    #: The outputs' error as a share of the tolerance, and the share aimed for if that was not 1.
    tolerance_used: float | None = None
    goal: float | None = None
    #: Other nodes that stay float32: their op does not support the dtype, or no feed ran them.
    unsupported: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    #: The nodes in `keep` that have no name in the model's file, so that stepper made one up.
    unnamed: list[str] = field(default_factory=list)
    #: The constants that are too large for the dtype.
    clamped: list[str] = field(default_factory=list)
    #: How many nodes had a 16-bit dtype to begin with.
    already_narrow: int | None = None
    #: The converted model's file, and whether it was checked in the framework's own run too.
    written: str | None = None
    ran_whole: bool | None = None

    def _kept_lines(self) -> Iterator[str]:
        width = max((len(row["reason"]) for row in self.kept), default=0)
        keys = ("module", "source", "library_source")
        for place, rows in groupby(self.kept, lambda row: [row.get(key) for key in keys]):
            yield from (f"  {line}" for line in place if line)
            for row in rows:
                text = "{reason:<{0}}  {node} ({op}): {cause}".format(width, **row)
                yield "  " * (1 + any(place)) + text

    def _precision_notes(self, *, worst_feed: str | None, is_made_up: bool) -> Iterator[str]:
        if self.tolerance_used is not None:
            worst = f", on {worst_feed}" if worst_feed else ""
            yield f"The outputs then use {self.tolerance_used:.0%} of the tolerance{worst}."
        if self.goal:
            yield f"The search aimed for {self.goal:.0%}, since the written model was further off."
        others = {f"with no {self.to} form": self.unsupported, "that no feed ran": self.not_run}
        for which, names in others.items():
            if names:
                yield f"Leave in float32 too the nodes {which}: {abridged(names)}."
        if self.clamped:
            yield f"Constants too large for {self.to} are clamped: {abridged(self.clamped)}."
        if self.unnamed:
            yield f"A block list cannot name these, as the file does not: {abridged(self.unnamed)}."
        if self.already_narrow:
            yield f"Left as they are: {counted(self.already_narrow, 'node')} of 16 bits."
        if self.written:
            how = "node by node, and in a whole run" if self.ran_whole else "node by node"
            yield f"Wrote {self.written}, whose outputs agree {how}."
        if self.to and is_made_up:
            yield "Made-up inputs prove little: real ones may overflow elsewhere. Give --feeds."
