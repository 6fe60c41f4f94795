"""Which lines of Python led to an op. It is noted for every op, so it is read only when needed."""

from __future__ import annotations

import ast
import linecache
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, TypeAlias

from stepper.importers.torch.private import BACKWARD_CODE
from stepper.sources import SourceLine, belongs_to, is_plumbing, is_users

#: For the innermost frame of torch, of another library and of the user, as far as there are such:
#: its code and its place in the bytecode, innermost first. Autograd's own ops have none.
Stack: TypeAlias = tuple[CodeType | int, ...]

_PLUMBING, _TORCH, _LIBRARY, _USER = range(4)


class _Owners(dict[str, int]):
    def __missing__(self, file: str) -> int:
        if belongs_to(file, "torch"):
            owner = _TORCH
        elif is_plumbing(file) or file.startswith("<eval_with_key>"):
            owner = _PLUMBING
        else:
            owner = _USER if is_users(file) else _LIBRARY
        self[file] = owner
        return owner


_owners = _Owners()


def current_stack(frame: FrameType | None = None) -> Stack:
    """The frames from this one outward, or from the one that called the op being recorded."""
    frame = frame or sys._getframe(2).f_back
    stack: Stack = ()
    reached = _PLUMBING
    while frame is not None:
        code = frame.f_code
        if code is BACKWARD_CODE and not stack:
            break
        if (owner := _owners[code.co_filename]) > reached:
            stack += (code, frame.f_lasti)
            if owner == _USER:
                break
            reached = owner
        frame = frame.f_back
    return stack


def lines_of(stack: Stack) -> tuple[SourceLine, ...]:
    """A stack as source lines, innermost last."""
    return tuple(map(_line, stack[-2::-2], stack[::-2]))


def called_in(stack: Stack) -> str:
    """The name of the function that the innermost frame was calling, such as `linear`."""
    if not stack:
        return ""
    code, position = stack[:2]
    assert isinstance(code, CodeType) and isinstance(position, int)
    return _called(code.co_filename, *_span(code, code.co_filename, position))


@lru_cache(maxsize=4096)
def _span(code: CodeType, file: str, position: int) -> tuple[Any, ...]:
    # Equal code from two files is one key, so the file is part of it.
    return next(islice(code.co_positions(), position // 2, None))


@lru_cache(maxsize=4096)
def _called(
    file: str, first: int | None, last: int | None, start: int | None, end: int | None
) -> str:
    lines = [line.encode() for line in linecache.getlines(file)[(first or 1) - 1 : last or 0]]
    with suppress(SyntaxError, IndexError, ValueError):
        lines[-1] = lines[-1][:end]
        match ast.parse(b"".join(lines)[start:], mode="eval").body:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name
    return ""


def _line(code: CodeType | int, position: CodeType | int) -> SourceLine:
    assert isinstance(code, CodeType) and isinstance(position, int)
    line = _span(code, code.co_filename, position)[0] or code.co_firstlineno
    return SourceLine(code.co_filename, line, code.co_name)
