"""Source lines in stack traces, and whether they are the user's, a library's or stepper's."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

# By its folders, since a model file may name the paths of another machine.
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w+)")

#: How a marker's function is named: like this or, with a layer's path, `<call of dense>`.
MARKER = "<call>"
_MARKER = re.compile(r"<call(?: of (.*))?>", re.DOTALL)


class SourceLine(NamedTuple):
    """One frame of a stack trace."""

    file: str
    line: int
    function: str = ""
    #: The code, for a file that may not be on this machine.
    recorded: str = ""

    @property
    def code(self) -> str:
        return self.recorded or "".join(self.file_lines()[self.line - 1 : self.line]).strip()

    def file_lines(self) -> list[str]:
        """The file's lines. A model may name any path, so only Python source or a cell is read."""
        return linecache.getlines(self.file) if self.file.lower().endswith((".py", ">")) else []

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


class SavedLine(SourceLine):
    """A line of a saved call, whose paths are another machine's and are never opened."""

    __slots__ = ()

    def file_lines(self) -> list[str]:
        return []


def package_of(file: str) -> str:
    """The name of the installed package that a file is part of, or "" if there is none."""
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


@lru_cache(maxsize=8192)
def marker(path: str, file: str, line: int) -> Callable[..., Any]:
    """A function of `(function, args, kwargs)` that calls `function` with a made-up stack frame.

    The frame points at a source line and is named after a layer's path. So the stack trace of each
    op in the call tells which layer made it, which `read_markers` reads back.
    """
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    call = eval(compile(tree, file, "eval"), {"__name__": __name__})
    name = f"<call of {path}>"
    call.__code__ = call.__code__.replace(co_name=name, co_qualname=name)
    return cast(Callable[..., Any], call)


def read_markers(stack: Iterable[SourceLine]) -> tuple[str, list[SourceLine]]:
    """The path of the innermost layer that `marker` named in a stack, and the stack cleaned up.

    Both stacks have the innermost line last. A marker is removed unless it points at the user's
    code.
    """
    path, lines = "", []
    for line in stack:
        if found := _MARKER.fullmatch(line.function):
            path = found[1] or path
        if not (found and is_plumbing(line.file)):
            lines.append(line)
    return path, lines


def positional_names(function: Any, count: int) -> list[str]:
    """The names under which a function takes this many positional arguments."""
    names: list[str] = []
    rest = "args"
    # A builtin may have no signature.
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
    return [*names, *(f"{rest}_{index}" for index in range(count))][:count]
