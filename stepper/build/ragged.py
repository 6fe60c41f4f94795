"""Ragged tensors. Each is one tensor, whose value is a `RaggedTensorValue`."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepper.build.operands import add_constant, as_array
from stepper.build.tensor import Tensor
from stepper.errors import StepperError
from stepper.graph import Form
from stepper.values.arrays import RaggedTensorValue
from stepper.values.dtypes import Array


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


def constant(
    pylist: Any, dtype: Any = None, ragged_rank: int | None = None, *, name: str | None = None
) -> Tensor:
    """A ragged constant of any `dtype` from `pylist`, whose nested lists may differ in length.

    With `ragged_rank`, only that many axes after the first are ragged. `name` names the node.

    >>> st.ragged.constant([[1, 2], [], [3]]).eval().to_list()
    [[1, 2], [], [3]]
    """
    if not _is_row(pylist):
        raise StepperError(f"ragged.constant takes a list, not {pylist!r:.60}.")
    items, splits = list(pylist), list[Array]()
    while len(splits) != ragged_rank and any(map(_is_row, items)):
        if not all(map(_is_row, items)):
            raise StepperError("The values of a ragged tensor must all be nested equally deep.")
        splits.append(np.cumsum([0, *map(len, items)], dtype=np.int64))
        items = [item for row in items for item in row]
    if ragged_rank is not None and len(splits) != ragged_rank:
        raise StepperError(f"The lists are not nested deep enough for ragged_rank={ragged_rank}.")
    flat = as_array(items, dtype)
    value: Array | RaggedTensorValue = flat
    for row_splits in reversed(splits):
        value = RaggedTensorValue(value, row_splits)
    shape = (len(pylist), *[None] * len(splits), *flat.shape[1:])
    form: Form = "ragged" if splits else "dense"
    return add_constant(value, flat.dtype, shape, name or "RaggedConstant", form)
