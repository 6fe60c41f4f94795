"""The parts of a report that every command fills: the verdict, its node, and the feeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from stepper.text import abridged, counted

Kind = Literal["nan", "inf", "error", "mismatch", "cannot_tell"]

# A folder's report prints at most this many failing nodes, and this many unreadable files.
_MOST_LINES = 10


@dataclass
class CoreSection:
    """The verdict and, for a finding, the node that it is about. Every other section extends it."""

    ok: bool
    #: The first line of the printed report.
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
    #: The index of the tensor's first bad element, and what each input held there.
    index: list[int] | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    #: A later node that raises an error, with the error's `reason`.
    later_failure: dict[str, str] | None = None


class FailureGroup(TypedDict):
    """The files of a folder of feeds that fail at the same node, the worst first."""

    node: str
    op: str
    files: list[str]


def by_node(failures: Mapping[str, tuple[str, str]]) -> list[FailureGroup]:
    """Group files by the name and op of the node that each fails at, the largest group first."""
    files: dict[tuple[str, str], list[str]] = {}
    for file, place in failures.items():
        files.setdefault(place, []).append(file)
    groups = (FailureGroup(node=node, op=op, files=each) for (node, op), each in files.items())
    return sorted(groups, key=lambda group: -len(group["files"]))


@dataclass
class FeedsSection(CoreSection):
    """The inputs that the verdict is based on: made-up ones, or the files of `--feeds FOLDER`."""

    #: The model's inputs that had no feed, and so were given random values.
    made_up: list[str] = field(default_factory=list)
    #: How many of the folder's files were checked.
    checked: int | None = None
    #: By file name: the summary of each finding, and why each file could not be checked.
    failures: dict[str, str] = field(default_factory=dict)
    read_errors: dict[str, str] = field(default_factory=dict)
    groups: list[FailureGroup] = field(default_factory=list)
    #: The file with the largest error. The rest of the report is about it.
    worst: str | None = None
    #: The folder's entries that are not feeds, and so were not read.
    passed_over: list[str] = field(default_factory=list)
    #: What ended the work early, such as Ctrl-C, and how many files were left.
    stopped_by: str | None = None
    not_reached: int | None = None

    def _folder_notes(self, *, is_precision: bool, is_quantised: bool) -> Iterator[str]:
        if self.failures:
            share = f"{len(self.failures):,} of {counted(self.checked or 0, 'file')} fail:"
            yield f"In float32, {share}" if is_precision else f"That is {self.worst}. {share}"
        elif self.worst and is_quantised:
            yield f"Those figures are of {self.worst}, the noisiest file."
        if self.passed_over:
            yield f"Not read, as they are not .npz files: {abridged(self.passed_over)}."
        groups = [
            f"  {len(g['files']):,} at "
            + (f'"{g["node"]}" ({g["op"]})' if g["node"] else "no one node")
            + f": {', '.join(g['files'][:3])}{', ...' * (len(g['files']) > 3)}"
            for g in self.groups
        ]
        unread = [f"Could not check {name}: {text}" for name, text in self.read_errors.items()]
        for lines in (groups, unread):
            yield from lines[:_MOST_LINES]
            if len(lines) > _MOST_LINES:
                yield f"  and {len(lines) - _MOST_LINES:,} more, which --json lists."
        if self.stopped_by:
            left = f", with {counted(self.not_reached, 'file')} to go" if self.not_reached else ""
            yield f"Stopped by {self.stopped_by}{left}."
