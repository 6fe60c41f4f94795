"""Random ops. The numbers depend only on a node's seed and on how many draws came before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepper.kernels import shapes
from stepper.kernels.op import INTEGERS, Op
from stepper.values.dtypes import Array, DType, float_info


def _random(type: str, sample: Callable[..., Any], **fields: Any) -> Op:
    def kernel(*values: Any, shape: Sequence[int], dtype: DType, seed: Sequence[int]) -> Any:
        *inputs, draws = values
        draws = np.int64(draws or 0)
        generator = np.random.default_rng([*seed, int(draws)])
        return np.asarray(sample(generator, shape, dtype, *inputs), dtype), draws + 1

    return Op(type, kernel, shape=shapes.of_attribute, packed=True, **fields)


def _uniform(generator: np.random.Generator, shape: Sequence[int], dtype: DType) -> Any:
    # Every point of this grid is exact in `dtype`, so none is rounded up to 1.
    points = 2 ** (float_info(dtype).nmant + 1)
    return generator.integers(points, size=shape) / points


def _integers(
    generator: np.random.Generator, shape: Sequence[int], dtype: DType, low: Array, high: Array
) -> Any:
    return generator.integers(low, high, shape, dtype)


def _normal(generator: np.random.Generator, shape: Sequence[int], dtype: DType) -> Any:
    return generator.standard_normal(shape)


def _truncated_normal(generator: np.random.Generator, shape: Sequence[int], dtype: DType) -> Any:
    numbers = generator.standard_normal(shape)
    while (far := np.abs(numbers) > 2).any():
        numbers[far] = generator.standard_normal(far.sum())
    return numbers


RANDOM_UNIFORM = _random("RandomUniform", _uniform)
RANDOM_UNIFORM_INT = _random("RandomUniformInt", _integers, takes=INTEGERS)
RANDOM_NORMAL = _random("RandomStandardNormal", _normal)
TRUNCATED_NORMAL = _random("TruncatedNormal", _truncated_normal)
