"""Notes what a `GradientTape` does while a function is traced, which the graph itself does not say.

Each gradient op gets the name of its forward op. That goes on Python's stack as the name of a
frame, so it is kept wherever source lines are. Each call of `gradient` is kept on the traced graph.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

import tensorflow as tf

from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import execute, ops, pywrap_tfe
from stepper.internal_errors import guard
from stepper.patches import Patch, patched
from stepper.sources import SourceLine

_FRAME = re.compile(r"<gradient of (.*)>")
_TAPE_CALLS = "_stepper_tape_calls"


class _Scope(str):
    """An op's name scope, which is the one thing that a tape keeps of it as it was given."""

    op_name = ""


class TapeCall(NamedTuple):
    """One call of `GradientTape.gradient`, in the tensors of the graph that was being traced."""

    #: None if several tensors were differentiated at once.
    loss: Any | None
    #: Each variable's handle, with its gradient: a tensor or `tf.IndexedSlices`.
    gradients: list[tuple[Any, Any]]


@contextmanager
def noted() -> Iterator[None]:
    """Take the notes for all functions that are traced during a `with` block."""
    is_outermost = execute.record_gradient is not _record
    pywrap_tfe.TFE_Py_RegisterGradientFunction(_differentiate)
    try:
        with patched(PATCHES if is_outermost else []):
            yield
    finally:
        if is_outermost:
            pywrap_tfe.TFE_Py_RegisterGradientFunction(private.differentiate)


def tape_calls_in(graph: Any) -> list[TapeCall]:
    """The calls that were noted in a function's own graph, and that gave a variable a gradient."""
    calls: list[TapeCall] = getattr(graph, _TAPE_CALLS, [])
    return calls


def only_gradients(calls: Sequence[TapeCall]) -> list[tuple[Any, Any]]:
    """The handle and the gradient of each variable that these calls give just one gradient."""
    pairs = [pair for call in calls for pair in call.gradients]
    counts = Counter(id(handle) for handle, _ in pairs)
    return [(handle, gradient) for handle, gradient in pairs if counts[id(handle)] == 1]


def forward_name_in(stack: Iterable[SourceLine]) -> str:
    """The name of the op whose gradient was being traced when this was the stack, or nothing."""
    names = [found[1] for line in stack if (found := _FRAME.fullmatch(line.function))]
    return names[-1] if names else ""


def _noting_calls(gradient: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(gradient)
    def noting(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = gradient(tape, target, sources, *args, **kwargs)
        # A distributed variable raises a ValueError if it is asked outside a replica.
        with guard, suppress(ValueError):
            if tf.inside_function():
                _note_call(target, tf.nest.flatten(sources), tf.nest.flatten(gradients))
        return gradients

    return noting


def _note_call(target: Any, sources: Sequence[Any], gradients: Sequence[Any]) -> None:
    pairs = [
        (source.handle, gradient)
        for source, gradient in zip(sources, gradients, strict=True)
        if gradient is not None and hasattr(source, "handle")
    ]
    if pairs:
        call = TapeCall(target if tf.is_symbolic_tensor(target) else None, pairs)
        graph = ops.get_default_graph()
        setattr(graph, _TAPE_CALLS, [*tape_calls_in(graph), call])


def _record(op_type: str, inputs: Any, attrs: Any, outputs: Sequence[Any]) -> None:
    with guard:
        scope = _Scope(ops.get_name_scope())
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            scope.op_name = outputs[0].op.name
    pywrap_tfe.TFE_Py_RecordGradient(op_type, inputs, attrs, outputs, scope)


def _differentiate(*args: Any) -> Any:
    if not (name := getattr(args[-1], "op_name", "")):
        return private.differentiate(*args)
    code = _call.__code__.replace(co_name=f"<gradient of {name}>")
    return FunctionType(code, globals())(args)


def _call(args: Sequence[Any]) -> Any:
    return private.differentiate(*args)


PATCHES = [
    Patch(execute, "record_gradient", lambda original: _record, "name each gradient's forward op"),
    Patch(tf.GradientTape, "gradient", _noting_calls, "find the loss and the weights' gradients"),
]
