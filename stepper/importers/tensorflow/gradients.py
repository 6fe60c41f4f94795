"""Notes which op each of a tape's gradient ops belongs to, which TensorFlow's names often omit.

The op's name goes on Python's stack as that of a frame, so it is kept wherever source lines are.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import tensorflow as tf

from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import execute, ops, pywrap_tfe
from stepper.internal_errors import guard
from stepper.patches import replaced
from stepper.sources import SourceLine

_FRAME = re.compile(r"<gradient of (.*)>")


class _Scope(str):
    """An op's name scope, which is the one thing that a tape keeps of it as it was given."""

    op_name = ""


@contextmanager
def noted() -> Iterator[None]:
    """Note it for the gradients that are traced during a `with` block."""
    is_outermost = execute.record_gradient is not _record
    pywrap_tfe.TFE_Py_RegisterGradientFunction(_differentiate)
    try:
        with replaced(execute, "record_gradient", _record):
            yield
    finally:
        if is_outermost:
            pywrap_tfe.TFE_Py_RegisterGradientFunction(private.differentiate)


def forward_name_in(stack: Iterable[SourceLine]) -> str:
    """The name of the op whose gradient was being traced when this was the stack, or nothing."""
    names = [found[1] for line in stack if (found := _FRAME.fullmatch(line.function))]
    return names[-1] if names else ""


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
