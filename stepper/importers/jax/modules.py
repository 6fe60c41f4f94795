"""Gives Flax NNX's modules the named scopes that Linen's open by themselves."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import jax

from stepper.engine.host import replaced

_patching = threading.RLock()


@contextmanager
def scoped_modules() -> Iterator[None]:
    """Within this block, a module's call is a scope named by its way from the one that calls it."""
    nnx = sys.modules.get("flax.nnx")
    with ExitStack() as undo:
        if nnx is not None:
            undo.enter_context(_patching)
            running: list[Any] = []
            for cls in _subclasses(nnx.Module):
                call = vars(cls).get("__call__")
                if callable(call) and not hasattr(call, "is_scoped"):
                    undo.enter_context(replaced(cls, "__call__", _scoped(nnx, call, running)))
        yield


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _scoped(nnx: Any, call: Callable[..., Any], running: list[Any]) -> Callable[..., Any]:
    thread = threading.current_thread()

    @wraps(call)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread or (running and running[-1] is self):
            return call(self, *args, **kwargs)
        inside = nnx.iter_modules(running[-1]) if running else ()
        path = next((path for path, module in inside if module is self), [type(self).__name__])
        running.append(self)
        try:
            with jax.named_scope("/".join(map(str, path))):
                return call(self, *args, **kwargs)
        finally:
            running.pop()

    vars(scoped)["is_scoped"] = True
    return scoped
