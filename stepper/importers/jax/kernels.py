"""Computes an equation by its own primitive, and takes loops and branches through their bodies."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from stepper.errors import UnimplementedError
from stepper.graph import Node, Pass, Value
from stepper.importers.jax import private
from stepper.importers.jax.values import stacked


@dataclass(frozen=True, eq=False)
class EquationKernel:
    """The kernel of one equation."""

    equation: JaxprEqn

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        try:
            outputs = private.bind(self.equation, inputs, self.equation.params)
        except (TypeError, LookupError, AttributeError, AssertionError) as error:
            # JAX accepted this equation when it traced the program, so the program is not at fault.
            reason = f"stepper cannot compute it with JAX {jax.__version__}: {error!r}"
            raise UnimplementedError(reason) from error
        # JAX computes in the background, so an error or a time would be laid on a later node.
        jax.block_until_ready(outputs)
        if self.equation.effects:
            jax.effects_barrier()
        return outputs

    def in_float64(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """The outputs as numpy's arrays, for inputs whose floats are float64."""
        if any(jaxprs_in_params(self.equation.params)):
            raise TypeError("the function inside it has fixed dtypes")
        params = {name: _widened(value) for name, value in self.equation.params.items()}
        with jax.enable_x64(True):
            return [*map(np.asarray, private.bind(self.equation, inputs, params))]


def _widened(param: Any) -> Any:
    is_float = isinstance(param, np.dtype) and jnp.issubdtype(param, jnp.floating)
    return np.dtype(np.float64) if is_float else param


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
    """Split a sequence into parts of these sizes, and one more with the rest."""
    ends = [sum(sizes[:number]) for number in range(len(sizes) + 1)]
    return [[*values[start:end]] for start, end in zip(ends, [*ends[1:], None], strict=True)]
