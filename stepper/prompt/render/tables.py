"""Tables of plain text, and how names and values are shortened when a terminal is too narrow."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Sequence
from itertools import takewhile, zip_longest

from stepper.text import one_line

_SHORTEST_NAME = 24
#: Marks where text was left out. In a name that the user types, it is a wildcard.
GAP = "…"
_HEAD = 3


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


def shortened(names: Sequence[str], width: int) -> list[str]:
    """Fit names to a width by leaving out their middles, but not the parts in which they differ."""
    if all(len(name) <= width for name in names):
        return list(names)
    distinct = {name: _words(name) for name in names}
    shared = set.intersection(*map(set, distinct.values()))
    groups: dict[str, list[str]] = {}
    for name, words in distinct.items():
        short = name if len(name) <= width else _shorten(words, shared, width)
        groups.setdefault(short, []).append(name)
    shown: dict[str, str] = {}
    for short, group in groups.items():
        # Names that now read the same have more in common, so another try shows where they differ.
        again = shortened(group, width) if 1 < len(group) < len(distinct) else [short] * len(group)
        shown.update(zip(group, again, strict=True))
    return [shown[name] for name in names]


def cropped(text: str, width: int) -> str:
    """Fit text to a width by leaving out its end."""
    return text if len(text) <= width else text[: width - 1] + GAP


def cropped_at_a_word(line: str, width: int) -> str:
    """As `cropped`, but by whole words, so that 8.4e-39 is never shown as 8.4."""
    return line if len(line) <= width else f"{line[: width - 1].rpartition(' ')[0].rstrip()} {GAP}"


def short_value(value: str) -> str:
    """`float32 (2, 3) [0.1234 ...]` as `f32(2,3) 0.123,…`."""
    found = re.fullmatch(r"(\w+) (\(.*?\))( .*)?", value)
    if found is None:
        return value
    dtype = re.sub(r"^(b?f)loat|^(i)nt|^(u)int", r"\1\2\3", found[1])
    first = re.sub(r"^ \[(.*) \.\.\.\]$", r" \1,…", found[3] or "")
    first = re.sub(r"^ (-?\d+\.\d{3,}(e[-+]\d+)?)", lambda n: f" {float(n[1]):.3g}", first)
    return dtype + found[2].replace(" ", "") + first


def short_op(op: str) -> str:
    """`aten.add.Tensor` as `add`."""
    return re.sub(r"^\w+\.(\w+)\.\w+$", r"\1", op)


def without_shared_start(names: Sequence[str]) -> list[str]:
    """The names without the components that they all begin with, but for the last of those."""
    words = [*map(_words, names)]
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))
    count = sum(1 for _ in shared) - 1
    return [GAP + "".join(w[count:]).lstrip("./") for w in words] if count > 0 else list(names)


def _words(name: str) -> list[str]:
    """A name's components, each with the separator before it."""
    return re.findall(r"[./]*[^./]+|[./]+", name)


def _shorten(words: Sequence[str], shared: Collection[str], width: int) -> str:
    """Shorten one name, given as its components, to a width.

    In order, it keeps the last component, layer numbers, those that are not `shared` by all the
    names, and those nearest the end.
    """
    *middle, last = range(len(words))
    middle.reverse()
    numbers = [i for i in middle if re.search(r"[./_]\d+$", words[i])]
    numbers.sort(key=lambda i: words[i] in shared)
    distinctive = [i for i in middle if words[i] not in shared]
    before_numbers = [i - 1 for i in numbers if i and words[i][1:].isdecimal()]
    kept = {last}
    for wanted in (numbers, distinctive, before_numbers, middle):
        for index in wanted:
            if len(_joined(words, kept | {index})) > width:
                break
            kept.add(index)
    short = _joined(words, kept)
    if len(short) <= width and (len(kept) > 1 or len(short) > width // 2):
        return short
    # Whole words would not fit, or would waste the room.
    name = "".join(words)
    return name[:_HEAD] + GAP + name[len(name) - (width - _HEAD - 1) :]


def _joined(words: Sequence[str], kept: Collection[int]) -> str:
    text = "" if 0 in kept else words[0][:_HEAD]
    for index in sorted(kept):
        follows = index == 0 or index - 1 in kept
        text += words[index] if follows else GAP + words[index].lstrip("./")
    return text
