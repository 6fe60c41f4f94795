"""Puts on Python's stack which layer is running, and the user's line that made it.

Keras calls most layers itself, so the user's only line on the stack is `model.fit(...)`. Here each
call goes through one more frame, a marker. Every framework notes the stack of its ops, and
`sources.read_markers` finds the layer in it.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from operator import attrgetter
from types import FrameType
from typing import Any

import keras

from stepper.importers.keras import private
from stepper.patches import Patch, patched
from stepper.sources import MARKER, belongs_to, is_users, marker

#: The user's file and line that made each layer, loss and optimizer, by its id.
_made_at: dict[int, tuple[str, int]] = {}
_NO_LINE = (__file__, 1)


def marked() -> AbstractContextManager[None]:
    """Mark the calls of Keras's layers, losses, metrics and optimizers during a `with` block."""
    return patched([] if is_marked() else PATCHES)


def is_marked() -> bool:
    """Whether this is within a `with marked()` block."""
    return bool(keras.Layer.__call__.__code__.co_name == MARKER)


def _name_in_model(operation: Any) -> str:
    is_plain = not isinstance(operation, keras.Layer) and private.is_in_a_model(operation)
    return operation.name if is_plain else ""


def _noting_line(initialize: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialize)
    def note_line(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if id(self) not in _made_at and (frame := _making_frame(self, sys._getframe(1))):
            _made_at[id(self)] = frame.f_code.co_filename, frame.f_lineno
            weakref.finalize(self, _made_at.pop, id(self))
        initialize(self, *args, **kwargs)

    # Keras makes an operation's config from `getfullargspec`, which follows no wrapper.
    vars(note_line)["__signature__"] = inspect.signature(initialize)
    return note_line


def _making_frame(made: Any, frame: FrameType | None) -> FrameType | None:
    """The user's innermost frame, past those of the object's own `__init__`."""
    while frame is not None:
        code = frame.f_code
        if is_users(code.co_filename) and not (
            code.co_name == "__init__" and frame.f_locals.get("self") is made
        ):
            break
        frame = frame.f_back
    return frame


def _marking(method: Callable[..., Any], path_of: Callable[[Any], str]) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (path := path_of(self)):
            return method(self, *args, **kwargs)
        # Where the program makes the call itself, its own line says more.
        is_called_by_keras = belongs_to(sys._getframe(1).f_code.co_filename, "keras")
        place = _made_at.get(id(self), _NO_LINE) if is_called_by_keras else _NO_LINE
        return marker(path, *place)(method, (self, *args), kwargs)

    call.__code__ = call.__code__.replace(co_name=MARKER, co_qualname=MARKER)
    return wraps(method)(call)


_OPTIMIZERS = (private.BaseOptimizer, keras.optimizers.LossScaleOptimizer)
#: The methods whose calls are marked, each with what gives its object's path.
_MARKED: list[tuple[type, str, Callable[[Any], str]]] = [
    (keras.Layer, "__call__", private.path_of),
    (keras.Layer, "stateless_call", private.path_of),
    (keras.Operation, "__call__", _name_in_model),
    (keras.Loss, "__call__", attrgetter("name")),
    (private.CompileLoss, "__call__", lambda loss: "loss"),
    (private.CompileMetrics, "update_state", lambda metrics: "metrics"),
    *((owner, "apply", attrgetter("name")) for owner in _OPTIMIZERS),
    *((owner, "stateless_apply", attrgetter("name")) for owner in _OPTIMIZERS),
]
PATCHES = [
    *(
        Patch(owner, "__init__", _noting_line, "find the user's line that made it")
        for owner in (keras.Operation, keras.Loss, private.CompileMetrics, private.BaseOptimizer)
    ),
    *(
        Patch(owner, name, partial(_marking, path_of=path_of), "give each op its layer")
        for owner, name, path_of in _MARKED
    ),
]
