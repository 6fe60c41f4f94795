"""Runs the user's code and torch's tracers without leaving a mark or filling the screen."""

from __future__ import annotations

import importlib
import io
import logging
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import torch

from stepper.errors import StepperError
from stepper.importers.torch import private
from stepper.importers.torch.origins import is_models, user_line_of
from stepper.patches import Patch, patched
from stepper.sources import SourceLine

_REASON_LINES = 3
_REASON_WIDTH = 300


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Silence torch, and turn whatever it raises into a few lines that begin with `failure`."""
    # Its log handlers take hold of standard error on import, so that comes before the redirect.
    importlib.import_module(private.COMPILER)
    silenced = logging.root.manager.disable
    logging.disable()
    try:
        sink = io.StringIO()
        with redirect_stdout(sink), redirect_stderr(sink), warnings.catch_warnings(action="ignore"):
            yield
    except StepperError as error:
        raise StepperError(f"{failure}: {error}") from error
    except Exception as error:
        raise StepperError(f"{failure}: {_reason(error)}") from error
    finally:
        logging.disable(silenced)


def _reason(error: Exception) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0] or type(error).__name__
    lines = [line[:_REASON_WIDTH] for line in first_paragraph.splitlines()[:_REASON_LINES]]
    if line := user_line_of(error):
        lines.append(f"  at {line}")
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        lines.append(
            "A graph cannot hold Python that branches on a tensor's value: use torch.cond."
        )
    return "\n".join(lines)


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Put back the global random generators of Python, numpy and torch."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield


@contextmanager
def refusing_unrecorded_changes() -> Iterator[None]:
    """Fail where a trace would silently miss what the model does, and so give wrong values."""
    # This draw moves the generator off the start of a stream, where a seed could put it again.
    torch.rand((), device="cpu")
    before = torch.get_rng_state()
    with patched(PATCHES):
        yield
    if not torch.equal(before, torch.get_rng_state()):
        raise StepperError("it seeds torch's generator during its call, which no graph records.")


def _guarded_data(data: Any) -> property:
    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        caller = sys._getframe(1)
        if is_models(caller.f_code.co_filename):
            line = SourceLine(caller.f_code.co_filename, caller.f_lineno)
            raise StepperError(f"no graph records an assignment to .data. Use copy_.\n  at {line}")
        data.__set__(tensor, value)

    return property(data.__get__, assign)


PATCHES = [Patch(torch.Tensor, "data", _guarded_data, "refuse an assignment that a trace misses")]


@contextmanager
def attributes_preserved(owner: torch.nn.Module | dict[str, Any]) -> Iterator[None]:
    """Put back a module's attributes or a dict's items, and the containers and modules in them."""
    saved: dict[int, tuple[Any, Any]] = {}
    stack: list[Any] = [owner]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.nn.Module):
            stack.append(vars(item))
        elif isinstance(item, dict | list | set | deque) and id(item) not in saved:
            saved[id(item)] = item, _contents(item)
            stack += item.values() if isinstance(item, dict) else item
    try:
        yield
    finally:
        for container, contents in saved.values():
            if list(map(id, _contents(container))) != list(map(id, contents)):
                _refill(container, contents)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
