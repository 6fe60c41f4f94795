"""What a module or a function is called with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepper.errors import StepperError


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of `st.load` and its like, as a tuple and a dict."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise StepperError(
            f"args is a tuple or one tensor, not a {type(args).__name__}. "
            "Arguments that have names go in kwargs."
        )
    return tuple(args or ()), dict(kwargs or {})
