"""Columns of plain text. Nothing is cut unless a terminal is too narrow for it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import zip_longest

from stepper.prompt.render.shortening import cropped_at_a_word, shortened
from stepper.text import one_line

_SHORTEST_NAME = 24


def columns(
    rows: Sequence[Sequence[str]],
    right: Container[int] = (),
    indent: str = "",
    width: int | None = None,
    gap: str = "  ",
) -> list[str]:
    """Rows as lines of aligned columns. Those numbered in `right` are aligned right.

    To fit a width, the names in the first column lose their middles, and then lines their ends.
    """
    cells = [[*map(one_line, row)] for row in rows]
    widths = [min(max(map(len, column)), 90) for column in zip_longest(*cells, fillvalue="")]
    over = 0 if width is None else len(indent) + sum(widths) + len(gap) * (len(widths) - 1) - width
    if over > 0:
        names = shortened([row[0] for row in cells], max(widths[0] - over, _SHORTEST_NAME))
        cells = [[name, *row[1:]] for name, row in zip(names, cells, strict=True)]
        widths[0] = max(map(len, names))

    def padded(row: Sequence[str]) -> list[str]:
        return [c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)]

    lines = [(indent + gap.join(padded(row))).rstrip() for row in cells]
    return lines if width is None else [cropped_at_a_word(line, width) for line in lines]
