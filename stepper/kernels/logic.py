"""Comparisons, boolean algebra and selection."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepper.kernels import shapes
from stepper.kernels.op import BOOLS, FLOATS, REALS, Op, elementwise
from stepper.values.dtypes import Array

_BOOL = np.dtype(bool)

EQUAL = elementwise("Equal", np.equal, gives=_BOOL, meaning="eq")
NOT_EQUAL = elementwise("NotEqual", np.not_equal, gives=_BOOL, meaning="ne")
LESS = elementwise("Less", np.less, takes=REALS, gives=_BOOL, meaning="lt")
LESS_EQUAL = elementwise("LessEqual", np.less_equal, takes=REALS, gives=_BOOL, meaning="le")
GREATER = elementwise("Greater", np.greater, takes=REALS, gives=_BOOL, meaning="gt")
GREATER_EQUAL = elementwise(
    "GreaterEqual", np.greater_equal, takes=REALS, gives=_BOOL, meaning="ge"
)

LOGICAL_AND = elementwise("LogicalAnd", np.logical_and, takes=BOOLS)
LOGICAL_OR = elementwise("LogicalOr", np.logical_or, takes=BOOLS)
LOGICAL_XOR = elementwise("LogicalXor", np.logical_xor, takes=BOOLS)
LOGICAL_NOT = Op("LogicalNot", np.logical_not, takes=BOOLS)

IS_NAN = Op("IsNan", np.isnan, takes=FLOATS, gives=_BOOL)
IS_INF = Op("IsInf", np.isinf, takes=FLOATS, gives=_BOOL)
IS_FINITE = Op("IsFinite", np.isfinite, takes=FLOATS, gives=_BOOL)


def _picks_rows(condition: shapes.Sizes, values: shapes.Sizes) -> bool:
    """Whether the condition is a vector with one entry for each row, as TensorFlow 1 reads it."""
    return len(condition) == 1 and len(values) > 1 and condition[0] == values[0]


def _select(condition: Array, x: Array, y: Array) -> Array:
    if condition.ndim == 1:
        values = np.broadcast_shapes(x.shape, y.shape)
        if _picks_rows(condition.shape, values):
            condition = np.expand_dims(condition, tuple(range(1, len(values))))
    return np.where(condition, x, y)


@shapes.needs_ranks
def _selected(condition: shapes.Sizes, x: shapes.Sizes, y: shapes.Sizes) -> Any:
    values = shapes.broadcast(x, y)
    return values if _picks_rows(condition, values) else shapes.broadcast(condition, values)


SELECT: Op = Op(
    "Select",
    _select,
    lambda n, g: (None, n.emit(SELECT, n.x, g, 0), n.emit(SELECT, n.x, 0, g)),
    shape=_selected,
    takes=BOOLS,
    gives=1,
    broadcasts=True,
    meaning="where",
)
WHERE = Op(
    "Where",
    np.argwhere,
    shape=lambda x: (None, None if x is None else len(x)),
    takes=BOOLS + REALS,
    gives=np.dtype(np.int64),
    meaning="nonzero",
)
