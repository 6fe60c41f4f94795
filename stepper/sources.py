"""Lines of source code, and whose they are."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from functools import cache
from typing import NamedTuple

# By its folders, since a model file may name the paths of another machine.
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w+)")


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str = ""
    #: The code, for a file that may not be on this machine.
    recorded: str = ""

    @property
    def code(self) -> str:
        return self.recorded or "".join(self.file_lines()[self.line - 1 : self.line]).strip()

    def file_lines(self) -> list[str]:
        """A model file may name any path, so only Python source or a notebook's cell is read."""
        return linecache.getlines(self.file) if self.file.lower().endswith((".py", ">")) else []

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


class SavedLine(SourceLine):
    """A line of a saved call, whose paths are another machine's and are never opened."""

    __slots__ = ()

    def file_lines(self) -> list[str]:
        return []


def package_of(file: str) -> str:
    """The installed package that a file is part of, or nothing."""
    installed = _INSTALLED.search(file)
    return installed[1] if installed else ""


@cache
def belongs_to(file: str, *packages: str) -> bool:
    """Whether a file is part of one of these top-level packages."""
    if installed := package_of(file):
        return installed in packages
    loaded = (path for name in packages for path in getattr(sys.modules.get(name), "__path__", ()))
    return file.startswith(tuple(folder + os.sep for folder in (*packages, *loaded)))


@cache
def is_plumbing(file: str) -> bool:
    """Whether a file is stepper's or Python's own, and so never part of a model."""
    is_python = file.startswith(("<frozen ", sysconfig.get_path("stdlib") + os.sep))
    return belongs_to(file, "stepper") or (is_python and not _INSTALLED.search(file))


@cache
def is_users(file: str) -> bool:
    """Whether a file is the user's own, and not that of an installed library."""
    return not (is_plumbing(file) or _INSTALLED.search(file))
