"""The version of this release, and how to compare those of libraries."""

import re

__version__ = "0.3.0"


def version_numbers(version: str) -> tuple[int, ...]:
    """The numbers of a version such as `2.8.0+cpu`, which compare as versions do."""
    return tuple(map(int, re.findall(r"\d+", version)))
