"""Small pieces of wording."""

from __future__ import annotations

import re

# Control codes, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with whatever a terminal would act on spelled out. Line ends and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")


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
