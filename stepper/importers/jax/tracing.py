"""Has JAX keep more of what a program says, while stepper has it trace."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType, FunctionType
from typing import Any

import jax
import numpy as np

from stepper.importers.jax import private
from stepper.importers.jax.values import holds_inf
from stepper.internal_errors import guard
from stepper.patches import replaced
from stepper.sources import is_users


class _Changes:
    """Several threads may trace at once. The first makes the changes, and the last undoes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def made(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for owner, name, change in _changes() if self._users == 1 else ():
                self._undo.enter_context(replaced(owner, name, change(getattr(owner, name))))
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


#: A `with` block in which equations get their NNX modules, and the lines of custom derivatives.
noting_places = _Changes().made


def _changes() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    yield private.SOURCE_INFO, "current", _with_own_line
    yield private.FOLDING, "try_constant_folding", _keeping_overflows
    nnx = sys.modules.get("flax.nnx")
    for cls in _subclasses(nnx.Module) if nnx and hasattr(nnx, "Module") else ():
        if isinstance(vars(cls).get("__call__"), FunctionType):
            yield cls, "__call__", _scoped


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _with_own_line(current: Callable[[], Any]) -> Callable[[], Any]:
    """JAX gives all of a derivative the stack of the forward call, also what the user wrote."""

    def source_info() -> Any:
        frame: FrameType | None = sys._getframe(1)
        with guard:
            while frame is not None and not private.is_interpreter(frame.f_code):
                if is_users(frame.f_code.co_filename):
                    return private.with_this_stack(current())
                frame = frame.f_back
        return current()

    return source_info


def _keeping_overflows(fold: Callable[..., Any]) -> Callable[..., Any]:
    """A number that overflows when it is cast would pass for an Inf that was written."""

    def fold_if_it_fits(primitive: Any, tracers: Sequence[Any], *rest: Any) -> Any:
        with np.errstate(over="ignore"):
            folded = fold(primitive, tracers, *rest)
        with guard:
            is_inf = folded and holds_inf(folded[0])
            overflows = is_inf and not holds_inf(private.known_value(tracers[0]))
        return None if overflows else folded

    return fold_if_it_fits


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []


_running = _Running()


def _scoped(call: Callable[..., Any]) -> Callable[..., Any]:
    """Linen's modules open named scopes. This opens NNX's, each by its way from its caller."""

    @wraps(call)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = _running.modules
        if running and running[-1] is self:
            return call(self, *args, **kwargs)
        inside = sys.modules["flax.nnx"].iter_modules(running[-1]) if running else ()
        path = next((path for path, module in inside if module is self), [type(self).__name__])
        running.append(self)
        try:
            with jax.named_scope("/".join(map(str, path))):
                return call(self, *args, **kwargs)
        finally:
            running.pop()

    return scoped
