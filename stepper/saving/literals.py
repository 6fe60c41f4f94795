"""An op's attributes and fixed arguments as JSON, with nothing lost.

What JSON lacks is an object of one key, which says what it is: `{"float": "nan"}`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from stepper.values.dtypes import dtype_named


class NotALiteralError(TypeError):
    """A value has no form in JSON."""


def refuse(value: Any) -> NoReturn:
    """Raise `NotALiteralError` for a value."""
    raise NotALiteralError(type(value).__name__)


def to_literal(value: Any, other: Callable[[Any], Any] = refuse) -> Any:
    """A value as JSON. `other` encodes each part whose type is neither Python's nor numpy's."""

    def each(items: Any) -> list[Any]:
        return [to_literal(item, other) for item in items]

    match value:
        case np.ndarray() | np.generic():
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [value.dtype.name, [*value.shape], each(value.ravel().tolist())]}
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case complex():
            return {"complex": each([value.real, value.imag])}
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return each(value)
        case tuple() if not hasattr(value, "_fields"):
            return {"tuple": each(value)}
        case dict():
            return {"dict": [each(item) for item in value.items()]}
        case slice():
            return {"slice": each([value.start, value.stop, value.step])}
        case np.dtype():
            return {"dtype": value.name}
    return {"ellipsis": None} if value is ... else other(value)


def from_literal(data: Any, others: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """The value that `to_literal` was given. `others` reads what `other` wrote, by its key."""
    if isinstance(data, list):
        return [from_literal(item, others) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if others and kind in others:
        return others[kind](content)
    if kind not in _READERS:
        raise ValueError(f"no value is of the kind {kind!r:.40}")
    return _READERS[kind](from_literal(content, others))


def _array(parts: list[Any]) -> Any:
    dtype, shape, elements = parts
    return np.array(elements, dtype_named(dtype)).reshape(shape)


_READERS: dict[str, Callable[[Any], Any]] = {
    "array": _array,
    "scalar": lambda parts: _array(parts)[()],
    "float": float,
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "tuple": tuple,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "dtype": dtype_named,
    "ellipsis": lambda nothing: ...,
}
