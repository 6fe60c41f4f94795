"""Keeps stepper's own errors apart from those of the program that it watches.

A hook does its work within `with guard:`, and makes the program's own call through `forward`.
Any other error in that block is stepper's. It goes to the handler, and never to the program.
"""

from __future__ import annotations

import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType
from typing import Any, NoReturn, TypeVar

from stepper.errors import BadCallError, OpError, StepperError
from stepper.sources import belongs_to
from stepper.text import printable
from stepper.version import __version__

T = TypeVar("T")

_LIBRARIES = ("numpy", "torch", "jax", "tensorflow", "keras", "onnx", "onnxruntime")
# What Python raises for a mistake in code, and no framework for a bad tensor.
_MISTAKES = (AssertionError, AttributeError, ImportError, KeyError, NameError, TypeError)

_handlers: list[Callable[[Exception], NoReturn]] = []


class InternalError(Exception):
    """stepper has failed, and has told the user so. The message is what it said."""


def forward(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Make a call on the program's behalf. An error in it is the program's own."""
    return call(*args, **kwargs)


def raise_in_program(error: BaseException) -> NoReturn:
    """Raise an error that the program would have got without stepper."""
    raise error


class _Guard:
    """Sends an error of stepper's in its block to the handler.

    It is a class, since every op passes through it and a generator is several times slower.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and _handlers and not is_for_the_program(error):
            _handlers[-1](error)


guard = _Guard()


@contextmanager
def handled_by(handler: Callable[[Exception], NoReturn]) -> Iterator[None]:
    """Give stepper's errors to `handler`. With none, they are raised as any library's are."""
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


def is_for_the_program(error: Exception) -> bool:
    """Whether an error that is passing through stepper's code is the program's to get."""
    if isinstance(error, OpError | BadCallError | BrokenPipeError) or is_from_a_signal(error):
        return True
    codes = [frame.f_code for frame in _frames(error)]
    # A hook has the signature of the function that it stands for.
    has_wrong_arguments = type(error) is TypeError and len(codes) == 1
    return has_wrong_arguments or forward.__code__ in codes or raise_in_program.__code__ in codes


def is_from_a_signal(error: Exception) -> bool:
    """Whether a signal handler raised an error. Python calls one with the frame it interrupts."""
    for interrupted, frame in pairwise(_frames(error)):
        for value in frame.f_locals.values():
            if any(each is interrupted for each in (value if type(value) is tuple else [value])):
                return not belongs_to(frame.f_code.co_filename, "stepper")
    return False


def is_bug_in_kernel(error: Exception) -> bool:
    """Whether a node's error comes from stepper's code for its op, and not from the op."""
    modules = [frame.f_globals.get("__name__", "") for frame in _frames(error)[-1:]]
    return type(error) in _MISTAKES and any(m.startswith("stepper.importers.") for m in modules)


def describe(error: Exception) -> str:
    """What to tell the user of an error of stepper's. The first line can stand alone."""
    if isinstance(error, StepperError):
        return printable(str(error))
    loaded = (sys.modules.get(name) for name in _LIBRARIES)
    versions = [f"stepper {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{m.__name__} {getattr(m, '__version__', '')}" for m in loaded if m is not None]
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return printable(
        f"stepper itself failed, with {summary}\n"
        "This is a bug in stepper, and says nothing about your program. "
        "Please report it with the lines below.\n"
        f"{', '.join(versions)}, on {platform.platform()}\n"
        + "".join(traceback.format_exception(error)).rstrip()
    )


def _frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
