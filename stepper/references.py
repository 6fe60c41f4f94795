"""What a Python function works with, which shows whose framework's it is."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from stepper.sources import is_users

# Far more than it takes to meet a framework, and few enough not to walk a data set.
_MOST_SEEN = 5000
_MOST_ITEMS = 20


def things_behind(*starts: Any) -> Iterator[Any]:
    """These things, and all that the user's functions and containers among them refer to."""
    waiting, seen = [*starts], set(map(id, starts))
    for thing in islice(waiting, _MOST_SEEN):
        yield thing
        new = [each for each in _referred_to(thing) if id(each) not in seen]
        seen.update(map(id, new))
        waiting += new


def _referred_to(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple | Mapping):
        return [*islice(thing.values() if isinstance(thing, Mapping) else thing, _MOST_ITEMS)]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if not isinstance(thing, FunctionType):
        call = inspect.getattr_static(type(thing), "__call__", None)
        return [call, vars(thing)] if _is_users(call) and hasattr(thing, "__dict__") else []
    if not _is_users(thing):
        return []
    names = (name for name in _names_in(thing.__code__) if name in thing.__globals__)
    cells = (cell for cell in thing.__closure__ or () if cell != CellType())
    return [*map(thing.__globals__.get, names), *(cell.cell_contents for cell in cells)]


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and is_users(function.__code__.co_filename)


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
