"""Looks at what a tape's ops have left in the program's memory, other than its variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from stepper.importers.torch.recording.events import (
    Arrival,
    Key,
    Ref,
    current,
    refs_in,
    written_parts,
)
from stepper.importers.torch.recording.screen import Screen
from stepper.importers.torch.recording.tape import Tape
from stepper.importers.torch.tensors import faulty_places, stale_places


class Leftovers:
    """Finds the NaNs that a growing tape has made and the program has kept, reading it once."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._events_read = 0
        self._faulty: list[Ref] = []
        self._asked: list[tuple[Screen, dict[Ref, torch.Tensor]]] = []

    def ask(self) -> None:
        """Have the device look at the new ones, ahead of a wait for something else."""
        if tensors := {ref: t for ref in self._new_refs() if (t := current(ref)) is not None}:
            screen = Screen()
            screen.look_at_all([*tensors.values()])
            screen.ask()
            self._asked.append((screen, tensors))

    def hold_a_fault(self) -> bool:
        """Whether one of them has a NaN or a +Inf. A -Inf is likely to be a mask."""
        self.ask()
        while self._asked:
            screen, tensors = self._asked.pop()
            if not screen.is_finite:
                self._faulty += [ref for ref, t in tensors.items() if faulty_places(t).any()]
            del screen, tensors
        self._faulty = [ref for ref in self._faulty if ref[0]() is not None]
        return bool(self._faulty)

    def _new_refs(self) -> Iterator[Ref]:
        events, known, seen = self._tape.events, self._tape.known, set[Key]()
        start, self._events_read = self._events_read, len(events)
        for event in events[start:]:
            # Every call pays for this. Most values are gone, and gradients are screened as results.
            if type(event) is not tuple or event[7] is not None:
                continue
            if (type(event[3]) is tuple and event[3][0]() is None) or event[0].is_uninitialized:
                continue
            for ref in refs_in(event[3]):
                if ref[0] not in seen and known.get(ref[0], ref) is None and len(ref) > 1:
                    seen.add(ref[0])
                    yield from [ref] if ref[1].is_floating_point else ()


def look_at_writes(screen: Screen, arrivals: Sequence[Arrival]) -> None:
    """Show a screen what ops wrote to this memory, without the NaNs that were there already."""
    parts = [(each.saved[ref], now) for each in arrivals for ref, now in written_parts(each)]
    first_look = Screen()
    first_look.look_at_all([now for _, now in parts])
    for before, now in () if first_look.is_finite else parts:
        stale = stale_places(before, now)
        screen.look(now if stale is None else now.masked_fill(stale, 0))
