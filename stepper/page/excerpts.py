"""The few lines of source round those that a report names."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from stepper.graph import Node
from stepper.sources import SourceLine

_CONTEXT = 2


class Excerpt(NamedTuple):
    """Lines by their numbers. `source` is the one that the report names."""

    source: SourceLine
    lines: dict[int, str]


def excerpt_of(named: str | None, node: Node | None) -> Excerpt | None:
    """The lines round the one that a report gives for a node, if its code is known."""
    source = next((line for line in _lines_of(node) if line and str(line) == named), None)
    if source is None or not source.code:
        return None
    code = source.file_lines()
    # A file that has changed since, or that is another machine's, has no neighbours to show.
    if source.code not in "".join(code[source.line - 1 : source.line]):
        return Excerpt(source, {source.line: source.code})
    near = range(max(source.line - _CONTEXT, 1), min(source.line + _CONTEXT, len(code)) + 1)
    filled = [number for number in near if code[number - 1].strip()]
    lines = textwrap.dedent("".join(code[filled[0] - 1 : filled[-1]])).rstrip().split("\n")
    return Excerpt(source, dict(enumerate(lines, filled[0])))


def _lines_of(node: Node | None) -> Iterable[SourceLine | None]:
    """A gradient goes by its forward node's line, and data by that of a node that takes it."""
    if node is None:
        return ()
    users = (user for tensor in node.outputs for user in tensor.consumers)
    return (each.source for each in (node.forward, node, *users) if each)
