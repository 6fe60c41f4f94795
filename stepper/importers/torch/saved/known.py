"""The ops that a saved call may name: torch's own, as far as they only compute."""

from __future__ import annotations

import math
import operator
import re
from functools import cache
from typing import Any

import torch

from stepper.importers.torch import ops, private

_NAME = re.compile(r"(aten|prims)\.(\w+)\.(\w+)")
# These reach a file, the terminal or a setting, run a backward pass, or take on trust where a
# tensor's elements lie.
_NOT_JUST_COMPUTING = re.compile(
    "|".join([*ops.FILE_OPS, "_print|_cufft.*|_backward|set_?|set_data|_reshape_alias.*|.*_unsafe"])
)
# The same ops, but these check their bounds.
_CHECKED = {"aten._reshape_alias.default": "aten.as_strided.default"}
_OPERATORS = "add sub mul truediv floordiv mod neg pos abs eq ne lt le gt ge and_ or_ not_ getitem"
_SIZES = "sym_max sym_min sym_float sym_int sym_not sym_ite sym_sum _sym_sqrt"
#: What exported programs do to sizes and numbers. A power or a shift could take for ever.
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(torch, name) for name in _SIZES.split()},
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc)},
}


@cache
def op_named(name: str) -> Any:
    """The op of a name such as `aten.add.Tensor`, or None if that is not a known one."""
    if (match := _NAME.fullmatch(name)) is None:
        return _ARITHMETIC.get(name)
    namespace, bare, overload = match.groups()
    op: Any = getattr(getattr(getattr(torch.ops, namespace), bare, None), overload, None)
    is_known = isinstance(op, private.OpOverload) and not _NOT_JUST_COMPUTING.fullmatch(bare)
    return op if is_known and private.has_kernel(op) else None


def name_of(op: Any) -> str | None:
    """The name that `op_named` knows an op by, if it does."""
    name = str(op) if isinstance(op, private.OpOverload) else getattr(op, "__name__", "")
    return name if op_named(name) is op else _CHECKED.get(name)
