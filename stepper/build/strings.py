"""Ops that turn tensors into text: `st.strings.format` and `st.print`."""

from __future__ import annotations

import pprint
import re
import sys
from typing import Any

from stepper.build.nodes import add_node, emit
from stepper.build.operands import convert_to_tensor
from stepper.build.scopes import op_scope
from stepper.build.tensor import Operand, Operation, Tensor
from stepper.errors import StepperError
from stepper.graph import Role
from stepper.kernels.text import FILE_PREFIX, PRINT, STRING_FORMAT
from stepper.values.arrays import map_nested


def _checked_summarize(summarize: int | None) -> int:
    """The `summarize` argument of a print, or its default, once it is known to be valid."""
    if summarize is None:
        return 3
    if not isinstance(summarize, int) or summarize < -1:
        raise StepperError(f"summarize is a number of elements, or -1 for all, not {summarize!r}.")
    return summarize


def format(
    template: str,
    inputs: Any,
    summarize: int | None = 3,
    name: str | None = None,
    *,
    placeholder: str = "{}",
) -> Tensor:
    """A string tensor: `template`, with each `placeholder` replaced by the text of one of `inputs`.

    `summarize` is the number of elements shown at each end of an axis, or -1 for all. `name` names
    the node.

    >>> st.strings.format("x = {}", st.range(10), summarize=2).eval()
    b'x = [0 1 ... 8 9]'
    """
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    pieces = tuple(template.split(placeholder))
    if len(pieces) != len(inputs) + 1:
        raise StepperError(
            f"The template has {len(pieces) - 1} of {placeholder}, for {len(inputs)} inputs."
        )
    with op_scope(name, "StringFormat", inputs) as scope:
        tensors, summarize = [*map(convert_to_tensor, inputs)], _checked_summarize(summarize)
        return emit(STRING_FORMAT, *tensors, name=scope, pieces=pieces, summarize=summarize)


_CURRENT_STDERR = object()
_LOGGING_FUNCTIONS = {"debug", "info", "warn", "warning", "error", "critical", "fatal"}
# A repr never holds a bare NUL, so the user's own text cannot be taken for a marker.
_MARKER = re.compile(r"\0(\d+)\0")


class _TensorMarker:
    """Stands for a tensor while pprint lays out the list or dict around it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return f"\0{self.number:02}\0"


def _stream(stream: Any) -> Any:
    if stream is _CURRENT_STDERR or stream is sys.stderr or stream is sys.__stderr__:
        return "stderr"
    if stream is sys.stdout or stream is sys.__stdout__:
        return "stdout"
    if isinstance(stream, str) and stream.startswith(FILE_PREFIX) and stream != FILE_PREFIX:
        return stream
    module = getattr(stream, "__module__", None) or ""
    if module.endswith("logging") and getattr(stream, "__name__", "") in _LOGGING_FUNCTIONS:
        return stream
    raise StepperError(
        f"Unsupported output stream {stream!r:.60}. "
        f'Use sys.stdout, sys.stderr, a logging function or "{FILE_PREFIX}PATH".'
    )


def _template(inputs: tuple[Any, ...], sep: str) -> tuple[list[str], list[Tensor]]:
    """The text before, between and after the tensors in `inputs`, and those tensors in order."""
    found: list[Operand] = []

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, Operation):
            raise StepperError(f"{leaf.name} is a node, so it has no value to print.")
        if not isinstance(leaf, Operand):
            return leaf
        found.append(leaf)
        return _TensorMarker(len(found) - 1)

    pieces, tensors = [""], []
    for position, item in enumerate(inputs):
        laid_out = pprint.pformat(map_nested(mark, item))
        first, *rest = [item] if isinstance(item, str) else _MARKER.split(laid_out)
        pieces[-1] += sep + first if position else first
        tensors += [convert_to_tensor(found[int(number)]) for number in rest[::2]]
        pieces += rest[1::2]
    return pieces, tensors


def print(
    *inputs: Any,
    output_stream: Any = _CURRENT_STDERR,
    summarize: int | None = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> Operation:
    """A node that prints when it runs.

    Args:
        inputs: Tensors and Python values, which may be nested in lists, tuples and dicts.
        output_stream: `sys.stderr` (the default), `sys.stdout`, a logging function, or
            `"file://PATH"` to append to a file.
        summarize: The number of elements shown at each end of an axis, or -1 for all.
        sep: The text between inputs.
        end: The text after the last input.
        name: The node's name.

    >>> st.print("x:", st.range(10), output_stream=sys.stdout).run()
    x: [0 1 2 ... 7 8 9]
    """
    if not (isinstance(sep, str) and isinstance(end, str)):
        raise StepperError("sep and end must be text.")
    attrs = {"output_stream": _stream(output_stream), "summarize": _checked_summarize(summarize)}
    with op_scope(name, "PrintV2", inputs) as scope:
        pieces, tensors = _template(inputs, sep)
        attrs |= {"pieces": tuple(pieces), "end": end}
        return add_node(PRINT, tensors, attrs, scope, role=Role.EFFECT)
