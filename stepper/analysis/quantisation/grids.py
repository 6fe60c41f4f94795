"""Between real values and the codes that stand for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stepper.engine.capabilities import QuantisedTensor
from stepper.graph import Tensor
from stepper.values.dtypes import Array, DType, float_info, is_float, widened


class Grid(NamedTuple):
    """The real values that one tensor's codes can stand for."""

    #: Both broadcast against the codes.
    scale: Array
    zero_point: Array
    dtype: DType

    @classmethod
    def of(cls, coded: QuantisedTensor, value_of: Callable[[Tensor], Array]) -> Grid:
        """The grid that a node uses for some codes, given the values in a run."""
        codes = value_of(coded.codes)

        def spread(tensor: Tensor | None, default: float) -> Array:
            array = np.asarray(default if tensor is None else widened(value_of(tensor)), np.float32)
            if array.size == 1:
                return array.reshape(())
            if coded.block_size:
                blocks = np.arange(codes.shape[coded.axis]) // coded.block_size
                return array.take(blocks, coded.axis)
            if array.ndim == 1:
                return array.reshape(-1, *[1] * (codes.ndim - 1 - coded.axis % codes.ndim))
            return array

        return cls(spread(coded.scale, 1), spread(coded.zero_point, 0), codes.dtype)

    @classmethod
    def spanning(cls, values: Array) -> Grid:
        """The 8-bit grid over these values and 0, as dynamic quantisation makes it."""
        low, high = np.float32(values.min(initial=0)), np.float32(values.max(initial=0))
        scale = (high - low) / np.float32(255) or np.float32(1)
        return cls(np.asarray(scale), np.asarray(np.rint(-low / scale)), np.dtype(np.uint8))

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest real value."""
        least, greatest = (self.decode(np.float32(code)) for code in _code_range(self.dtype))
        return least, greatest

    def is_same(self, other: Grid | None) -> bool:
        """Whether another grid has the same real values."""
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.bounds, other.bounds)
        )

    def decode(self, codes: Array | np.float32) -> Array:
        """The real values of some codes."""
        return np.asarray((codes.astype(np.float32) - self.zero_point) * self.scale)

    def encode(self, values: Array) -> Array:
        """The codes that are nearest to some real values."""
        with np.errstate(all="ignore"):
            places = widened(values) / self.scale
            places = places if is_float(self.dtype) else np.rint(places)
            places = np.clip(places + self.zero_point, *_code_range(self.dtype))
            return np.asarray(places).astype(self.dtype)

    def rounded(self, values: Array) -> Array:
        """Real values, moved to the nearest on the grid."""
        return self.decode(self.encode(values))

    def clipped(self, values: Array) -> Array:
        """Real values, brought within the grid's bounds but not rounded."""
        return np.asarray(np.clip(widened(values), *self.bounds))

    def step_power(self, values: Array) -> float:
        """The noise if each of these values were off by one step."""
        steps = np.broadcast_to(self.scale, values.shape).astype(np.float64)
        if is_float(self.dtype):
            info = float_info(self.dtype)
            steps = np.maximum(np.abs(values), steps * float(info.tiny)) * float(info.eps)
        return float(np.square(steps).sum())


def _code_range(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        return float(float_info(dtype).min), float(float_info(dtype).max)
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if dtype.name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def nudged(codes: Array, bits: int | None, random: np.random.Generator) -> Array:
    """Each code moved one step, up or down. `bits` is a code's size if a byte holds several."""

    def moved(codes: Array, least: float, greatest: float) -> Array:
        up = random.integers(0, 2, codes.shape, bool) & (codes < greatest) | (codes == least)
        return np.asarray(codes + up - ~up)

    if is_float(codes.dtype):
        signs = random.choice(np.array([-1, 1], np.float32), codes.shape)
        places = widened(codes) * (1 + signs * float(float_info(codes.dtype).eps))
        return np.asarray(np.clip(places, *_code_range(codes.dtype))).astype(codes.dtype)
    if bits is None or codes.dtype != np.uint8:
        return moved(widened(codes), *_code_range(codes.dtype)).astype(codes.dtype)
    most = 2**bits - 1
    fields = [moved(codes >> shift & most, 0, most) << shift for shift in range(0, 8, bits)]
    return np.asarray(np.bitwise_or.reduce(fields))
