"""Tensors as text, in TensorFlow's format, and the op that writes it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepper.graph import Value
from stepper.kernels import shapes
from stepper.kernels.op import Op
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue
from stepper.values.dtypes import Array

FILE_PREFIX = "file://"

_ESCAPES = {
    **{code: f"\\{code:03o}" for code in (*range(32), 127)},
    **str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}),
}


def _decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


def _element(item: Any, quote: str = '"') -> str:
    if isinstance(item, bytes):
        escaped = item.decode(errors="surrogateescape").translate(_ESCAPES)
        return quote + _decoded(escaped.encode(errors="surrogateescape")) + quote
    if isinstance(item, np.floating):
        # Few digits if they give the number back, and otherwise as many as always do.
        number, few, all_needed = (item, 15, 17) if item.itemsize == 8 else (np.float32(item), 6, 9)
        short = f"{number:.{few}g}"
        return short if type(number)(short) == number else f"{number:.{all_needed}g}"
    if isinstance(item, np.complexfloating):
        return f"({_element(item.real)},{_element(item.imag)})"
    return str(int(item))


def _first_and_last(count: int, summarize: int, show: Callable[[int], str]) -> list[str]:
    if summarize == -1 or count <= 2 * summarize:
        return [*map(show, range(count))]
    return [*map(show, range(summarize)), "...", *map(show, range(count - summarize, count))]


def _dense(array: Array, summarize: int, depth: int = 1) -> str:
    if not array.ndim:
        return _element(array[()])
    gap = " " if array.ndim == 1 else "\n" * (array.ndim - 1) + " " * depth
    rows = _first_and_last(
        len(array), summarize, lambda i: _dense(array[i, ...], summarize, depth + 1)
    )
    return f"[{gap.join(rows)}]"


def _ragged(value: Array | RaggedTensorValue, rows: range, summarize: int) -> str:
    def row(position: int) -> str:
        index = rows[position]
        if isinstance(value, RaggedTensorValue):
            return _ragged(value.values, range(*value.row_splits[index : index + 2]), summarize)
        item = value[index]
        if isinstance(item, np.ndarray):
            return _ragged(item, range(len(item)), summarize)
        return str(item).lower() if isinstance(item, np.bool_) else _element(item, "'")

    return f"[{', '.join(_first_and_last(len(rows), summarize, row))}]"


def _text(value: Value, summarize: int) -> str:
    if isinstance(value, SparseTensorValue):
        indices, values, shape = (_dense(part, summarize) for part in value)
        return f"'SparseTensor(indices={indices}, values={values}, shape={shape})'"
    if isinstance(value, RaggedTensorValue):
        return _ragged(value, range(len(value.row_splits) - 1), summarize)
    return _dense(np.asarray(value), summarize)


def _format(*values: Value, pieces: Sequence[str], summarize: int) -> str:
    """`pieces` are the text before, between and after the values."""
    texts = [_text(value, summarize) for value in values]
    return "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))


def _print(
    *values: Value, pieces: Sequence[str], summarize: int, end: str, output_stream: Any
) -> tuple[()]:
    alone = values[0] if list(pieces) == ["", ""] else None
    if isinstance(alone, np.ndarray) and alone.dtype == object and not alone.ndim:
        text = _decoded(alone.item()) + end
    else:
        text = _format(*values, pieces=pieces, summarize=summarize) + end
    if callable(output_stream):
        output_stream("%s", text.removesuffix("\n"))
    elif output_stream.startswith(FILE_PREFIX):
        path = output_stream.removeprefix(FILE_PREFIX)
        with open(path, "a", encoding="utf-8", newline="") as file:
            file.write(text)
    else:
        # Looked up now, since the stream may have been redirected since the node was made.
        print(text, end="", file=getattr(sys, output_stream), flush=True)
    return ()


STRING_FORMAT = Op(
    "StringFormat",
    lambda *values, **attrs: _format(*values, **attrs).encode(),
    shape=shapes.always(()),
    gives=np.dtype(object),
    any_form=True,
)
PRINT = Op(
    "PrintV2",
    _print,
    shape=shapes.always([]),
    gives=np.dtype(object),
    packed=True,
    any_form=True,
    meaning="print",
)
