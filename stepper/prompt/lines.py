"""The nodes that the lines of the user's program make."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path

from stepper.graph import Node, Role
from stepper.sources import is_users

_PLACE = re.compile(r"(.+\.py):([0-9]{1,9})", re.IGNORECASE)


def _computes_forward(node: Node) -> bool:
    return node.forward is None and node.role not in (Role.CONSTANT, Role.VARIABLE)


class Variable:
    """A Python variable of the files that made some nodes. It may be set nowhere."""

    def __init__(self, name: str, nodes: Sequence[Node]) -> None:
        files = {line.file: line for node in nodes for line in node.trace if is_users(line.file)}
        spans = {
            file: _assignments("".join(line.file_lines())).get(name, [])
            for file, line in files.items()
        }
        self.is_set = any(spans.values())
        last = {
            (line.file, span.start): node
            for node in nodes
            if _computes_forward(node) and node.role is not Role.PLACEHOLDER
            for line in node.trace
            for span in spans.get(line.file, ())
            if line.line in span
        }
        #: The last node of each statement that sets it, with that statement's place.
        self.nodes = {node: f"{Path(file).name}:{line}" for (file, line), node in last.items()}


@lru_cache(maxsize=64)
def _assignments(source: str) -> dict[str, list[range]]:
    """The lines of each statement that assigns to a name."""
    found: dict[str, list[range]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return found
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            for each in ast.walk(statement):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    found.setdefault(each.id, []).append(lines)
    return found


class Place:
    """A line as gdb and pdb name it: `train.py:21`. Any end of the file's path will do."""

    def __init__(self, file: str, line: int) -> None:
        self.file, self.line = file, line
        parts = Path(file).parts
        self._is_file: Callable[[str], bool] = cache(
            lambda path: Path(path).absolute().parts[-len(parts) :] == parts
        )

    @classmethod
    def parse(cls, text: str) -> Place | None:
        """The place that some text names, or None if it is not `FILE.py:LINE`."""
        found = _PLACE.fullmatch(text)
        return cls(found[1], int(found[2])) if found else None

    def file_made(self, node: Node) -> bool:
        """Whether any line of the file led to a node."""
        return any(self._is_file(line.file) for line in node.trace)

    def made(self, node: Node) -> bool:
        """Whether the line computes a node."""
        return _computes_forward(node) and any(
            line.line == self.line and self._is_file(line.file) for line in node.trace
        )
