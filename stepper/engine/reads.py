"""Notices when a program reads a NaN or an Inf that an op made outside any watched call.

A call that gives one is a finding, so the op was not seen and the program cannot be called clean.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from types import FrameType
from typing import Any

import numpy as np

from stepper.internal_errors import guard
from stepper.sources import SourceLine, belongs_to, is_users
from stepper.values.arrays import all_finite
from stepper.values.dtypes import Array, widened

#: The methods by which Python, pickle and numpy take an array's numbers.
READ_METHODS = ("__array__", "__float__", "__format__", "__repr__", "__str__", "__reduce__")
#: numpy's functions that write arrays to a file. They read them in a way that has no hook.
NUMPY_WRITERS = ("save", "savez", "savez_compressed", "savetxt")


@dataclass
class ReadWatcher:
    """Wraps the functions by which a program reads one framework's arrays."""

    package: str
    #: What makes a call in this framework, such as `jax.jit`.
    decorator: str
    #: The float arrays among a read's arguments, in numpy form.
    floats_in: Callable[[Any], list[Array]]
    note_unseen: Callable[[str], None]
    _has_noted: bool = False

    def wrap(self, read: Callable[..., Any], *, may_be_bound: bool = False) -> Callable[..., Any]:
        """With `may_be_bound` an Inf is passed over, as in a variable that keeps a minimum."""

        @wraps(read)
        def watched_read(*args: Any, **kwargs: Any) -> Any:
            with guard:
                if not self._has_noted and (line := self._users_line(sys._getframe(1))):
                    for array in self.floats_in([*_leaves([args, kwargs])]):
                        self._look(array, line, may_be_bound)
            return read(*args, **kwargs)

        return watched_read

    def _users_line(self, frame: FrameType | None) -> SourceLine | None:
        """The line that reads, itself or through a library such as logging."""
        # Two frameworks' watchers may have wrapped the same function of numpy's.
        while frame and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        # The framework and stepper also read arrays, for their own ends.
        while frame and not belongs_to(file := frame.f_code.co_filename, self.package, "stepper"):
            if is_users(file):
                return SourceLine(file, frame.f_lineno)
            frame = frame.f_back
        return None

    def _look(self, array: Array, line: SourceLine, may_be_bound: bool) -> None:
        if self._has_noted or all_finite(array):
            return
        is_nan = np.isnan(widened(array)).any()
        # An Inf among other numbers may be a mask. A lone one is like a loss.
        if is_nan or not (array.ndim or may_be_bound):
            self._has_noted = True
            self.note_unseen(
                f"{'A NaN' if is_nan else 'An Inf'} was made outside {self.decorator}, where ops "
                f"are not watched, and is read at {line}\n"
                f"Put the code that computes it under {self.decorator}."
            )


def _leaves(nested: Any) -> Iterator[Any]:
    """What lists, tuples and dicts hold. A framework's own walk fails on keys of mixed types."""
    if not isinstance(nested, list | tuple | dict):
        yield nested
        return
    for item in nested.values() if isinstance(nested, dict) else nested:
        yield from _leaves(item)
