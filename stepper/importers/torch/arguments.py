"""What a module or a function is called with."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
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


def positional_names(function: Any, count: int) -> list[str]:
    """The names under which a function takes this many positional arguments."""
    names: list[str] = []
    rest = "args"
    # A builtin may have no signature.
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
    return [*names, *(f"{rest}_{index}" for index in range(count))][:count]
