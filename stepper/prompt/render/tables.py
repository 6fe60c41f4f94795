"""Columns of plain text. Nothing is cut, so that a name can be copied whole."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import zip_longest

from stepper.text import one_line


def columns(
    rows: Sequence[Sequence[str]], right: Container[int] = (), indent: str = ""
) -> list[str]:
    """Rows as lines of aligned columns. Those numbered in `right` are aligned right."""
    cells = [[*map(one_line, row)] for row in rows]
    widths = [min(max(map(len, column)), 90) for column in zip_longest(*cells, fillvalue="")]

    def padded(row: Sequence[str]) -> list[str]:
        return [c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)]

    return [(indent + "  ".join(padded(row))).rstrip() for row in cells]
