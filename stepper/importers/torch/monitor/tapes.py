"""Hands a thread's calls to whoever watches the program, each with a way to replay it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from stepper.engine.host import Interest, OnCall, RecordedCall
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.engine.vitals import Vitals
from stepper.errors import BadCallError
from stepper.importers.torch.monitor import ranks
from stepper.importers.torch.monitor.names import find_names
from stepper.importers.torch.monitor.observer import CallObjects
from stepper.importers.torch.monitor.rollback import roll_back
from stepper.importers.torch.monitor.stats import ModuleGroups
from stepper.importers.torch.tape.checksums import ChecksumTape, TapeChecksums
from stepper.importers.torch.tape.events import TapeEntry
from stepper.importers.torch.tape.recording import RejectedCall
from stepper.importers.torch.tape.tape import Tape


@dataclass
class WatchedProgram:
    """What the threads of a watched program share."""

    on_call: OnCall
    interest: Interest
    has_optimizer: bool = False
    has_compiled: bool = False
    steps: WeakKeyDictionary[Optimizer, int] = field(default_factory=WeakKeyDictionary)
    parts: ModuleGroups = field(default_factory=ModuleGroups)
    #: The storages of the parameters that have been looked at once for an Inf.
    seen_weights: WeakSet[Any] = field(default_factory=WeakSet)
    #: As `TapeRecording.scaler_overflows`.
    scaler_overflows: WeakSet[Any] = field(default_factory=WeakSet)


class Handover:
    """Makes a `RecordedCall` of each of one thread's tapes. `labels` is that call's."""

    def __init__(self, program: WatchedProgram, labels: Callable[[], dict[str, Any]]) -> None:
        self._program = program
        self._labels = labels
        #: Whether the next tape is what followed a repaired failure.
        self.continues = False
        #: The ops of the call before, if the next may hold their gradients.
        self.earlier_ops: list[Any] = []

    def skipped(self, extent: Any, vitals: Vitals | None) -> None:
        """Have a call counted that was not recorded."""
        is_usual = extent == "whole" and vitals is None
        self._program.on_call(
            _SKIPPED if is_usual else replace(_SKIPPED, extent=extent, vitals=vitals)
        )

    def recorded(
        self,
        tape: Tape,
        objects: CallObjects,
        extent: Any,
        error: BaseException | None,
        is_clean: bool,
        is_last: bool = False,
        rejected_call: RejectedCall | None = None,
        vitals: Vitals | None = None,
    ) -> Any:
        """Hand over a tape. For one that stands at a failed op, returns that op's outputs."""
        is_scaled = objects.is_scaled
        sessions: list[Session] = []

        def start(**how: Any) -> Run:
            if not sessions:
                sessions.append(self._open(tape, objects, error, is_last, is_scaled, rejected_call))
            return sessions[0].start(**how)

        call = RecordedCall(
            start,
            partial(_raise, error) if extent == "failed" else _nothing,
            prefers_native=True,
            outlives_quit=self._program.interest.module_class is not None and extent != "failed",
            extent=extent,
            continues=self.continues,
            is_clean=is_clean,
            has_error=error is not None,
            is_spoiled=not (is_clean or is_scaled or self._uses_scaler_overflow(tape))
            and (tape.results.has_nan or tape.has_read_a_nan or not tape.strict_results.is_finite),
            witness=TapeChecksums(tape, objects.variables, bool(objects.optimizers), error)
            if isinstance(tape, ChecksumTape)
            else None,
            labels=self._labels,
            vitals=vitals,
            part_names=self._program.parts.names,
            write_back=_write_back,
            after_finding=ranks.wait_for_the_others,
        )
        try:
            return self._program.on_call(call)
        except SystemExit:
            # The program is being ended, and its clean-up may yet save the model.
            roll_back(tape, objects)
            raise

    def _uses_scaler_overflow(self, tape: Tape) -> bool:
        return any(
            a.storage is not None and a.storage in self._program.scaler_overflows
            for a in tape.externals
        )

    def _open(
        self,
        tape: Tape,
        objects: CallObjects,
        error: BaseException | None,
        is_last: bool,
        is_scaled: bool,
        rejected_call: RejectedCall | None,
    ) -> Session:
        # Only a call that is looked into needs these, and they are slow to import.
        from stepper.importers.torch.tape.backend import RecordedBackend
        from stepper.importers.torch.tape.recording import TapeRecording

        entries = (TapeEntry(*event) for event in reversed(self.earlier_ops))
        earlier = {entry.number - 1: entry for entry in entries if entry.gradient_of is None}
        names = find_names(objects, tape.leaves.values(), error)
        return Session(
            RecordedBackend(
                TapeRecording(
                    tape,
                    names,
                    error,
                    is_last,
                    is_scaled,
                    earlier,
                    self._program.scaler_overflows,
                    rejected_call,
                )
            )
        )


def _write_back(run: Run) -> Any:
    return run.backend.write_back(run)  # type: ignore[attr-defined]


def _nothing() -> None:
    return None


def _unrecorded(**how: Any) -> NoReturn:
    raise BadCallError("It was skipped, and so not recorded.")


def _raise(error: Any) -> NoReturn:
    raise error


_SKIPPED = RecordedCall(_unrecorded, _nothing, is_clean=True)
