"""Puts a program's state back to where the faulty step found it, since clean-up code may save it.

A tape begins where the call before it ended. So it also holds what the program did between the two
steps, such as loading a checkpoint or storing a result, and that stays done.
"""

from __future__ import annotations

import torch
from torch.nn.parameter import Parameter, is_lazy

from stepper.importers.torch.layouts import is_dense, write
from stepper.importers.torch.monitor.observer import CallObjects
from stepper.importers.torch.tape.events import (
    Key,
    current_value,
    layout_in,
    ref_of,
    refs_in,
    written_parts,
)
from stepper.importers.torch.tape.tape import Tape
from stepper.importers.torch.tensors import nan_or_posinf, plain_parts
from stepper.importers.torch.traits import meaning


def roll_back(tape: Tape, objects: CallObjects) -> None:
    """Undo the step's writes and random draws, and any earlier write that left a NaN or a +Inf.

    The step begins at the tape's savepoint, which the monitor sets when the first module with
    state, or else the optimizer, runs. Outside the variables, two kinds of write are left alone:
    a store such as `losses[step] = loss`, and a write to memory that is shared with numpy.
    """
    for mapping, contents in objects.bindings.values():
        mapping.clear()
        mapping.update(contents)
    _restore_data(tape)
    weights = [each.tensor for each in tape.externals if isinstance(each.tensor, Parameter)]
    held = [tensor for tensor, _ in objects.variables()]
    owned = (t for t in (*weights, *held, *tape.leaves.values()) if not is_lazy(t))
    variables = {ref_of(part)[0] for tensor in owned for part in plain_parts(tensor)}
    stored = _stored_to(tape)
    with torch.inference_mode():
        for ref, before in reversed(tape.overwritten.items()):
            now = ref[0]() if layout_in(ref) is None else current_value(ref)
            stays = ref[0] not in variables and (ref[0] in stored or _is_shared(ref[0]))
            if isinstance(now, torch.Tensor) and not stays:
                write(now, before)
        _undo_nonfinite_writes(tape, variables)
        tape.rewind_generators(tape.call_start)


def _stored_to(tape: Tape) -> set[Key]:
    """The memory that the program has assigned to, as in `losses[step] = loss`."""
    entries = tape.entries()
    stores = (each for each in entries if meaning(each.facts.name) in ("copy", "scatter", "full"))
    return {ref[0] for each in stores if each.facts.writes for ref in refs_in(each.args[:1])}


def _restore_data(tape: Tape) -> None:
    """Undo `weight.data = ...`, which points a weight at new memory and writes to none."""
    for external in reversed(tape.externals) if tape.known_at_savepoint is not None else ():
        weight, key = external.tensor, ref_of(external.tensor)[0]
        is_replaced = (
            key != external.ref[0]
            and key not in (tape.known_at_savepoint or ())
            and tape.made(weight)
        )
        if is_replaced and (data := current_value(external.ref)) is not None:
            weight.data = data


def _undo_nonfinite_writes(tape: Tape, variables: set[Key]) -> None:
    """Undo each write on the tape that left a new NaN or +Inf, also one before the savepoint.

    The fault may lie between two steps, as in a moving average, or in a program with no step.
    """
    for external in reversed(tape.externals):
        is_variable = external.ref[0] in variables
        if not is_variable and _is_shared(external.ref[0]):
            continue
        for ref, now in reversed([*written_parts(external)]):
            before = external.saved[ref]
            if not (is_dense(now) and now.is_floating_point()):
                continue
            if (new_faults := nan_or_posinf(now) & ~nan_or_posinf(before)).any():
                write(now, before if is_variable else before.where(new_faults, now))


def _is_shared(key: Key) -> bool:
    """Whether numpy, a mapped file or another process has this memory too."""
    return isinstance(storage := key(), torch.UntypedStorage) and not storage.resizable()
