"""Screens tensors for NaN and Inf, and takes their norms, with one device sync for all.

Work is queued on the device as tensors are added. The numbers come to Python together, when the
first of them is needed.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from stepper.importers.torch import private
from stepper.importers.torch.layouts import is_dense
from stepper.importers.torch.tensors import plain_parts, real_numbers

_WIDE = (torch.float32, torch.float64)
_kind_of = attrgetter("__class__", "dtype", "layout", "is_nested", "is_meta")
_PLAIN_FLOATS = {
    (kind, dtype, torch.strided, False, False)
    for kind in (torch.Tensor, torch.nn.Parameter)
    for dtype in _WIDE
}
_SUMMED = (torch.float32, torch.float64, torch.bfloat16)
_is_cpu = attrgetter("is_cpu")
# If this many are pending, they are fetched anyway, so that memory stays flat.
_MAX_PENDING = 256


class _Pending(threading.local):
    def __init__(self) -> None:
        self.scalars: list[DeviceScalars] = []


_pending = _Pending()


class DeviceScalars:
    """Scalar tensors whose values are fetched later. Nothing may write to them until then."""

    __slots__ = ("_numbers", "_values")

    def __init__(self, numbers: Sequence[torch.Tensor]) -> None:
        self._numbers = numbers
        self._values: list[float] | None = None
        if are_on_cpu(numbers):
            self._numbers, self._values = (), [number.item() for number in numbers]
            return
        _pending.scalars.append(self)
        if len(_pending.scalars) > _MAX_PENDING:
            self._fetch_all()

    @property
    def values(self) -> list[float]:
        """The numbers. The one sync that this may take fetches all that the thread has pending."""
        if self._values is None:
            self._fetch_all()
        assert self._values is not None
        return self._values

    def _fetch_all(self) -> None:
        batch, _pending.scalars = {self, *_pending.scalars}, []
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for scalars in batch:
            for number in scalars._numbers:
                by_device.setdefault(number.device, []).append(number)
        fetched = {device: iter(torch.stack(each).tolist()) for device, each in by_device.items()}
        for scalars in batch:
            if scalars._values is None:
                scalars._values = [next(fetched[number.device]) for number in scalars._numbers]
                scalars._numbers = ()


def are_on_cpu(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the values can be read at once, with no sync."""
    return all(map(_is_cpu, tensors))


class Screen:
    """Says whether all the tensors added to it were finite, and whether any had a NaN."""

    def __init__(self) -> None:
        self._worst = 0.0
        self._waiting: list[torch.Tensor] = []
        self._unchanging: list[torch.Tensor] = []
        #: What is queued on the device: minima and maxima, and norms with their tensors.
        self._ends: list[DeviceScalars] = []
        self._norms: list[tuple[DeviceScalars, list[torch.Tensor]]] = []
        self._bounded: list[tuple[float, DeviceScalars, float]] = []

    @classmethod
    def of(cls, tensors: Iterable[torch.Tensor]) -> Screen:
        """A screen of these tensors, as they are now."""
        screen = cls()
        for tensor in tensors:
            screen.add(tensor)
        return screen

    def add(self, tensor: torch.Tensor) -> None:
        """Add one tensor, as it is now. Integers and booleans are ignored."""
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            return
        # A finite sum settles it, and on a CPU there is no device to sync with.
        if (
            dtype in _SUMMED
            and tensor.is_cpu
            and is_dense(tensor)
            and math.isfinite(tensor.sum().item())
        ):
            return
        numbers = real_numbers(tensor)
        if numbers.numel() and not numbers.is_meta:
            # A NaN comes out as both ends of the range.
            self._waiting += torch.aminmax(numbers)

    def add_bounded(self, low: float, tensor: torch.Tensor, high: float) -> None:
        """Add a tensor of floats, in which a number at or beyond a bound counts as an Inf."""
        numbers = real_numbers(tensor)
        if numbers.numel() and not numbers.is_meta:
            self._bounded.append((low, DeviceScalars(torch.aminmax(numbers)), high))

    def add_all(self, tensors: Sequence[torch.Tensor]) -> None:
        """Add many tensors in one kernel. Nothing may write to them until the answer is read."""
        for tensor in tensors:
            if tensor.dtype in _SUMMED and is_dense(tensor) and not tensor.is_meta:
                self._unchanging.append(tensor)
            else:
                self.add(tensor)

    def enqueue(self) -> None:
        """Queue the work on the device now, so that one sync can serve several screens."""
        if self._unchanging:
            self._norms.append(
                (DeviceScalars(private.norms_of(self._unchanging)), self._unchanging)
            )
            self._unchanging = []
        if self._waiting:
            self._ends.append(DeviceScalars(self._waiting))
            self._waiting = []

    @property
    def is_finite(self) -> bool:
        """Whether nothing added so far has a NaN or an Inf. As a rule it costs one sync."""
        return math.isfinite(self._settle())

    @property
    def has_nan(self) -> bool:
        return math.isnan(self._settle())

    def _settle(self) -> float:
        """NaN if any tensor had one, else Inf if any had one, and else 0."""
        if self._unchanging or self._waiting:
            self.enqueue()
        while self._norms:
            norms, tensors = self._norms.pop()
            # A norm can overflow, so one that is not finite only calls for a closer look.
            for tensor in () if math.isfinite(sum(norms.values)) else tensors:
                self.add(tensor)
            self.enqueue()
        while self._ends:
            self._worst += sum(
                abs(end) for end in self._ends.pop().values if not math.isfinite(end)
            )
        while self._bounded:
            low, ends, high = self._bounded.pop()
            self._worst += 0 if all(low < end < high for end in ends.values) else math.inf
        return self._worst


class Norms:
    """The L2 norms of some tensors, by key. A lazy or a meta tensor is left out."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        if are_plain_floats(tensors.values()):
            self.tensors, norms = tensors, private.norms_of([*tensors.values()])
        else:
            found = {key: norm for key, t in tensors.items() if (norm := _norm(t)) is not None}
            self.tensors, norms = {key: tensors[key] for key in found}, [*found.values()]
        self.scalars = DeviceScalars(norms)


def are_plain_floats(tensors: Iterable[Any]) -> bool:
    """Whether these are all plain, dense tensors of float32 or float64."""
    try:
        return _PLAIN_FLOATS.issuperset(map(_kind_of, tensors))
    except AttributeError:
        return False


def _norm(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor's L2 norm. For a sharded tensor, that of this process's shard."""
    parts = [] if torch.nn.parameter.is_lazy(tensor) else [*plain_parts(tensor)]
    if len(parts) != 1 or parts[0].is_meta or parts[0].dtype != tensor.dtype:
        return None
    numbers = real_numbers(parts[0])
    # A narrow type would round the norm, or overflow.
    wide = numbers.dtype if numbers.dtype in _WIDE else torch.float32
    norm: torch.Tensor = torch.linalg.vector_norm(numbers, dtype=wide)
    return norm
