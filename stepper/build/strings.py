"""String tensors."""

from __future__ import annotations

from typing import Any

from stepper.build.nodes import emit
from stepper.build.operands import convert_to_tensor
from stepper.build.scopes import op_scope
from stepper.build.tensor import Tensor
from stepper.errors import StepperError
from stepper.kernels.text import STRING_FORMAT


def checked_summarize(summarize: int | None) -> int:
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
    """The template as a string tensor, with each placeholder replaced by one input's text."""
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    pieces = tuple(template.split(placeholder))
    if len(pieces) != len(inputs) + 1:
        raise StepperError(
            f"The template has {len(pieces) - 1} of {placeholder}, for {len(inputs)} inputs."
        )
    with op_scope(name, "StringFormat", inputs) as scope:
        tensors, summarize = [*map(convert_to_tensor, inputs)], checked_summarize(summarize)
        return emit(STRING_FORMAT, *tensors, name=scope, pieces=pieces, summarize=summarize)
