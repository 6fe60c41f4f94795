"""Hands a thread's calls to whoever watches the program, each with a way to replay it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.run import Run
from stepper.engine.session import Session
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
from stepper.training import StepStats


@dataclass
class WatchedProgram:
    """What the threads of a watched program share."""

    on_call: OnStep
    interest: HostOptions
    has_optimizer: bool = False
    has_compiled: bool = False
    steps: WeakKeyDictionary[Optimizer, int] = field(default_factory=WeakKeyDictionary)
    parts: ModuleGroups = field(default_factory=ModuleGroups)
    #: The storages of the parameters that have been looked at once for an Inf.
    seen_weights: WeakSet[Any] = field(default_factory=WeakSet)
    #: As `TapeRecording.scaler_overflows`.
    scaler_overflows: WeakSet[Any] = field(default_factory=WeakSet)


class Handover:
    """Makes a `Step` of each of one thread's tapes. `labels` is that call's."""

    def __init__(self, program: WatchedProgram, labels: Callable[[], dict[str, Any]]) -> None:
        self._program = program
        self._labels = labels
        #: Whether the next tape is what followed a repaired failure.
        self.continues = False
        #: The ops of the call before, if the next may hold their gradients.
        self.earlier_ops: list[Any] = []

    def skipped(self, extent: Any, stats: StepStats | None) -> None:
        """Have a call counted that was not recorded."""
        self._program.on_call(Step(_unrecorded, _nothing, "unseen", stats, extent=extent))

    def recorded(
        self,
        tape: Tape,
        objects: CallObjects,
        extent: Any,
        error: BaseException | None,
        is_clean: bool,
        is_last: bool = False,
        rejected_call: RejectedCall | None = None,
        stats: StepStats | None = None,
    ) -> Any:
        """Hand over a tape. For one that stands at a failed op, returns that op's outputs."""
        is_scaled = objects.is_scaled
        sessions: list[Session] = []

        def start(**how: Any) -> Run:
            if not sessions:
                sessions.append(self._open(tape, objects, error, is_last, is_scaled, rejected_call))
            return sessions[0].start(**how)

        is_nonfinite = not (is_clean or is_scaled or self._uses_scaler_overflow(tape)) and (
            tape.results.has_nan or tape.has_read_a_nan or not tape.strict_results.is_finite
        )
        call = Step(
            start,
            partial(_raise, error) if extent == "failed" else _nothing,
            "clean" if is_clean else "nonfinite" if is_nonfinite else "suspect",
            stats,
            prefers_native=True,
            outlives_quit=self._program.interest.module_class is not None and extent != "failed",
            extent=extent,
            continues=self.continues,
            has_error=error is not None,
            call_checksums=TapeChecksums(tape, objects.variables, bool(objects.optimizers), error)
            if isinstance(tape, ChecksumTape)
            else None,
            labels=self._labels,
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
