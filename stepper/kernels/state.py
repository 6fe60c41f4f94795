"""Ops with state: reads and updates of variables, and random draws.

A read or an update takes its variables' tensors as inputs, which gives the graph its edges. It
computes from the values that the engine passes after the inputs, which are the current ones.
A random op's state is its number of earlier draws, and its result depends only on that and a seed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError, uninitialized
from stepper.graph import Shape
from stepper.kernels import shapes
from stepper.kernels.op import FLOATS, INTEGERS, NUMBERS, Op, no_gradient
from stepper.values.conversion import check_shape
from stepper.values.dtypes import Array, DType, float_info

# Variables


def _read(ref: object, value: Array | None, *, variable: str) -> Sequence[Array]:
    if value is None:
        raise uninitialized(variable)
    return (value,)


def _assign(ref: object, value: Array, old: object, *, fits: Shape | None) -> Sequence[Array]:
    check_shape(value.shape, fits)
    return value, value


READ = Op("Identity", _read, lambda n, g: [g], packed=True)
INITIALIZED_VALUE = Op(
    "InitializedValue",
    lambda ref, initial, value, variable: (initial if value is None else value,),
    no_gradient,
    packed=True,
    meaning="identity",
)
ASSIGN = Op("Assign", _assign, no_gradient, shape=shapes.of_second, packed=True)


def _update(type: str, step: Callable[..., Sequence[Any]], takes: str, meaning: str = "") -> Op:
    """An op that updates variables. `step` maps their values and the other inputs to new values.

    The last input has the first variable's shape, and those before it are scalars.
    """

    def kernel(*values: Any, variables: Sequence[str], **attrs: Any) -> Sequence[Array]:
        *scalars, change = values[len(variables) : -len(variables)]
        current = values[-len(variables) :]
        for name, value in zip(variables, current, strict=True):
            if value is None:
                raise uninitialized(name)
            if value.shape != change.shape:
                raise InvalidArgumentError(
                    f"{name} has shape {value.shape}, but its update has shape {change.shape}"
                )
        if any(scalar.ndim for scalar in scalars):
            raise InvalidArgumentError("an optimizer's rates must be scalars")
        results = step(*current, *scalars, change, **attrs)
        # A bfloat16 variable has its rates in float32, and numpy 1 widens scalars.
        updated = [np.asarray(result, change.dtype) for result in results]
        return updated[0], *updated

    return Op(type, kernel, no_gradient, takes=takes, packed=True, meaning=meaning)


def _momentum(
    x: Array, velocity: Array, rate: Array, momentum: Array, g: Array, *, use_nesterov: bool
) -> Sequence[Any]:
    velocity = momentum * velocity + g
    return x - rate * (g + momentum * velocity if use_nesterov else velocity), velocity


def _adam(x: Array, m: Array, v: Array, *inputs: Array) -> Sequence[Any]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, g = inputs
    m = m + (1 - beta1) * (g - m)
    v = v + (1 - beta2) * (g * g - v)
    unbiased_rate = rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    return x - unbiased_rate * m / (np.sqrt(v) + epsilon), m, v


ASSIGN_ADD = _update("AssignAdd", lambda x, change: [np.add(x, change)], NUMBERS, "add")
ASSIGN_SUB = _update("AssignSub", lambda x, change: [np.subtract(x, change)], NUMBERS, "sub")
ASSIGN_MUL = _update("AssignMul", lambda x, change: [np.multiply(x, change)], NUMBERS, "mul")
APPLY_GRADIENT_DESCENT = _update("ApplyGradientDescent", lambda x, rate, g: [x - rate * g], FLOATS)
APPLY_MOMENTUM = _update("ApplyMomentum", _momentum, FLOATS)
APPLY_ADAM = _update("ApplyAdam", _adam, FLOATS)


# Random numbers


def _random(type: str, sample: Callable[..., Any], **fields: Any) -> Op:
    def kernel(*values: Any, shape: Sequence[int], dtype: DType, seed: Sequence[int]) -> Any:
        *inputs, draws = values
        draws = np.int64(draws or 0)
        generator = np.random.default_rng([*seed, int(draws)])
        return np.asarray(sample(generator, shape, dtype, *inputs), dtype), draws + 1

    return Op(type, kernel, shape=shapes.of_attribute, packed=True, **fields)


def _uniform(rng: np.random.Generator, shape: Sequence[int], dtype: DType) -> Any:
    # Every point of this grid is exact in `dtype`, so none is rounded up to 1.
    points = 2 ** (float_info(dtype).nmant + 1)
    return rng.integers(points, size=shape) / points


def _truncated_normal(rng: np.random.Generator, shape: Sequence[int], dtype: DType) -> Any:
    numbers = rng.standard_normal(shape)
    while (far := np.abs(numbers) > 2).any():
        numbers[far] = rng.standard_normal(far.sum())
    return numbers


RANDOM_UNIFORM = _random("RandomUniform", _uniform)
RANDOM_UNIFORM_INT = _random(
    "RandomUniformInt",
    lambda rng, shape, dtype, low, high: rng.integers(low, high, shape, dtype),
    takes=INTEGERS,
)
RANDOM_NORMAL = _random("RandomStandardNormal", lambda rng, shape, _: rng.standard_normal(shape))
TRUNCATED_NORMAL = _random("TruncatedNormal", _truncated_normal)
