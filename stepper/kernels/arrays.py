"""Ops that create, rearrange, join and index arrays, with no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.math import split_gradient
from stepper.kernels.op import (
    BOOLS,
    INTEGERS,
    NUMBERS,
    REALS,
    Forward,
    Op,
    Symbol,
    linear,
    no_gradient,
)
from stepper.values.dtypes import Array, DType

IDENTITY = Op("Identity", lambda x: (x,), lambda n, g: [g], packed=True, any_form=True, form=None)
STOP_GRADIENT = Op("StopGradient", lambda x: (x,), no_gradient, packed=True, meaning="identity")


# Creating


def _check_scalars(**values: Array) -> None:
    for name, value in values.items():
        if value.ndim:
            raise InvalidArgumentError(f"{name} must be a scalar, but has shape {value.shape}")


def zero_of(dtype: DType) -> Any:
    """The zero of a dtype, which for text is the empty string."""
    return b"" if dtype.kind == "O" else dtype.type(0)


def _fill(value: Array, *, shape: tuple[int, ...]) -> Array:
    _check_scalars(value=value)
    return np.full(shape, value)


def _range(start: Array, limit: Array, delta: Array) -> Any:
    _check_scalars(start=start, limit=limit, delta=delta)
    if delta == 0 or (limit < start if delta > 0 else limit > start):
        raise InvalidArgumentError(f"steps of {delta} do not lead from {start} to {limit}")
    if start.dtype.kind != "f":
        return np.arange(int(start), int(limit), int(delta), dtype=start.dtype)
    return start + delta * np.arange(math.ceil((limit - start) / delta), dtype=start.dtype)


def _one_hot(indices: Array, on: Array, off: Array, *, depth: int, axis: int) -> Array:
    _check_scalars(on_value=on, off_value=off)
    if depth < 0:
        raise InvalidArgumentError(f"depth must not be negative, but is {depth}")
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth), on, off), -1, axis)


SHAPE = Op(
    "Shape", lambda x, dtype: x.shape, shape=lambda x, dtype: (None if x is None else len(x),)
)
SIZE = Op("Size", lambda x, dtype: x.size, shape=shapes.always(()))
ZEROS_LIKE = Op("ZerosLike", lambda x, dtype: np.full(x.shape, zero_of(dtype), dtype), no_gradient)
ONES_LIKE = Op(
    "OnesLike", lambda x, dtype: np.ones(x.shape, dtype), no_gradient, takes=BOOLS + NUMBERS
)
FILL = Op("Fill", _fill, lambda n, g: [g], shape=shapes.of_attribute, broadcasts=True)
RANGE = Op("Range", _range, no_gradient, shape=shapes.always((None,)), takes=REALS)
ONE_HOT: Op = Op(
    "OneHot",
    _one_hot,
    lambda n, g: (None, *split_gradient(n, g, n.emit(ONE_HOT, n.x, 1, 0, **n.attrs) > 0)),
    shape=shapes.one_hot,
    takes=INTEGERS,
    gives=1,
    broadcasts=True,
)


# Rearranging


def _reshape(x: Array, *, shape: tuple[int, ...]) -> Array:
    if np.any(np.less(shape, -1)):
        raise InvalidArgumentError(f"no size in {shape} may be below -1")
    return x.reshape(shape)


def _reshape_back(n: Forward, g: Symbol) -> Sequence[Symbol]:
    return [n.emit(RESHAPE_LIKE, g, n.x)]


def _untranspose(g: Array, x: Array, *, perm: tuple[int, ...] | None) -> Array:
    return g.T if perm is None else g.transpose(np.argsort(shapes.axes_of(perm, g.ndim)))


RESHAPE = Op("Reshape", _reshape, _reshape_back, shape=shapes.reshaped)
RESHAPE_LIKE = Op(
    "ReshapeLike", lambda x, like: x.reshape(like.shape), _reshape_back, shape=shapes.of_second
)
EXPAND_DIMS = Op("ExpandDims", np.expand_dims, _reshape_back, shape=shapes.expanded)
SQUEEZE = Op("Squeeze", np.squeeze, _reshape_back, shape=shapes.squeezed)
TRANSPOSE, TRANSPOSE_GRAD = linear(
    "Transpose", lambda x, perm: np.transpose(x, perm), _untranspose, shape=shapes.transposed
)


# Joining and splitting


def _cut(x: Array, sizes: Sequence[int], axis: int) -> tuple[Array, ...]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise InvalidArgumentError(f"{x.shape[axis]} cannot be split into sizes {list(sizes)}")
    return tuple(map(np.ascontiguousarray, np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)))


def _split(x: Array, *, axis: int, num: int, sizes: Sequence[int] | None = None) -> Sequence[Array]:
    whole = x.shape[shapes.axis_of(axis, x.ndim)]
    if sizes is None:
        if whole % num:
            raise InvalidArgumentError(f"{whole} cannot be split into {num} equal parts")
        sizes = [whole // num] * num
    if len(sizes) != num or sizes.count(-1) > 1:
        raise InvalidArgumentError(f"{list(sizes)} is not {num} sizes with at most one -1")
    rest = whole - sum(size for size in sizes if size != -1)
    return _cut(x, [rest if size == -1 else size for size in sizes], axis)


def _unpack(x: Array, *, axis: int, num: int) -> Sequence[Array]:
    parts = np.moveaxis(x, axis, 0)
    if len(parts) != num:
        raise InvalidArgumentError(f"axis {axis} has size {len(parts)}, not {num}")
    return tuple(np.asarray(parts[index, ...], order="C") for index in range(num))


def _concat_back(n: Forward, *gradients: Symbol) -> Sequence[Symbol]:
    return [n.emit(CONCAT, *gradients, axis=n.attrs["axis"])]


CONCAT: Op = Op(
    "ConcatV2",
    lambda *parts, axis: np.concatenate(parts, axis),
    lambda n, g: n.emit(CONCAT_GRAD, g, *n.inputs, num=len(n.inputs), **n.attrs),
    shape=shapes.concatenated,
    meaning="concat",
)
CONCAT_GRAD: Op = Op(
    "ConcatGrad",
    lambda g, *parts, axis, num: _cut(g, [part.shape[axis] for part in parts], axis),
    _concat_back,
    shape=lambda g, *parts, **attrs: list(parts),
    packed=True,
)
SPLIT = Op("Split", _split, _concat_back, shape=shapes.split, packed=True)
SPLIT_V = Op("SplitV", _split, _concat_back, shape=shapes.split, packed=True, meaning="split")
PACK: Op = Op(
    "Pack",
    lambda *parts, axis: np.stack(parts, axis),
    lambda n, g: n.emit(UNPACK, g, num=len(n.inputs), **n.attrs),
    shape=shapes.stacked,
)
UNPACK: Op = Op(
    "Unpack",
    _unpack,
    lambda n, *gradients: [n.emit(PACK, *gradients, axis=n.attrs["axis"])],
    shape=shapes.unstacked,
    packed=True,
)


# Indexing


class Span(NamedTuple):
    """A `slice` as a tuple, so that code which walks nested tuples finds tensors in its bounds."""

    start: Any
    stop: Any
    step: Any

    def __repr__(self) -> str:
        return ":".join("" if bound is None else str(bound) for bound in self).removesuffix(":")


def _subscript(index: tuple[Any, ...]) -> tuple[Any, ...]:
    if any(type(part) is tuple for part in index):
        raise InvalidArgumentError("an index must be a scalar; gather takes many")
    return tuple(slice(*part) if isinstance(part, Span) else part for part in index)


def _slice(x: Array, *, index: tuple[Any, ...]) -> Any:
    return x[_subscript(index)]


def _unslice(g: Array, x: Array, *, index: tuple[Any, ...]) -> Array:
    whole = np.zeros(x.shape, g.dtype)
    whole[_subscript(index)] = g
    return whole


def check_indices(indices: Array, size: int) -> None:
    """Raise an error if any index is out of range for an axis of this size."""
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        place = np.argwhere(outside)[0].tolist()
        raise InvalidArgumentError(
            f"indices{place or ''} = {indices[tuple(place)]} is not in [0, {size})"
        )


def _along(params: Array, indices: Array, axis: int) -> tuple[Any, ...]:
    axis = shapes.axis_of(axis, params.ndim)
    check_indices(indices, params.shape[axis])
    return (*[slice(None)] * axis, indices)


def _gather(params: Array, indices: Array, *, axis: int) -> Any:
    return params[_along(params, indices, axis)]


def _scatter(g: Array, params: Array, indices: Array, *, axis: int) -> Array:
    whole = np.zeros(params.shape, g.dtype)
    np.add.at(whole, _along(params, indices, axis), g)
    return whole


STRIDED_SLICE, STRIDED_SLICE_GRAD = linear(
    "StridedSlice", _slice, _unslice, shape=shapes.sliced, meaning="slice"
)
GATHER, GATHER_GRAD = linear("GatherV2", _gather, _scatter, shape=shapes.gathered, meaning="gather")
