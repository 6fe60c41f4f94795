"""Brings numbers from a device to Python, with one wait for all that have been asked for."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from operator import attrgetter

import torch

_is_cpu = attrgetter("is_cpu")
# If nothing needs them for this long, they are fetched anyway, so that memory stays flat.
_MOST_WAITING = 256


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.readings: list[Reading] = []


_waiting = _Waiting()


class Reading:
    """Some scalar tensors, which nothing may write to until their values have been taken."""

    __slots__ = ("_numbers", "_values")

    def __init__(self, numbers: Sequence[torch.Tensor]) -> None:
        self._numbers = numbers
        self._values: list[float] | None = None
        if are_at_hand(numbers):
            self._numbers, self._values = (), [number.item() for number in numbers]
            return
        _waiting.readings.append(self)
        if len(_waiting.readings) > _MOST_WAITING:
            self._fetch_all()

    @property
    def values(self) -> list[float]:
        """The numbers. If that takes a wait, it serves this thread's other readings too."""
        if self._values is None:
            self._fetch_all()
        assert self._values is not None
        return self._values

    def _fetch_all(self) -> None:
        readings, _waiting.readings = {self, *_waiting.readings}, []
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for reading in readings:
            for number in reading._numbers:
                by_device.setdefault(number.device, []).append(number)
        fetched = {device: iter(torch.stack(each).tolist()) for device, each in by_device.items()}
        for reading in readings:
            if reading._values is None:
                reading._values = [next(fetched[number.device]) for number in reading._numbers]
                reading._numbers = ()


def are_at_hand(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether there is no device to wait for."""
    return all(map(_is_cpu, tensors))
