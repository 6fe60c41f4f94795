"""Decides, with one device sync, whether a recorded call is clean and so needs no replay.

- `has_clean_outcome` screens what the call leaves behind: gradients, variables and other writes.
- `RetainedValues` finds NaNs in tensors that the program still holds, and may use in a later call.
- `update_bounds` proves that an optimizer's step cannot overflow, so that it need not be recorded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, optim

from stepper.importers.torch import private
from stepper.importers.torch.monitor.observer import CallObjects
from stepper.importers.torch.screen import DeviceScalars, Norms, Screen, are_plain_floats
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Key,
    Ref,
    current_value,
    refs_in,
    written_parts,
)
from stepper.importers.torch.tape.tape import Tape
from stepper.importers.torch.tensors import nan_or_posinf, plain_parts, unchanged_nonfinite


def has_clean_outcome(
    tape: Tape, objects: CallObjects, seen: WeakSet[Any], bounded: Sequence[torch.Tensor] = ()
) -> bool:
    """Whether a call has no NaN or Inf that could matter.

    What the call leaves behind is added to the tape's three screens, all of which must be finite:

    - `strict_results` gets the gradients, and the trained weights that were written or made.
    - `results` gets what came from other ranks, and the writes to any other memory.
    - `suspects` gets new buffers and optimizer state. Once in the life of the program, it also gets
      each weight that is only read, and each written buffer if any of those is not finite. `seen`
      has the storages that have had that one look, and is added to.

    The `bounded` tensors are skipped, since `UpdateBounds.hold` tests them.
    """
    strict = [part for leaf in tape.leaves.values() for part in plain_parts(leaf.grad)]
    lenient: list[torch.Tensor] = []
    written: list[ExternalInput] = []
    buffers: list[ExternalInput] = []
    new_buffers: list[torch.Tensor] = []
    variables = objects.variables()
    known = set(map(id, bounded))
    for external in tape.externals:
        is_weight = type(external.tensor) is torch.nn.Parameter
        # Keras keeps all its state in parameters, also what would be a buffer.
        is_trained = is_weight and external.tensor.requires_grad
        if external.is_received or (external.is_written and is_trained):
            (strict if is_trained else lenient).append(external.tensor)
        elif external.is_written:
            (buffers if is_weight else written).append(external)
        elif id(external.tensor) in known:
            continue
        elif is_weight and external.storage is not None and external.storage not in seen:
            seen.add(external.storage)
            tape.suspects.add(external.tensor)
    if written:
        own = {id(tensor) for tensor, _ in variables} | tape.leaves.keys()
        buffers += [each for each in written if id(each.tensor) in own]
        written = [each for each in written if id(each.tensor) not in own]
    for tensor, must_be_finite in variables:
        if id(tensor) not in known and tape.made(tensor):
            (strict if must_be_finite else new_buffers).append(tensor)
    tape.strict_results.add_all([tensor for tensor in strict if id(tensor) not in known])
    tape.results.add_all(lenient)
    # Only a replay can tell a buffer's unfilled part from a fault.
    tape.suspects.add_all(new_buffers)
    (of_buffers := Screen()).add_all([each.tensor for each in buffers])
    screens = (tape.suspects, tape.results, tape.strict_results)
    for screen in (*screens, of_buffers):
        screen.enqueue()
    for each in () if of_buffers.is_finite else buffers:
        # After one replay, a buffer is held only to the NaNs that a call adds.
        if each.storage is not None and each.storage in seen:
            written.append(each)
        else:
            seen.update([] if each.storage is None else [each.storage])
            tape.suspects.add(each.tensor)
    if written:
        screen_writes(tape.results, written)
    # Even if numpy skipped a NaN, only a replay can tell whether it is a metric's or a fault.
    return all(screen.is_finite for screen in screens) and not tape.nans_read


class RetainedValues:
    """The outputs of a tape's forward ops that the program still holds. Each is screened once."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._events_read = 0
        self._faulty: list[Ref] = []
        self._pending: list[tuple[Screen, dict[Ref, torch.Tensor]]] = []

    def enqueue(self) -> None:
        """Start screening those that are new, so that the next sync brings the answer too."""
        if tensors := {ref: t for ref in self._new_refs() if (t := current_value(ref)) is not None}:
            screen = Screen()
            screen.add_all([*tensors.values()])
            screen.enqueue()
            self._pending.append((screen, tensors))

    def have_nonfinite(self) -> bool:
        """Whether one of them has a NaN or a +Inf. A -Inf is likely to be a mask."""
        self.enqueue()
        while self._pending:
            screen, tensors = self._pending.pop()
            if not screen.is_finite:
                self._faulty += [ref for ref, t in tensors.items() if nan_or_posinf(t).any()]
            del screen, tensors
        self._faulty = [ref for ref in self._faulty if ref[0]() is not None]
        return bool(self._faulty)

    def _new_refs(self) -> Iterator[Ref]:
        """The live float outputs, in memory that the tape made, of the ops since the last look."""
        events, known, seen = self._tape.events, self._tape.known, set[Key]()
        start, self._events_read = self._events_read, len(events)
        for event in events[start:]:
            # Every call pays for this. Most values are gone, and gradients are screened as results.
            # Fields 0, 3 and 7 of a `TapeEntry` are its facts, its result and `gradient_of`.
            if type(event) is not tuple or event[7] is not None:
                continue
            if (type(event[3]) is tuple and event[3][0]() is None) or event[0].is_uninitialized:
                continue
            for ref in refs_in(event[3]):
                if ref[0] not in seen and known.get(ref[0], ref) is None and len(ref) > 1:
                    seen.add(ref[0])
                    yield from [ref] if ref[1].is_floating_point else ()


def screen_writes(screen: Screen, externals: Sequence[ExternalInput]) -> None:
    """Screen what ops wrote to external inputs, leaving out the NaNs that were there before."""
    parts = [(each.saved[ref], now) for each in externals for ref, now in written_parts(each)]
    first_look = Screen()
    first_look.add_all([now for _, now in parts])
    for before, now in () if first_look.is_finite else parts:
        stale = unchanged_nonfinite(before, now)
        screen.add(now if stale is None else now.masked_fill(stale, 0))


# Proving that an update cannot overflow

_BOUNDED_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW)
_form_of = attrgetter("dtype", "shape", "device")
_LARGEST_VALUE = 1e9
#: The least and the most of each setting.
_SETTINGS = {
    **dict.fromkeys(("lr", "weight_decay", "momentum", "dampening"), (0, 1e3)),
    "betas": (0, 1 - 1e-6),
    "eps": (1e-16, 1e3),
}
# The step takes a square root of these, so they must not be negative.
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq")


class UpdateBounds(NamedTuple):
    """The magnitudes of all that an optimizer's step reads. Only `hold` costs a sync."""

    #: The weights, gradients and optimizer state that were measured.
    tensors: list[Tensor]
    #: The norms of gradients and momenta, the counts of steps, and each second moment's range.
    sizes: DeviceScalars
    #: The norms of the weights.
    weights: DeviceScalars

    @property
    def hold(self) -> bool:
        """Whether the step is sure to leave its tensors finite."""
        sizes = self.sizes.values + self.weights.values
        # No norm is negative, so the lower bound tests only second moments and counts of steps.
        return math.isfinite(sum(sizes)) and 0 <= min(sizes) <= max(sizes) <= _LARGEST_VALUE


def update_bounds(optimizer: optim.Optimizer, weights: Norms) -> UpdateBounds | None:
    """Measure what an optimizer's next step reads, or return None if it is of no known kind.

    Recording a step means copying every parameter and all of the optimizer's state. Within the
    limits above, the largest number in a step of SGD or Adam is under 1e38, and nothing is divided
    by zero. `weights` has the norms of the parameters, which are measured already.
    """
    if type(optimizer) not in _BOUNDED_OPTIMIZERS or private.has_other_step_hooks(optimizer):
        return None
    groups, states = optimizer.param_groups, optimizer.state
    trained = [w for group in groups for w in group["params"] if w.grad is not None]
    signed = [weight for weight in trained if id(weight) not in weights.tensors]
    squares: list[Tensor] = []
    counts: list[Tensor] = []
    for weight in trained:
        state = {**states.get(weight, {}), None: weight.grad}
        if not are_plain_floats([weight, *state.values()]):
            return None
        form = _form_of(weight)
        for key, value in state.items():
            if key == "step" and not value.ndim:
                counts.append(value)
            elif key != "step" and _form_of(value) == form and value.numel():
                (squares if key in _SQUARES else signed).append(value)
            else:
                return None
    if not (trained and all(map(_has_usual_settings, groups))):
        return None
    sizes = private.norms_of(signed) + counts
    for square in squares:
        sizes += square.aminmax()
    tensors = [*weights.tensors.values(), *signed, *squares, *counts]
    return UpdateBounds(tensors, DeviceScalars(sizes), weights.scalars)


def _has_usual_settings(group: Mapping[str, Any]) -> bool:
    for key, (low, high) in _SETTINGS.items():
        value = group.get(key, low)
        for setting in value if key == "betas" and key in group else (value,):
            if not (isinstance(setting, (int, float)) and low <= setting <= high):
                return False
    # These forms of the step divide by the learning rate.
    return not (group.get("capturable") or group.get("differentiable"))
