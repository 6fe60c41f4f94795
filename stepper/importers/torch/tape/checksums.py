"""Checksums of a call's real values, by which `diff` compares two processes without a replay.

The tape here also tracks where each storage's contents came from, across calls, so that a
difference in an input can be put down to a random draw, to the data, or to an earlier step.
"""

from __future__ import annotations

import ctypes
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from stepper.engine.host import ResultChecksums, ValueOrigin
from stepper.engine.run import Run
from stepper.graph import Node, Tensor
from stepper.importers.torch import ops, private, traits
from stepper.importers.torch.layouts import is_dense
from stepper.importers.torch.ops import OpFacts
from stepper.importers.torch.structures import named_tensors
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Key,
    Ref,
    Stack,
    TapeEntry,
    current_stack,
    lines_of,
    ref_of,
    written_parts,
)
from stepper.importers.torch.tape.tape import Tape
from stepper.importers.torch.tensors import plain_parts, real_numbers, tensors_in
from stepper.sources import belongs_to

_CHUNK = 1 << 20
# What these write over does not show in their result.
_OVERWRITING = ("copy", "fill", "zero")


class _Provenance(NamedTuple):
    """A `ValueOrigin` in a form that is cheap to make for every op."""

    op: Any
    place: Stack
    draw: int | None = None
    is_carried: bool = False

    def origin(self) -> ValueOrigin:
        line = Node("", "", trace=lines_of(self.place)).source
        op = "" if self.op is None else ops.full_name(self.op)
        return ValueOrigin(op, str(line or ""), self.draw, self.is_carried)


#: The provenance of any value that was computed from the weights, or in a backward pass.
_FROM_MODEL = _Provenance(None, (), is_carried=True)
#: By storage. It outlives the tapes, and each entry goes with its memory.
_provenances: WeakKeyDictionary[Any, _Provenance] = WeakKeyDictionary()


class ChecksumTape(Tape):
    """A tape with checksums of the call's results and, with `checks_ops`, of every op's too."""

    def __init__(self, checks_ops: bool) -> None:
        super().__init__(keeps_fingerprints=True)
        self._checks_ops = checks_ops
        #: The ids of the modules and the optimizer states whose tensors have been looked up.
        self._modules: set[int] = set()
        self._states: set[int] = set()
        #: The ids of the variables that were made before the call began, until it uses them.
        self._new: set[int] = set()
        #: The memory in which a loss scaler keeps its scale, which is no result.
        self.scales: set[Key] = set()
        self._buffers: dict[int, torch.Tensor] = {}
        #: The checksums of the outputs and losses, and of what Python read, in order.
        self.outputs: list[int] = []
        self.reads: list[int] = []
        self.provenances: dict[ExternalInput, _Provenance] = {}
        #: By the id of an entry's `args`, which the events keep alive: the checksum of the state of
        #: the generator that it drew from, and those of its results.
        self.draws: dict[int, int] = {}
        self.op_checksums: dict[int, dict[Ref, int]] = {}

    def run(
        self,
        facts: OpFacts,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        module: Module | None,
    ) -> Any:
        if module is not None and id(module) not in self._modules:
            self._modules.add(id(module))
            self._buffers |= {
                id(b): b for b in module.buffers() if not (is_lazy(b) or _is_from_model(b))
            }
        return super().run(facts, args, kwargs, module)

    def ref(self, tensor: torch.Tensor) -> Ref:
        # Even in the first call, a variable is an input, and its initialization is left out.
        is_variable = type(tensor) is Parameter or id(tensor) in self._buffers
        if is_variable and self.setup_end is None and self.made(tensor):
            self._new.add(id(tensor))
        elif is_variable and self.setup_end is not None:
            if self.made(tensor) or (id(tensor) in self._new and self._is_made_or_written(tensor)):
                self.add_external(tensor)
            self._new.discard(id(tensor))
        return super().ref(tensor)

    def add_external(
        self, tensor: torch.Tensor, ref: Ref | None = None, *, is_received: bool = False
    ) -> None:
        super().add_external(tensor, ref, is_received=is_received)
        external = self.externals[-1]
        provenance = None if external.storage is None else _provenances.get(external.storage)
        if provenance is None:
            provenance = _Provenance(None, current_stack(sys._getframe()))
            _note([tensor], provenance)
        self.provenances[external] = provenance

    def treat_as_external(self, state: Mapping[Any, Any]) -> None:
        """Make the tensors in a dict inputs of the call, even if the tape saw them being loaded."""
        if id(state) not in self._states:
            self._states.add(id(state))
            for _, tensor in named_tensors("", [*state.values()]):
                if self._is_made_or_written(tensor):
                    self.add_external(tensor)

    def _is_made_or_written(self, tensor: torch.Tensor) -> bool:
        """Whether the tape has made a tensor or written to it."""
        external = self.known.get(ref_of(tensor)[0])
        return self.made(tensor) if external is None else external.is_written

    def mark(self, kind: Any, tensor: torch.Tensor, name: str = "", place: Any = ()) -> None:
        super().mark(kind, tensor, name, place)
        if kind not in ("argument", "scale") and not private.is_transforming():
            if kind == "read":
                self._note_read(plain_parts(tensor), place)
            else:
                self.outputs += map(checksum, plain_parts(tensor))

    def _note_read(self, tensors: Iterable[torch.Tensor], place: Any) -> None:
        # A data loader reads a seed, also where nothing is going to use it.
        is_torchs = bool(place) and belongs_to(place[0].co_filename, "torch")
        self.reads += [checksum(t) for t in tensors if t.is_floating_point() or not is_torchs]

    def _complete(
        self,
        facts: OpFacts,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        entry: list[Any],
        result: Any,
    ) -> None:
        noted = TapeEntry(*entry)
        if facts.is_read:
            self._note_read(tensors_in(args), noted.place)
        elif not (facts.is_view or facts.only_changes_layout or facts.is_collective):
            taken = tensors_in([*args, *kwargs.values()])
            written = tensors_in(facts.written_arguments(args, kwargs))
            made = [*tensors_in(result), *written]
            if facts.name.startswith("_amp_update_scale"):
                self.scales.update(ref_of(tensor)[0] for tensor in written)
            _note(made, _provenance_of(noted, taken, self._note_draw(noted)))
            if self._checks_ops:
                self.op_checksums[id(noted.args)] = {ref_of(t): checksum(t) for t in made}
        super()._complete(facts, args, kwargs, entry, result)

    def _note_draw(self, entry: TapeEntry) -> int | None:
        """The checksum of the generator's state before an op, if the op really drew from it."""
        # Attention, and any op from outside torch, may draw or not.
        if entry.draw is None or torch.equal(entry.draw[0].read(), entry.draw[1]):
            return None
        return self.draws.setdefault(id(entry.args), checksum(entry.draw[1]))


def _provenance_of(entry: TapeEntry, taken: list[torch.Tensor], draw: int | None) -> _Provenance:
    """Where an op's results come from: the model's weights, a random draw, or just that op."""
    facts, is_in_model = entry.facts, entry.module is not None
    draws = draw is not None
    if facts.writes and (draws or traits.plain_name(facts.name) in _OVERWRITING):
        whole = is_dense(taken[0]) and taken[0].nbytes == taken[0].untyped_storage().nbytes()
        # If all of the first argument is overwritten, what it held is no source of the result.
        taken = taken[whole:]
    earlier = [
        provenance for storage in _storages(taken) if (provenance := _provenances.get(storage))
    ]
    uses_weight = is_in_model and any(type(tensor) is Parameter for tensor in taken)
    if uses_weight or entry.gradient_of is not None or _FROM_MODEL in earlier:
        return _FROM_MODEL
    if draws:
        return _Provenance(facts.op, entry.place, draw)
    drawn = (provenance for provenance in earlier if provenance.draw is not None)
    return next(drawn, None) or _Provenance(facts.op, entry.place)


def _is_from_model(tensor: torch.Tensor) -> bool:
    """Whether the model computed a tensor, so that it holds the rounding of an earlier call."""
    return _FROM_MODEL in map(_provenances.get, _storages(plain_parts(tensor)))


def _note(tensors: Iterable[torch.Tensor], provenance: _Provenance) -> None:
    for storage in _storages(tensors):
        _provenances[storage] = provenance


def _storages(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors if is_dense(tensor))


def checksum(tensor: torch.Tensor) -> int:
    """The CRC of a tensor's dtype, shape and bits."""
    if tensor.is_meta:
        return 0
    if not is_dense(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else real_numbers(tensor)
    packed = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    crc = zlib.crc32(f"{packed.dtype}{packed.shape}".encode())
    # Not through numpy, after which the program could no longer resize this memory.
    for start in range(0, packed.nbytes, _CHUNK):
        size = min(_CHUNK, packed.nbytes - start)
        crc = zlib.crc32(ctypes.string_at(packed.data_ptr() + start, size), crc)
    return crc


@dataclass
class TapeChecksums:
    """The `CallChecksums` of a tape that has just ended."""

    tape: ChecksumTape
    #: Gives the call's variables, as `CallObjects.variables` does.
    variables: Callable[[], list[tuple[torch.Tensor, bool]]]
    has_updated: bool
    error: BaseException | None

    def summary(self) -> ResultChecksums:
        tape = self.tape
        changed = [part for leaf in tape.leaves.values() for part in plain_parts(leaf.grad)]
        externals = (external for external in tape.externals if external.ref[0] not in tape.scales)
        changed += [now for external in externals for _, now in written_parts(external)]
        # Such as an optimizer's first state. A weight that no call has touched is no result.
        changed += [
            tensor for tensor, _ in self.variables() if tape.made(tensor) and _is_from_model(tensor)
        ]
        updates = {ref_of(tensor): tensor for tensor in changed}.values()
        return ResultChecksums(
            tape.outputs,
            sorted(map(checksum, updates)),
            tape.reads,
            opaque=tape.opaque,
            is_training=bool(tape.leaves or self.has_updated),
            is_cut_short=self.error is not None,
            has_failed_op=tape.has_failed_with(self.error),
        )

    def checksums(self, run: Run) -> Mapping[Tensor, int]:
        backend: Any = run.backend
        return {
            tensor: found
            for tensor, (entry, ref) in backend.made_by.items()
            if (found := self.tape.op_checksums.get(id(entry.args), {}).get(ref)) is not None
        }

    def origins(self, run: Run) -> Mapping[Tensor, ValueOrigin]:
        backend: Any = run.backend
        given = {
            t: self.tape.provenances[external].origin() for t, external in backend.externals.items()
        }
        return given | {
            tensor: _Provenance(entry.facts.op, entry.place, draw).origin()
            for tensor, (entry, _) in backend.made_by.items()
            if (draw := self.tape.draws.get(id(entry.args))) is not None
        }
