"""Turns memory that ops overwrite into values that never change."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from stepper.graph import Tensor
from stepper.importers.torch.layouts import Layout
from stepper.importers.torch.recording.events import Arrival


@dataclass
class Memory:
    """One storage at one point of the tape, as the graph's tensors. No layout means all of it."""

    arrival: Arrival | None = None
    #: What has been written there and still shows, in order.
    pieces: list[tuple[Layout | None, Tensor]] = field(default_factory=list)
    #: The tensor that holds what each layout reads now, where there is one already.
    views: dict[Layout | None, Tensor] = field(default_factory=dict)
    #: The inputs that stand for what it held on arrival.
    sources: list[Tensor] = field(default_factory=list)
    #: Whether `resize_` may have added memory that no op has written.
    has_grown: bool = False
    _start: torch.UntypedStorage | None = None

    def write(self, layout: Layout | None, tensor: Tensor) -> None:
        """Note that a layout now holds a new value."""
        self.pieces = [piece for piece in self.pieces if not _covers(layout, piece[0])]
        self.views = {other: t for other, t in self.views.items() if not _overlaps(layout, other)}
        self.pieces.append((layout, tensor))
        self.views[layout] = tensor

    def underlay(self, layout: Layout | None, tensor: Tensor) -> None:
        """Note what a layout held on arrival, beneath all that has been written since."""
        if not any(_overlaps(layout, other) for other, _ in self.pieces):
            self.views[layout] = tensor
        self.pieces.insert(0, (layout, tensor))

    def showing(self, layout: Layout | None) -> tuple[list[tuple[Layout | None, Tensor]], bool]:
        """The pieces that a layout may read, in order, and whether they are sure to fill it."""
        found = []
        for piece in reversed(self.pieces):
            if _overlaps(layout, piece[0]):
                found.append(piece)
                if _covers(piece[0], layout):
                    return found[::-1], True
        return found[::-1], False

    def at_start(self, layout: Layout | None, is_private: bool) -> torch.Tensor:
        """What a layout held on arrival. Unless `is_private`, it may be the program's memory."""
        arrival = self.arrival
        assert arrival is not None
        if layout is None or arrival.storage is None:
            contents = next(iter(arrival.saved.values()), arrival.tensor).detach()
            return contents.clone() if is_private else contents
        if self._start is None:
            self._start = (
                arrival.storage.clone() if is_private or arrival.saved else arrival.storage
            )
            if arrival.saved:
                arrival.restore(self._start)
        return layout.over(self._start)


def _overlaps(first: Layout | None, second: Layout | None) -> bool:
    return first is None or second is None or first == second or first.overlaps(second)


def _covers(outer: Layout | None, inner: Layout | None) -> bool:
    return outer is None or (inner is not None and outer.covers(inner))
