"""Random tensors."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

from stepper.build import dtypes
from stepper.build.graphs import get_default_graph
from stepper.build.math import add
from stepper.build.nodes import add_node
from stepper.build.operands import convert_to_tensor, integers
from stepper.build.scopes import builder_for, op_scope
from stepper.build.tensor import Tensor
from stepper.errors import StepperError
from stepper.graph import State
from stepper.kernels import state as kernels
from stepper.kernels.op import FLOATS, INTEGERS, Op
from stepper.values.dtypes import DType, dtype_name, kind_of

__all__ = ["normal", "set_random_seed", "truncated_normal", "uniform"]


def set_random_seed(seed: int | None) -> None:
    """Set the `seed` of the random ops that are added to the default graph from now on.

    >>> st.set_random_seed(1)
    >>> x = st.random_normal([])
    >>> print(st.Session().run(x) == st.Session().run(x))
    True
    """
    get_default_graph().seed = _checked_seed(seed)


def _checked_seed(seed: Any) -> int | None:
    if seed is not None and not isinstance(seed, int | np.integer):
        raise StepperError(f"A seed is an integer or None, not {seed!r:.60}.")
    return None if seed is None else int(seed) % 2**64


def draw(
    op: Op, shape: Any, dtype: DType, seed: int | None, *inputs: Tensor, name: str | None = None
) -> Tensor:
    """Add a random op, with the hidden state that counts its draws."""
    builder = builder_for()
    graph_seed, seed = _checked_seed(builder.graph.seed), _checked_seed(seed)
    if seed is not None:
        key = (graph_seed or 0, 0, seed)
    else:
        builder.random_ops += 1
        key = (secrets.randbits(64) if graph_seed is None else graph_seed, builder.random_ops, 0)
    attrs = {"shape": integers(shape, "shape"), "dtype": dtype, "seed": key}
    name = builder.claim(name or op.type)
    return add_node(op, inputs, attrs, f"{name}/", updates=(State(f"{name}/draws"),)).outputs[0]


def _float_dtype(dtype: Any) -> DType:
    found = dtypes.as_dtype(dtype)
    if kind_of(found) not in FLOATS:
        raise dtypes.DTypeError(f"These random numbers cannot be {dtype_name(found)}.")
    return found


def _scaled(
    op: Op, shape: Any, mean: Any, stddev: Any, dtype: Any, seed: int | None, name: str
) -> Tensor:
    with op_scope(name, values=[shape, mean, stddev]) as scope:
        dtype = _float_dtype(dtype)
        mean = convert_to_tensor(mean, dtype, "mean")
        stddev = convert_to_tensor(stddev, dtype, "stddev")
        return add(draw(op, shape, dtype, seed) * stddev, mean, scope)


def normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normal random numbers of this `mean` and `stddev`, drawn anew in each run.

    The result has this `shape` and `dtype`. `seed` is the op's own seed, and `name` names the node.

    >>> print(st.random.normal([10_000], mean=5.0, seed=0).eval().mean().round(1))
    5.0
    """
    return _scaled(kernels.RANDOM_NORMAL, shape, mean, stddev, dtype, seed, name or "random_normal")


def truncated_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normal random numbers, each drawn again if it is more than two `stddev` from the `mean`.

    The result has this `shape` and `dtype`. `seed` is the op's own seed, and `name` names the node.

    >>> print(abs(st.random.truncated_normal([10_000], seed=0).eval()).max().round(1))
    2.0
    """
    name = name or "truncated_normal"
    return _scaled(kernels.TRUNCATED_NORMAL, shape, mean, stddev, dtype, seed, name)


def uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Uniform random numbers from `minval` up to but not including `maxval`, which for floats is 1.

    The result has this `shape` and `dtype`. `seed` is the op's own seed, and `name` names the node.

    >>> print(np.unique(st.random.uniform([100], 1, 4, st.int32, seed=0).eval()))
    [1 2 3]
    """
    dtype = dtypes.as_dtype(dtype)
    if maxval is None and kind_of(dtype) in INTEGERS:
        raise StepperError("Random integers need a maxval.")
    with op_scope(name, "random_uniform", [shape, minval, maxval]) as scope:
        low = convert_to_tensor(minval, dtype, "min")
        high = convert_to_tensor(1 if maxval is None else maxval, dtype, "max")
        if kind_of(dtype) in INTEGERS:
            return draw(kernels.RANDOM_UNIFORM_INT, shape, dtype, seed, low, high, name=scope)
        unit = draw(kernels.RANDOM_UNIFORM, shape, _float_dtype(dtype), seed)
        return add(unit * (high - low), low, scope)
