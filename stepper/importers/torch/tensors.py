"""Converts torch's tensors to and from numpy, and computes on tensors of any layout or dtype."""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch

from stepper.errors import StepperError
from stepper.graph import Shape, Value
from stepper.importers.torch import private
from stepper.importers.torch.layouts import Layout, is_dense
from stepper.values.dtypes import Array, DType, is_numpys_own, widened

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCALARS: list[tuple[tuple[type, ...], DType]] = [
    ((bool, torch.SymBool), np.dtype(bool)),
    ((int, torch.SymInt), np.dtype(np.int64)),
    ((float, torch.SymFloat), np.dtype(np.float64)),
    ((str,), np.dtype(object)),
]


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    """The dtype of the same name. One that neither numpy nor ml_dtypes has is shown as bits."""
    name = str(dtype).removeprefix("torch.")
    # By its name, since numpy 1 has no `np.bool`.
    known = name in np.sctypeDict
    return np.dtype(name if known else getattr(ml_dtypes, name, f"u{dtype.itemsize}"))


@cache
def _crossing(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a tensor's bytes pass between torch and numpy."""
    ours = numpy_dtype(dtype)
    is_shared = is_numpys_own(ours) and str(dtype) == f"torch.{ours.name}"
    return dtype if is_shared else _BITS[dtype.itemsize]


def to_numpy(value: Value) -> Value:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return [*map(to_numpy, value.unbind())]
        value = value.dequantize() if value.is_quantized else value
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        return dense.view(_crossing(value.dtype)).numpy().view(numpy_dtype(value.dtype))
    if isinstance(value, list | tuple):
        return [*map(to_numpy, value)]
    return np.asarray(value) if isinstance(value, int | float) else value


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in a form that all of torch's arithmetic takes."""
    dense = tensor.detach()
    return computable(dense.to_padded_tensor(0.0) if dense.is_nested else dense.to_dense())


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor, as float32 if it has floats too narrow for torch's arithmetic."""
    if not (tensor.is_floating_point() and tensor.itemsize == 1):
        return tensor
    # Packed float4 has no NaN and no Inf, and cannot be converted. Its bits stand for it.
    return (tensor.view(torch.uint8) if tensor.dtype is torch.float4_e2m1fn_x2 else tensor).float()


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds no NaN and no Inf."""
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    # A finite sum settles it in one pass, with no tensor of flags.
    numbers = _numbers(tensor)
    return cmath.isfinite(numbers.sum().item()) or bool(numbers.isfinite().all())


def largest_difference(first: torch.Tensor, second: torch.Tensor) -> float:
    """The largest absolute difference, or Inf if the shapes, dtypes or NaNs differ."""
    a, b = _numbers(first), _numbers(second).to(first.device)
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    unequal = (a != b) & ((a == a) | (b == b))
    if not unequal.any():
        return 0.0
    gap = float((a[unequal] - b[unequal]).abs().max()) if a.is_floating_point() else math.inf
    return math.inf if math.isnan(gap) else gap


def sharing(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A tensor on an array's memory. The dtype is the array's own, by torch's name for it."""
    return torch.from_numpy(array.view(numpy_dtype(_crossing(dtype)))).view(dtype)


def from_numpy(array: Array, example: Any) -> Value:
    """An array of the right dtype as a value like `example`: on its device, laid out as it is.

    The example is a tensor, real or fake, a `Layout`, or a Python number.
    """
    if not isinstance(example, torch.Tensor | Layout):
        return array.item()
    tensor = sharing(array, example.dtype)
    if isinstance(example, torch.Tensor) and example.layout is not torch.strided:
        return tensor.to(example.device).to_sparse(layout=example.layout)
    if len(example.shape) != array.ndim:
        return tensor.to(example.device)
    # Whether a later `view` works depends on the order of the axes in memory.
    like = example if isinstance(example, Layout) else typical_layout(example)
    meta = torch.empty_strided(like.shape, like.strides, device="meta")
    order = torch.empty_like(meta).dim_order()
    laid_out = torch.empty_permuted(array.shape, order, dtype=example.dtype, device=example.device)
    return laid_out.copy_(tensor)


def sparse_like(array: Array, like: torch.Tensor) -> torch.Tensor:
    """An array as a sparse tensor that the ops which were recorded on `like` can take.

    It has the same dense axes and the same flag for being coalesced. It also keeps the entries
    that are now 0, since a sparse optimizer updates those and no others.
    """
    dense = sharing(array.astype(numpy_dtype(like.dtype)), like.dtype).to(like.device)
    entries = (dense.to_sparse(like.sparse_dim()) + like.detach()).coalesce()
    indices, is_coalesced = entries.indices(), like.is_coalesced()
    return torch.sparse_coo_tensor(
        indices, dense[*indices], dense.shape, is_coalesced=is_coalesced, check_invariants=False
    )


def typical_layout(example: torch.Tensor) -> Layout:
    """The layout of a dense tensor, real or fake, with some number for each free size."""
    shape, strides = (tuple(map(_typical, each)) for each in (example.shape, example.stride()))
    return Layout(example.dtype, shape, strides, 0, example.device)


def _typical(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 64)))


def dtype_of(example: Any) -> DType | None:
    if isinstance(example, torch.Tensor | Layout):
        return numpy_dtype(example.dtype)
    return next((dtype for types, dtype in _SCALARS if isinstance(example, types)), None)


def shape_of(example: Any) -> Shape | None:
    if isinstance(example, torch.Tensor | Layout):
        return tuple(map(_size, example.shape))
    return None if dtype_of(example) is None else ()


def _size(size: int | torch.SymInt) -> int | str | None:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    if expression.is_number:
        return int(expression)
    return str(expression) if expression.is_symbol else None


def check_ranges(shape: tuple[int, ...], example: Any) -> None:
    """Refuse a free size outside the range that the program was exported for."""
    sizes = example.shape if isinstance(example, torch.Tensor) else ()
    for axis, (size, free) in enumerate(zip(shape, sizes, strict=False)):
        if isinstance(free, torch.SymInt):
            bounds = private.size_bounds(free)
            # Tracing assumes at least 2 for every size, but torch lets 0 and 1 run all the same.
            if size > bounds.upper or (size < bounds.lower and bounds.lower > 2):
                limit = f"most {bounds.upper}" if size > bounds.upper else f"least {bounds.lower}"
                raise StepperError(f"axis {axis} has size {size}, but was exported for at {limit}")


def tensor_like(array: Array, neighbours: Iterable[Any]) -> Layout:
    """A layout for an array: on its neighbours' device and, if both are floats, of their dtype."""
    layouts = [each for each in neighbours if isinstance(each, Layout)]
    layout = Layout.of(torch.from_numpy(np.ascontiguousarray(widened(array))))
    floats = (each.dtype for each in layouts if each.dtype.is_floating_point)
    dtype = layout.dtype if array.dtype == bool else next(floats, layout.dtype)
    return layout._replace(dtype=dtype, device=layouts[0].device if layouts else layout.device)


# Tensors of a running program


def real_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of a tensor of any kind, as a dense one of real numbers."""
    if private.is_zero_tensor(tensor):
        return torch.zeros(0)
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.layout is not torch.strided:
        return tensor.to_dense() if tensor.is_mkldnn else tensor.to_sparse_coo().coalesce().values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return computable(tensor.resolve_neg())


def plain_parts(value: Any) -> list[torch.Tensor]:
    """A tensor itself or, for a subclass that wraps others, those that the ops really run on."""
    if not isinstance(value, torch.Tensor):
        return []
    if type(value).__torch_dispatch__ is private.no_dispatch_override:
        return [value]
    names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
    return [part for name in names for part in plain_parts(getattr(value, name))]


def fingerprint(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor's sum and sum of magnitudes, by which a replay is checked against the real run."""
    if tensor.is_meta or tensor.is_quantized:
        return None
    is_real = tensor.is_floating_point() or not tensor.is_complex()
    numbers = computable(tensor) if is_real and is_dense(tensor) else real_numbers(tensor)
    numbers = numbers if numbers.dtype is torch.float64 else numbers.float()
    # Masks would swamp the rest.
    numbers = numbers.nan_to_num(1.0, 2.0, 3.0).clamp_(-1e9, 1e9)
    return torch.stack([numbers.sum(), numbers.abs_().sum()])


def matches_fingerprint(
    recorded: torch.Tensor | None, value: torch.Tensor, tolerance: float = 0.0
) -> bool:
    """Whether a value has this fingerprint, but for what the order of a sum can change."""
    if recorded is None or (again := fingerprint(value)) is None:
        return True
    share = 1e-6 if value.is_cpu else 1e-5 if value.itemsize > 2 else 1e-3
    return bool(((again - recorded).abs() <= max(share, tolerance) * recorded[1]).all())


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an op's real argument or result."""
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [tensor for item in value for tensor in tensors_in(item)]
        if type(value) in (list, tuple)
        else []
    )


def nan_or_posinf(tensor: torch.Tensor) -> torch.Tensor:
    """Where a dense tensor of floats has a NaN or a +Inf."""
    return ~(computable(tensor) < torch.inf)


def unchanged_nonfinite(before: torch.Tensor, now: torch.Tensor) -> torch.Tensor | None:
    """Where a NaN or an Inf was there before a write too, as in the unfilled part of `empty`."""
    if before.layout is not torch.strided or before.is_nested:
        return None
    if not before.is_floating_point() or before.itemsize == 1:
        return None
    stale = (before.isnan() & now.isnan()) | (before.isinf() & (before == now))
    return stale if stale.any() else None
