"""Screens all that a call has left behind: gradients, variables and other memory that it wrote."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from stepper.importers.torch.recording.events import Arrival
from stepper.importers.torch.recording.leftovers import look_at_writes
from stepper.importers.torch.recording.recorder import Scene
from stepper.importers.torch.recording.screen import Screen
from stepper.importers.torch.recording.tape import Tape
from stepper.importers.torch.tensors import plain_parts


def has_clean_outcome(
    tape: Tape, scene: Scene, seen: WeakSet[Any], bounded: Sequence[torch.Tensor] = ()
) -> bool:
    """Whether nothing in a call could matter. The `bounded` tensors are known to be finite.

    `seen` has the storages of the variables that earlier calls have looked at, and is added to.
    """
    strict = [part for leaf in tape.leaves.values() for part in plain_parts(leaf.grad)]
    lenient: list[torch.Tensor] = []
    written: list[Arrival] = []
    buffers: list[Arrival] = []
    new_buffers: list[torch.Tensor] = []
    variables = scene.variables()
    known = set(map(id, bounded))
    for arrival in tape.arrivals:
        is_weight = type(arrival.tensor) is torch.nn.Parameter
        # Keras keeps all its state in parameters, also what would be a buffer.
        is_trained = is_weight and arrival.tensor.requires_grad
        if arrival.is_received or (arrival.is_written and is_trained):
            (strict if is_trained else lenient).append(arrival.tensor)
        elif arrival.is_written:
            (buffers if is_weight else written).append(arrival)
        elif id(arrival.tensor) in known:
            continue
        elif is_weight and arrival.storage is not None and arrival.storage not in seen:
            seen.add(arrival.storage)
            tape.hidden.look(arrival.tensor)
    if written:
        own = {id(tensor) for tensor, _ in variables} | tape.leaves.keys()
        buffers += [each for each in written if id(each.tensor) in own]
        written = [each for each in written if id(each.tensor) not in own]
    for tensor, must_be_finite in variables:
        if id(tensor) not in known and tape.made(tensor):
            (strict if must_be_finite else new_buffers).append(tensor)
    tape.strict_results.look_at_all([tensor for tensor in strict if id(tensor) not in known])
    tape.results.look_at_all(lenient)
    # Only a replay can tell a buffer's unfilled part from a fault.
    tape.hidden.look_at_all(new_buffers)
    (of_buffers := Screen()).look_at_all([each.tensor for each in buffers])
    screens = (tape.hidden, tape.results, tape.strict_results)
    for screen in (*screens, of_buffers):
        screen.ask()
    for each in () if of_buffers.is_finite else buffers:
        # After one replay, a buffer is held only to the NaNs that a call adds.
        if each.storage is not None and each.storage in seen:
            written.append(each)
        else:
            seen.update([] if each.storage is None else [each.storage])
            tape.hidden.look(each.tensor)
    if written:
        look_at_writes(tape.results, written)
    return all(screen.is_finite for screen in screens) and not tape.has_read_a_nan
