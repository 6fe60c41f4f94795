"""Looks at tensors for NaN and Inf without waiting for their device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from stepper.importers.torch import private
from stepper.importers.torch.layouts import is_dense
from stepper.importers.torch.recording.readings import Reading
from stepper.importers.torch.tensors import (
    plain_parts,
    real_numbers,
)

_WIDE = (torch.float32, torch.float64)
_kind_of = attrgetter("__class__", "dtype", "layout", "is_nested", "is_meta")
_USUAL = {
    (kind, dtype, torch.strided, False, False)
    for kind in (torch.Tensor, torch.nn.Parameter)
    for dtype in _WIDE
}
_SUMMED = (torch.float32, torch.float64, torch.bfloat16)


class Screen:
    """Whether all the tensors that it has been shown were finite, and whether any held a NaN."""

    def __init__(self) -> None:
        self._worst = 0.0
        self._waiting: list[torch.Tensor] = []
        self._unchanging: list[torch.Tensor] = []
        #: What has been asked of the device: ends of ranges, and norms with their tensors.
        self._ends: list[Reading] = []
        self._norms: list[tuple[Reading, list[torch.Tensor]]] = []
        self._bounded: list[tuple[float, Reading, float]] = []

    def look(self, tensor: torch.Tensor) -> None:
        """Take in one tensor, as it is now. Integers and booleans are passed over."""
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            return
        # A finite sum settles it, and on a CPU there is no device to wait for.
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

    def look_between(self, low: float, tensor: torch.Tensor, high: float) -> None:
        """Take in a tensor of floats in which a number at or beyond a bound counts as an Inf."""
        numbers = real_numbers(tensor)
        if numbers.numel() and not numbers.is_meta:
            self._bounded.append((low, Reading(torch.aminmax(numbers)), high))

    def look_at_all(self, tensors: Sequence[torch.Tensor]) -> None:
        """Take in many tensors that nothing changes before `is_finite` is asked."""
        for tensor in tensors:
            if tensor.dtype in _SUMMED and is_dense(tensor) and not tensor.is_meta:
                self._unchanging.append(tensor)
            else:
                self.look(tensor)

    def ask(self) -> None:
        """Have the device work out the answer, so that one wait can serve several screens."""
        if self._unchanging:
            self._norms.append((Reading(private.norms_of(self._unchanging)), self._unchanging))
            self._unchanging = []
        if self._waiting:
            self._ends.append(Reading(self._waiting))
            self._waiting = []

    @property
    def is_finite(self) -> bool:
        """Waits for each device once."""
        return math.isfinite(self._settle())

    @property
    def has_nan(self) -> bool:
        return math.isnan(self._settle())

    def _settle(self) -> float:
        if self._unchanging or self._waiting:
            self.ask()
        while self._norms:
            norms, tensors = self._norms.pop()
            # A norm can overflow, so one that is not finite only calls for a closer look.
            for tensor in () if math.isfinite(sum(norms.values)) else tensors:
                self.look(tensor)
            self.ask()
        while self._ends:
            self._worst += sum(
                abs(end) for end in self._ends.pop().values if not math.isfinite(end)
            )
        while self._bounded:
            low, ends, high = self._bounded.pop()
            self._worst += 0 if all(low < end < high for end in ends.values) else math.inf
        return self._worst


class Norms:
    """The norms of some tensors as they are now. One that has no values to measure is left out."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        if are_usual(tensors.values()):
            self.tensors, norms = tensors, private.norms_of([*tensors.values()])
        else:
            found = {key: norm for key, t in tensors.items() if (norm := _norm(t)) is not None}
            self.tensors, norms = {key: tensors[key] for key in found}, [*found.values()]
        self.reading = Reading(norms)


def are_usual(tensors: Iterable[Any]) -> bool:
    """Whether these are all plain, dense tensors of float32 or float64."""
    try:
        return _USUAL.issuperset(map(_kind_of, tensors))
    except AttributeError:
        return False


def _norm(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a sharded tensor it is that of this process's part."""
    parts = [] if torch.nn.parameter.is_lazy(tensor) else [*plain_parts(tensor)]
    if len(parts) != 1 or parts[0].is_meta or parts[0].dtype != tensor.dtype:
        return None
    numbers = real_numbers(parts[0])
    # A narrow type would round the norm, or overflow.
    wide = numbers.dtype if numbers.dtype in _WIDE else torch.float32
    norm: torch.Tensor = torch.linalg.vector_norm(numbers, dtype=wide)
    return norm
