"""The integer divisions that the processor traps on, where onnxruntime does not look first."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NoReturn

import numpy as np
import onnxruntime

from stepper.errors import InvalidArgumentError
from stepper.graph import Value
from stepper.version import version_numbers

#: Why the call that this thread last stepped would crash the process, if it would.
WOULD_CRASH: ContextVar[str] = ContextVar("would_crash", default="")

_LOOKS_FOR_ZERO = version_numbers(onnxruntime.__version__) >= (1, 26)


def safe_to_divide(op: str, values: Sequence[Value]) -> Sequence[Value]:
    """Inputs that give a `Div` or a `Mod` the same result with no trap, or else an error."""
    if len(values) != 2 or not all(np.asarray(value).dtype.kind in "iu" for value in values):
        return values
    dividend, divisor = values
    if not _LOOKS_FOR_ZERO and dividend.size and not divisor.all():
        _refuse(f"Integer {'division' if op == 'Div' else 'modulo'} by zero")
    if dividend.dtype not in ("i4", "i8") or not (divisor == -1).any():
        return values
    if op == "Mod":
        return [dividend, np.where(divisor == -1, np.ones_like(divisor), divisor)]
    lowest = np.iinfo(dividend.dtype).min
    if ((dividend == lowest) & (divisor == -1)).any():
        _refuse(f"{lowest} / -1 does not fit {dividend.dtype}")
    return values


def _refuse(reason: str) -> NoReturn:
    WOULD_CRASH.set(reason)
    raise InvalidArgumentError(reason)
