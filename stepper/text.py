"""Small pieces of wording."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap

# Control codes, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with whatever a terminal would act on spelled out. Line ends and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")


def wrapped(text: str) -> str:
    """Text for standard output. In a terminal, long lines break between words, not inside them."""
    if not sys.stdout.isatty():
        return text
    width = max(shutil.get_terminal_size().columns, 40)

    def broken(line: re.Match[str]) -> str:
        # After a label, such as a report's "  cause   ", the text stays in its column.
        label = re.match(r" +\S.{0,14}?  +", line[0])
        margin = label.end() if label else len(line[0]) - len(line[0].lstrip()) + 2
        indent = " " * min(margin, width // 2)
        return textwrap.fill(
            line[0], width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )

    return re.sub(rf"(?m)^.{{{width + 1},}}", broken, text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def abridged(names: list[str], separator: str = ", ", most: int = 8) -> str:
    if len(names) > most:
        names = [*names[: most - 3], f"({len(names) - most + 1:,} more)", *names[-2:]]
    return separator.join(names)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def unique(name: str, taken: set[str]) -> str:
    """The name or, if that is taken, the first like it that is not. It is then taken too."""
    free, count = name, 0
    while free in taken:
        count += 1
        free = f"{name}_{count}"
    taken.add(free)
    return free
