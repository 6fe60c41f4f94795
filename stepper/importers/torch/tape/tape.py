"""The tape: each op that ran, with all that it takes to run it again. Outputs are not kept.

Memory that the tape did not make is held, and what an op is about to overwrite there is copied
first. So a replay can start from the values that the call began with.

The tape also screens, as they go by, the values that would be gone by its end: what Python reads,
and the inputs of ops that can hide a NaN, as `x > 0` and `1 / inf` do.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol
from weakref import ref as weak

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from stepper.engine.traits import SAFE_TO_SQUARE
from stepper.importers.torch import private
from stepper.importers.torch.kernels import GeneratorStore
from stepper.importers.torch.layouts import is_dense
from stepper.importers.torch.ops import FACTS_BY_ID, OpFacts, argument_at, facts_of
from stepper.importers.torch.screen import Screen
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Key,
    Ref,
    TapeEntry,
    TapeMark,
    current_stack,
    ref_of,
    refs_in,
)
from stepper.importers.torch.tape.numpy_reads import NansRead, nans_in
from stepper.importers.torch.tensors import fingerprint, plain_parts, tensors_in
from stepper.internal_errors import forward, guard, is_for_the_program, is_from_a_signal

# numpy or another process can overwrite memory that it shares, so up to this size it is copied.
_COPIED_IF_SHARED = 1 << 20
_PLAIN = {int, float, bool, type(None)}


class Tape:
    """The record of one call.

    With `keeps_fingerprints`, it keeps one of each op's output, so that a replay can be checked
    against the real run. `locate` says where the op that is being recorded was called.
    """

    def __init__(
        self, keeps_fingerprints: bool, locate: Callable[..., Any] = current_stack
    ) -> None:
        self.keeps_fingerprints = keeps_fingerprints
        self.locate = locate
        #: In order: `ExternalInput`s, `TapeMark`s, and each op as the fields of a `TapeEntry`.
        self.events: list[Any] = []
        #: The first event after setup. Earlier ops get nodes only if the call uses their results.
        self.setup_end: int | None = None
        #: The first event of the latest call, which is not 0 if the tape was carried over.
        self.call_start = 0
        #: A savepoint is where a rollback returns to. While one is set: the storages that existed
        #: then, and what each part of them held before it was first overwritten after it.
        self.known_at_savepoint: set[Key] | None = None
        self.overwritten: dict[Ref, Tensor] = {}
        #: The event at which the gradients had been applied. Later ops may clear or reuse them.
        self.gradients_used_at = sys.maxsize
        #: For each storage seen so far, its `ExternalInput`, or None if one of the ops made it.
        self.known: dict[Key, ExternalInput | None] = {}
        self.externals: list[ExternalInput] = []
        #: How much memory the tape keeps alive, not counting weights.
        self.held_bytes = 0
        #: Past either of these, the dispatch mode tells its listener.
        self.max_events = self.max_bytes = sys.maxsize
        #: The tensors that were given a gradient, by their ids.
        self.leaves: dict[int, Tensor] = {}
        #: Values whose NaN or Inf may be harmless, so that it only calls for a replay. Most are the
        #: inputs of ops that can hide one.
        self.suspects = Screen()
        #: Results in which a NaN is a fault, but an Inf may be a mask, as in returned logits.
        self.results = Screen()
        #: Results in which an Inf is a fault too: losses, gradients and trained weights.
        self.strict_results = Screen()
        #: The NaNs that Python has read. They are results too, unless numpy skips them.
        self.nans_read: list[NansRead] = []
        #: The returned objects that could not be searched for tensors.
        self.opaque: list[str] = []

    def ref(self, tensor: Tensor) -> Ref:
        """The `Ref` of a tensor that an op takes. Unknown memory becomes an external input."""
        ref = ref_of(tensor)
        if ref[0] not in self.known:
            self.add_external(tensor, ref)
        elif type(tensor) is Parameter and self.known[ref[0]] is None and torch.is_grad_enabled():
            # How a weight was initialized is no part of the step that trains it.
            self.add_external(tensor, ref)
        return ref

    def add_external(
        self, tensor: Tensor, ref: Ref | None = None, *, is_received: bool = False
    ) -> None:
        """Treat a tensor's memory as an input from here on, whatever ops wrote to it before."""
        ref = ref or ref_of(tensor)
        storage = tensor.untyped_storage() if len(ref) > 1 else None
        external = self.known[ref[0]] = ExternalInput(ref, tensor, storage, is_received)
        self.events.append(external)
        self.externals.append(external)
        if storage is not None and type(tensor) is not Parameter:
            self.held_bytes += (size := storage.nbytes())
            if size <= _COPIED_IF_SHARED and not (storage.resizable() or is_received):
                external.saved[ref] = tensor.clone()

    def set_savepoint(self) -> None:
        """From here on, keep what ops overwrite, for a rollback. A second call does nothing."""
        if self.known_at_savepoint is None:
            self.known_at_savepoint = set(self.known)

    def release_savepoint(self) -> None:
        """Drop the savepoint, so that no rollback undoes what has been written so far."""
        self.known_at_savepoint, self.overwritten = None, {}

    def carry_over(self) -> None:
        """The call has ended, and the next is to be recorded on this tape too."""
        self.release_savepoint()
        self.call_start = len(self.events)
        # numpy's memory becomes a new input when it is next taken, as it may hold another batch.
        for key, external in [*self.known.items()]:
            if external and external.storage is not None and not external.storage.resizable():
                del self.known[key]

    def entries(self, start: int | None = 0) -> Iterator[TapeEntry]:
        """The ops among the events, from a position on."""
        return (TapeEntry(*event) for event in self.events[start:] if type(event) is tuple)

    def has_failed_with(self, error: BaseException | None) -> bool:
        """Whether one of the tape's ops raised this error, or one that caused it."""
        return error is not None and any(is_cause(entry.error, error) for entry in self.entries())

    @property
    def has_read_a_nan(self) -> bool:
        """Whether Python read a NaN, and did not hand it to a function like `np.nanmean`."""
        return not all(read.are_skipped for read in self.nans_read)

    def made(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory was made by one of the tape's ops."""
        return self.known.get(ref_of(tensor)[0], tensor) is None

    def computed_storages(self) -> set[Key]:
        """The storages of the results of the ops that followed setup."""
        return {ref[0] for entry in self.entries(self.setup_end) for ref in refs_in(entry.result)}

    def mark(self, kind: Any, tensor: Tensor, name: str = "", place: Any = ()) -> None:
        """Add a `TapeMark`, and screen the tensor unless it is an argument or a loss scale."""
        # Inside `vmap` and its like, a tensor is only a wrapper for the one that the ops run on.
        for part in () if private.is_transforming() else plain_parts(tensor):
            is_read = kind == "read"
            nans = nans_in(part) if is_read and name in ("numpy", "tolist") else None
            values = fingerprint(part) if is_read else None
            self.events.append(TapeMark(kind, self.ref(part), name, place, values, nans))
            if nans is not None:
                self.nans_read.append(nans)
                self.results.add(part.masked_fill(nans.places, 0))
            elif kind == "gradient":
                # The program may yet replace its NaNs.
                self.suspects.add(part)
            elif kind not in ("argument", "scale"):
                (self.strict_results if kind == "loss" else self.results).add(part)

    def run(
        self,
        facts: OpFacts,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        module: torch.nn.Module | None,
    ) -> Any:
        """Run an op, and append its entry. Every op comes through here, so it is written for speed.

        `module` is the innermost module that is running.
        """
        # `noted` and `named` are `args` and `kwargs` with a `Ref` in place of each tensor.
        noted = [*args]
        for position, value in enumerate(args):
            if type(value) not in _PLAIN:
                noted[position] = (
                    self.ref(value) if isinstance(value, Tensor) else self._noted_argument(value)
                )
        named = (
            {name: self._noted_argument(value) for name, value in kwargs.items()}
            if kwargs
            else kwargs
        )
        draw = None if facts.is_simple else self._prepare(facts, args, kwargs, noted, named)
        gradient_of = None
        if (grad_fn := private.running_grad_fn()) is not None:
            gradient_of = self._number_of(grad_fn)
        number, has_grad_enabled = private.next_sequence_number(), torch.is_grad_enabled()
        # The fields of a `TapeEntry`. The result, at index 3, is filled in below.
        entry = [
            facts,
            noted,
            named,
            None,
            self.locate(),
            module,
            number,
            gradient_of,
            has_grad_enabled,
            draw,
        ]
        try:
            result = forward(facts.kernel, *args, **kwargs)
        except Exception as error:
            if not is_from_a_signal(error):
                self.events.append((*entry, None, None, None, error))
            raise
        if type(result) is Tensor:
            entry[3] = ref = ref_of(result)
            self.known.setdefault(ref[0])
        else:
            entry[3] = self._noted_result(result)
        if self.keeps_fingerprints or not facts.is_simple:
            self._complete(facts, args, kwargs, entry, result)
        else:
            self.events.append(tuple(entry))
        return result

    def can_omit_detach(self, tensor: Tensor) -> bool:
        """Whether a `detach` need not be recorded. Autograd runs many that change nothing."""
        if (grad_fn := private.running_grad_fn()) is None or tensor.layout is not torch.strided:
            return False
        # For its side effect: this may be the only op that accumulates into a leaf.
        self._number_of(grad_fn)
        return not tensor.is_nested and weak(tensor.untyped_storage()) in self.known

    def _number_of(self, grad_fn: Any) -> int:
        """A `grad_fn`'s sequence number. If it fills a leaf's `.grad`, add that to `leaves`."""
        number: int = private.sequence_number_of(grad_fn)
        if number == private.ACCUMULATION and hasattr(grad_fn, "variable"):
            self.leaves[id(grad_fn.variable)] = grad_fn.variable
        return number

    def _prepare(
        self,
        facts: OpFacts,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        noted: list[Any],
        named: Mapping[str, Any],
    ) -> tuple[GeneratorStore, Tensor] | None:
        """Before an op: screen what it can hide or sends off, and save what it overwrites.

        For a random op, returns its generator and that generator's state.
        """
        for slot in facts.hides:
            for tensor in tensors_in(argument_at(slot, args, kwargs)):
                self.suspects.add(tensor)
        for slot in facts.written(args, kwargs):
            self._save(argument_at(slot, args, kwargs), argument_at(slot, noted, named))
        if facts.is_collective or facts.is_read:
            for tensor in tensors_in(facts.outgoing(args)):
                self.results.add(tensor)
        return _draw(args, kwargs) if facts.is_random else None

    def _complete(
        self,
        facts: OpFacts,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        entry: list[Any],
        result: Any,
    ) -> None:
        """After an op: screen for an overflow that leaves no Inf, and append the entry."""
        if facts.converts and not (result.is_floating_point() or result.is_complex()):
            self._screen_cast(args[bool(facts.writes)], result.dtype)
        elif facts.normalises and type(result) is tuple and result[2].numel():
            # A norm's third output is 1 / std. It is small, and is 0 if the variance overflowed.
            self.suspects.add_bounded(0, result[2], math.inf)
        elif facts.normalises and type(result) is not tuple:
            self.suspects.add_bounded(-SAFE_TO_SQUARE, args[0], SAFE_TO_SQUARE)
        if not (facts.resizes or facts.is_collective or self.keeps_fingerprints):
            self.events.append(tuple(entry))
            return
        written = tensors_in(facts.written_arguments(args, kwargs))
        outs = {
            slot[1]: self._noted_result(argument_at(slot, args, kwargs)) for slot in facts.resizes
        }
        fingerprints, garbage = None, None
        if self.keeps_fingerprints and facts.is_uninitialized and is_dense(result):
            garbage = result.clone()
            self.held_bytes += garbage.nbytes
        elif self.keeps_fingerprints and not (
            facts.is_view or facts.only_changes_layout or facts.is_collective
        ):
            # Only the first output: the others may be scratch memory that is only partly filled.
            fingerprints = {ref_of(t): fingerprint(t) for t in tensors_in(result)[:1] or written}
        self.events.append((*entry, outs, fingerprints, garbage))
        if facts.is_collective:
            # A replay cannot run a collective, so what it receives becomes an input. That needs no
            # copy now: another thread fills it later, and it stays so until an op writes to it.
            received = {ref_of(tensor)[0]: tensor for tensor in (*written, *tensors_in(result))}
            for tensor in received.values():
                self.add_external(tensor, is_received=True)

    def _screen_cast(self, source: Any, dtype: torch.dtype) -> None:
        """A cast to integers hides a NaN, and also a number that is out of their range."""
        if dtype is not torch.bool and source.is_floating_point():
            limits = torch.iinfo(dtype)
            self.suspects.add_bounded(limits.min - 1, source, limits.max + 1)
        else:
            self.suspects.add(source)

    def _noted_argument(self, value: Any) -> Any:
        """An argument with a `Ref` for each tensor."""
        if isinstance(value, Tensor):
            return self.ref(value)
        if type(value) is list and value and type(value[-1]) is int and type(value[0]) is int:
            return value
        return [*map(self._noted_argument, value)] if type(value) in (list, tuple) else value

    def _noted_result(self, result: Any) -> Any:
        """A result with a `Ref` for each tensor, whose memory now counts as the tape's."""
        if isinstance(result, Tensor):
            ref = ref_of(result)
            self.known.setdefault(ref[0])
            return ref
        return [*map(self._noted_result, result)] if type(result) in (list, tuple) else result

    def _save(self, value: Any, noted: Any) -> None:
        """Copy what an op is about to overwrite, if a replay or a rollback will need it."""
        if type(noted) is list:
            for pair in zip(value, noted, strict=True):
                self._save(*pair)
        elif noted is not None:
            external, older, copy = self.known[noted[0]], self.known_at_savepoint, None
            if external is not None:
                external.is_written = True
                if noted not in external.saved:
                    external.saved[noted] = copy = value.clone()
                    self.held_bytes += copy.nbytes if len(noted) > 1 else 0
            predates_savepoint = older is not None and (external is not None or noted[0] in older)
            if predates_savepoint and noted not in self.overwritten:
                self.overwritten[noted] = value.clone() if copy is None else copy

    def undo(self) -> None:
        """Put back all that the tape's ops wrote to the program's memory, and its generators."""
        with torch.inference_mode():
            for external in reversed(self.externals):
                if external.is_written:
                    external.restore(external.storage)
            self.rewind_generators(0)

    def rewind_generators(self, position: int) -> None:
        """Undo the random draws from this event on."""
        for generator, state in reversed([e.draw for e in self.entries(position) if e.draw]):
            generator.write(state)


def _draw(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[GeneratorStore, Tensor] | None:
    """The generator that a random op is about to draw from, and its state."""
    values = (*args, *kwargs.values())
    if own := next((value for value in values if isinstance(value, torch.Generator)), None):
        return (store := GeneratorStore(own)), store.read()
    device = kwargs.get("device") or next(
        (t.device for t in tensors_in(values)), torch.device("cpu")
    )
    if device.type == "meta":
        return None
    return (store := GeneratorStore.default(device)), store.read()


def is_cause(cause: BaseException | None, error: BaseException | None) -> bool:
    """Whether an error is this one, or was raised from it."""
    seen: set[int] = set()
    while error is not None and error is not cause and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return error is not None and error is cause


# The dispatch mode through which a thread's ops reach a tape


class TapeListener(Protocol):
    """The owner of a `TapeMode`, which decides what to do when recording cannot simply go on."""

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """An op has raised. Raise the error, or return a result for the program in its place."""

    def on_long_tape(self) -> None:
        """The tape has passed its `max_events` or its `max_bytes`."""


class TapeMode(private.TorchDispatchMode):
    """Records every op of one thread, while it is switched on and has a tape.

    Even a mode that does nothing makes small ops twice as slow, so its owner switches it off
    whenever nothing is to be recorded.
    """

    supports_higher_order_operators = True

    def __init__(self, listener: TapeListener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape: Tape | None = None
        #: The modules whose `forward` is running, innermost last. An op belongs to the last.
        self.calling: list[Module] = []
        #: Whether it is on the thread's stack of dispatch modes.
        self.is_on = False
        # Weak, so that a tape's memory is freed with its owner and not by the cycle collector.
        self._listener = weakref.ref(listener)

    @property
    def listener(self) -> Any:
        """The `TapeListener`, or None if that is gone."""
        return self._listener()

    def switch(self, on: bool) -> None:
        """Push this mode on the thread's stack, or pop it unless another mode is on top of it."""
        count = private.mode_count()
        if on and not self.is_on:
            private.push_mode(self)
            self.is_on = True
        elif not on and self.is_on and count and private.mode_at(count - 1) is self:
            private.pop_mode(None)
            self.is_on = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that torch would add costs more than recording does.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # torch.cond and its like must be compiled to be differentiable. Their ops then come here.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self.tape
        # Only a tracer's modes lie beneath this one, and their tensors have no values.
        if tape is None or private.mode_count():
            return op(*args, **kwargs)
        if types and any(
            kind.__torch_dispatch__ is not private.no_dispatch_override for kind in types
        ):
            # The subclass comes first, and the ops that it runs on plain tensors come back here.
            return NotImplemented
        with guard:
            facts = FACTS_BY_ID.get(id(op)) or facts_of(op)
            if facts.is_bookkeeping or (facts.is_detach and tape.can_omit_detach(args[0])):
                return forward(facts.kernel, *args, **kwargs)
            try:
                result = tape.run(facts, args, kwargs, self.calling[-1] if self.calling else None)
            except Exception as error:
                if is_from_a_signal(error) or not is_for_the_program(error):
                    raise
                return self.listener.on_failure(error, facts, args, kwargs)
            if len(tape.events) > tape.max_events or tape.held_bytes > tape.max_bytes:
                self.listener.on_long_tape()
            return result
