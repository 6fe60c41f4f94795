"""`st.record`: records one call of a module or a function, and can undo that call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from stepper.engine.formats import Recorded
from stepper.errors import StepperError
from stepper.importers.torch import private
from stepper.importers.torch.isolation import attributes_preserved, generators_preserved
from stepper.importers.torch.monitor.hooks import observed_by
from stepper.importers.torch.monitor.names import find_names
from stepper.importers.torch.monitor.observer import Observer
from stepper.importers.torch.structures import ReturnValue, as_call, named_tensors
from stepper.importers.torch.tape.backend import RecordedBackend
from stepper.importers.torch.tape.recording import TapeRecording, rejected_call_in
from stepper.importers.torch.tape.tape import Tape
from stepper.patches import Patch, patched
from stepper.sources import positional_names


def can_record(thing: Any) -> bool:
    """Any callable will do, but for an exported program."""
    return not isinstance(thing, torch.export.ExportedProgram)


def record(
    function: Any, args: Any, kwargs: Mapping[str, Any] | None, undo: bool
) -> Recorded[RecordedBackend]:
    """Call a function once. With `undo`, then put back the variables and the generators."""
    args, kwargs = as_call(args, kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    names = positional_names(
        function.forward if isinstance(function, Module) else function, len(args)
    )
    tape, error = Tape(keeps_fingerprints=True), None
    with ExitStack() as putting_back:
        observer = _UndoingObserver(tape, putting_back) if undo else Observer(tape)
        with observed_by(observer):
            observer.name_arguments(names, args, kwargs)
            try:
                result = function(*args, **kwargs)
            except Exception as raised:
                error, result = raised, None
            with observer.internal_ops():
                returned = ReturnValue(result, observer.objects.took_part)
            observer.mark_returned(returned, computed_only=False)
        with observer.internal_ops():
            # A NaN is the likelier cause of any error, and would be reported first.
            is_clean = tape.suspects.is_finite and tape.results.is_finite
            rejected_call = rejected_call_in(error, tape) if is_clean else None
            found = find_names(observer.objects, tape.leaves.values(), error)
            is_scaled = observer.objects.is_scaled
            recording = TapeRecording(
                tape,
                found,
                error,
                error is not None,
                is_scaled,
                rejected_call=rejected_call,
                copies_memory=True,
                has_own_outputs=True,
            )
            backend = RecordedBackend(recording, name)
    backend.graph.returned, backend.graph.opaque = returned.plain_values(), returned.opaque
    if isinstance(result, Mapping):
        keys = (key for key, _ in returned.outputs)
        backend.graph.output_aliases |= dict(zip(keys, backend.graph.outputs, strict=False))
    if not backend.graph.nodes and error is None:
        raise StepperError(f"{name} ran no PyTorch op, and returned no tensor.")
    return Recorded(backend, None if backend.failed else error)


class _UndoingObserver(Observer):
    """An observer that pushes, on `undo`, the way to put back each thing that the call changes."""

    def __init__(self, tape: Tape, undo: ExitStack) -> None:
        super().__init__(tape)
        self._undo = undo
        self._noted: set[int] = set()
        undo.enter_context(generators_preserved())
        undo.callback(tape.undo)
        undo.enter_context(patched(PATCHES, self))

    def undoable(self, original: Any) -> property:
        """A property of `Tensor`, such that an assignment to it on a leaf is undone too."""

        def assign(tensor: torch.Tensor, value: Any) -> None:
            if self.mode.is_on and tensor.is_leaf:
                with private.without_modes():
                    self._undo.callback(original.__set__, tensor, original.__get__(tensor))
            original.__set__(tensor, value)

        return property(original.__get__, assign, original.__delete__)

    def on_outermost(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self._is_new(module):
            self._undo.enter_context(attributes_preserved(module))
        super().on_outermost(module, args, kwargs)

    def differentiate(self, backward: Any, losses: Any) -> Any:
        waiting = [loss.grad_fn for _, loss in named_tensors("", losses)]
        seen = set()
        for node in waiting:
            if node is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                if hasattr(node, "variable"):
                    self._undo.callback(setattr, node.variable, "grad", node.variable.grad)
        return super().differentiate(backward, losses)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._preserve(optimizer)
        super().before_step(optimizer, has_closure)

    def before_schedule(self, scheduler: Any) -> None:
        self._preserve(scheduler)
        self._preserve(scheduler.optimizer)

    def _preserve(self, thing: object) -> None:
        if self._is_new(thing):
            self._undo.enter_context(attributes_preserved(vars(thing)))

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._noted
        self._noted.add(id(thing))
        return is_new


PATCHES = [
    Patch(torch.Tensor, name, _UndoingObserver.undoable, "undo assignments, which are no ops")
    for name in ("grad", "data")
]
