"""The rules by which `scan`, `while_loop`, `cond` and `switch` pass through their bodies."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from itertools import count
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepper.graph import Node, Pass, Value
from stepper.importers.jax.values import stacked

Passes: TypeAlias = Generator[Pass, Sequence[Value], Sequence[Value]]


def _scan(node: Node, *inputs: Value) -> Passes:
    (body,), length = node.bodies, node.attrs["length"]
    shared, carried, sequences = parts(inputs, node.attrs["num_consts"], node.attrs["num_carry"])
    order, rows = -1 if node.attrs["reverse"] else 1, []
    for iteration, index in enumerate(range(length)[::order]):
        items = [lax.dynamic_index_in_dim(each, index, keepdims=False) for each in sequences]
        outputs = yield Pass(body, [*shared, *carried, *items], iteration)
        carried, row = parts(outputs, len(carried))
        rows.append(row)
    return [
        *carried,
        *(
            stacked([row[column] for row in rows[::order]], tensor)
            for column, tensor in enumerate(node.outputs[len(carried) :])
        ),
    ]


def _while(node: Node, *inputs: Value) -> Passes:
    test, body = node.bodies
    for_test, shared, carried = parts(
        inputs, node.attrs["cond_nconsts"], node.attrs["body_nconsts"]
    )
    for iteration in count():
        (goes_on,) = yield Pass(test, [*for_test, *carried], iteration)
        if not np.any(goes_on):
            break
        outputs = yield Pass(body, [*shared, *carried], iteration)
        carried = where_running(goes_on, outputs, carried)
    return carried


def _cond(node: Node, index: Value, *operands: Value) -> Passes:
    return (yield Pass(node.bodies[int(index)], operands))


#: Each takes the node, and then its inputs.
RULES: dict[str, Any] = {"scan": _scan, "while": _while, "cond": _cond}


def where_running(goes_on: Value, new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
    """Under `vmap` a loop runs until its last example ends, and the others keep their values."""
    if not (axes := jnp.ndim(goes_on)):
        return [*new]
    masks = (lax.broadcast_in_dim(goes_on, jax.typeof(each).shape, range(axes)) for each in new)
    return [*map(lax.select, masks, new, old)]


def parts(values: Sequence[Any], *sizes: int) -> list[list[Any]]:
    """Some values in parts of these sizes, and then the rest."""
    ends = [sum(sizes[:number]) for number in range(len(sizes) + 1)]
    return [[*values[start:end]] for start, end in zip(ends, [*ends[1:], None], strict=True)]
