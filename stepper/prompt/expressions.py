"""The expressions that a user types: Python with `np`, and tensor names in backticks."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepper.errors import StepperError
from stepper.graph import Value

# A string literal is matched too, so that a backtick inside one stays text.
_PIECE = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_CONSTANTS = {"np": np, "nan": np.nan, "inf": np.inf}


class Expression:
    """A compiled expression. Each name in backticks becomes a variable, and never runs as code."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self._tensors: dict[str, str] = {}
        try:
            tree = ast.parse(_PIECE.sub(self._variable, self.text), mode="eval")
            self._code = compile(tree, "<expression>", "eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else error
            raise StepperError(f"Bad expression {self.text}: {reason}") from error
        used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
        #: The identifiers that Python does not know, which may be tensors without backticks.
        self.unbound = used - {*vars(builtins), *_CONSTANTS, *self._tensors.values()}

    def _variable(self, piece: re.Match[str]) -> str:
        if piece[1] is not None:
            return piece[1]
        return self._tensors.setdefault(piece[2], f"__tensor_{len(self._tensors)}__")

    def evaluate(
        self, tensor: Callable[[str], Value] | None = None, names: Mapping[str, Any] | None = None
    ) -> Any:
        """The expression's value. `tensor` looks up names in backticks; `names` are variables."""
        scope = {**_CONSTANTS, **(names or {})}
        for name, variable in self._tensors.items():
            if tensor is None:
                raise StepperError(f"No tensor has a value yet, so `{name}` cannot be used here.")
            scope[variable] = tensor(name)
        try:
            with np.errstate(all="ignore"):
                return eval(self._code, scope)
        except Exception as error:
            hint = " Tensors go in backticks." if tensor and isinstance(error, NameError) else ""
            reason = f"{type(error).__name__}: {str(error).rstrip('. ')}.{hint}"
            raise StepperError(f"Cannot evaluate {self.text}: {reason}") from error
