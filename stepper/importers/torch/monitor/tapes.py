"""The life of a tape in a watched program: it is started, screened, and handed over as a `Step`.

A tape normally holds one call. There are three exceptions:

- One that grows too long is screened and dropped early, as a *piece*, so that memory stays flat.
- One whose results are finite, but which made a NaN that the program still holds, is *carried
  over*: the next call is recorded on it too. If that call uses the NaN, its origin is on the tape.
- One whose last op has *failed* is handed over at once if there is a prompt, while the program
  still waits for that op's result.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from stepper.engine.host import HostOptions, OnStep, Step, StepStatus
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import BadCallError
from stepper.importers.torch import private
from stepper.importers.torch.monitor.names import find_names
from stepper.importers.torch.monitor.observer import CallObjects, Observer
from stepper.importers.torch.monitor.outcome import RetainedValues, has_clean_outcome, update_bounds
from stepper.importers.torch.monitor.rollback import roll_back
from stepper.importers.torch.monitor.stats import ModuleGroups
from stepper.importers.torch.screen import Norms
from stepper.importers.torch.tape.checksums import ChecksumTape, TapeChecksums
from stepper.importers.torch.tape.events import TapeEntry
from stepper.importers.torch.tape.recording import RejectedCall, TapeRecording, rejected_call_in
from stepper.importers.torch.tape.tape import Tape
from stepper.training import StepStats

# Between calls, a tape this long is screened and dropped.
_MAX_EVENTS, _MAX_BYTES = 20_000, 256 << 20
# Within a call, only a tape this long is: a step of several hundred micro-batches, say.
_MAX_EVENTS_IN_A_CALL = 400_000


@dataclass
class WatchedProgram:
    """What the monitors of all of a program's threads share."""

    on_step: OnStep
    options: HostOptions
    has_optimizer: bool = False
    has_compiled: bool = False
    #: How many steps each optimizer has taken.
    steps: WeakKeyDictionary[Optimizer, int] = field(default_factory=WeakKeyDictionary)
    groups: ModuleGroups = field(default_factory=ModuleGroups)
    #: The storages of the weights and buffers that have had their first screening.
    seen_weights: WeakSet[Any] = field(default_factory=WeakSet)
    #: The storages whose NaNs and Infs come from a step that a loss scaler skipped.
    scaler_overflows: WeakSet[Any] = field(default_factory=WeakSet)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """From here on the program counts as one that trains."""
        self.has_optimizer = True
        self.groups.add_optimizer(optimizer)


class TapeKeeper:
    """Starts and ends the tapes of one thread, when its monitor says so.

    `labels` gives the fields by which a report places the current call among the optimizer's steps.
    """

    def __init__(
        self, program: WatchedProgram, observer: Observer, labels: Callable[[], dict[str, Any]]
    ) -> None:
        self._program, self._observer, self._labels = program, observer, labels
        #: Whether any ops have been screened and dropped as a piece.
        self.has_pieces = False
        #: The error of the last op that was handed over as failed.
        self.shown_error: Exception | None = None
        #: Whether the current tape holds the call before too.
        self._is_carried = False
        #: Whether it holds the rest of a call in which the user has repaired a failed op.
        self._follows_a_repair = False
        #: The ops of the call before, if this call may hold their gradients.
        self._earlier_ops: list[Any] = []

    def start(self, carried: Tape | None = None) -> None:
        """Record the next call, on a new tape or on the last call's."""
        self._is_carried = carried is not None
        self._observer.mode.tape = carried or self._new_tape()

    def start_in_fork(self) -> None:
        """In a new fork, set `max_events` to 0, so that the first op calls `on_long_tape`.

        The monitor stops recording there if the process is a data loader's worker. At the time of
        the fork, `get_worker_info` cannot say so yet.
        """
        self.has_pieces = False
        if (tape := self._observer.tape) is not None:
            tape.max_events = 0

    def _new_tape(self) -> Tape:
        options = self._program.options
        checksums = options.checksums
        tape = ChecksumTape(checksums == "ops") if checksums else Tape(options.is_stepped)
        tape.max_events, tape.max_bytes = _MAX_EVENTS, _MAX_BYTES
        self._retained = RetainedValues(tape)
        return tape

    # Screening

    def can_skip_recording_update(self, tape: Tape, optimizer: Optimizer, weights: Norms) -> bool:
        """True if all is finite so far and the optimizer's step cannot overflow. Costs one sync."""
        if tape.keeps_fingerprints or private.mode_count() != 1:
            return False
        with self._observer.internal_ops():
            if (bounds := update_bounds(optimizer, weights)) is None:
                return False
            return self._screen(tape, bounds.tensors) and bounds.hold and not self._must_carry(tape)

    def _screen(self, tape: Tape, bounded: Sequence[torch.Tensor] = ()) -> bool:
        """Whether the tape's results are finite. The `bounded` tensors are known to be."""
        if self._may_carry(tape):
            self._retained.enqueue()
        return has_clean_outcome(tape, self._observer.objects, self._program.seen_weights, bounded)

    def _must_carry(self, tape: Tape) -> bool:
        """Whether to carry a clean tape over, because the program holds a NaN that it made."""
        return self._may_carry(tape) and self._retained.have_nonfinite()

    def _may_carry(self, tape: Tape) -> bool:
        is_long = len(tape.events) > _MAX_EVENTS or tape.held_bytes > _MAX_BYTES
        has_class = self._program.options.module_class is not None
        return not (tape.keeps_fingerprints or has_class or (is_long and self._is_carried))

    # Ending a tape early

    def shorten(self, tape: Tape, *, is_in_a_call: bool, is_wanted: bool) -> None:
        """Deal with a tape that has passed its limits. Within a call, the limits are raised."""
        if not tape.max_events:
            # `start_in_fork` set that, and this process is no data loader's worker.
            tape.max_events = _MAX_EVENTS
        elif is_in_a_call and len(tape.events) < _MAX_EVENTS_IN_A_CALL:
            tape.max_events, tape.max_bytes = len(tape.events) + 1000, tape.held_bytes + _MAX_BYTES
        else:
            self.drop_piece(tape, is_wanted)

    def drop_piece(self, tape: Tape, is_wanted: bool) -> None:
        """Screen a tape and start a new one, without ending the call.

        If `is_wanted`, the old tape is handed over when it is not clean or `diff` needs it.
        """
        with self._observer.internal_ops():
            is_clean = self._screen(tape)
            may_grow = len(tape.events) < _MAX_EVENTS_IN_A_CALL
            if is_clean and may_grow and self._retained.have_nonfinite():
                # The program may yet use that NaN, and only this tape shows its origin.
                tape.max_events = 2 * len(tape.events)
                tape.max_bytes = 2 * tape.held_bytes + _MAX_BYTES
                return
            if is_wanted and (self._program.options.checksums or not is_clean):
                self._hand_over(tape, "piece", is_clean)
        self._observer.mode.tape, self.has_pieces = self._new_tape(), True

    def end_at_failure(self, tape: Tape, error: Exception) -> Any:
        """Hand over a tape whose last op has failed. Returns that op's outputs, if repaired."""
        self.shown_error = error
        try:
            with self._observer.internal_ops():
                return self._hand_over(tape, "failed", False, error)
        finally:
            self._observer.mode.tape = rest = self._new_tape()
            rest.setup_end, self._follows_a_repair = 0, True

    # Ending a call

    def end(
        self,
        tape: Tape,
        extent: Any,
        read_stats: Callable[[], StepStats | None],
        error: BaseException | None,
        *,
        is_proven_clean: bool,
        is_last: bool,
    ) -> bool:
        """Screen a call's tape and hand it over. Returns whether the next call is to go on it."""
        with self._observer.internal_ops():
            is_clean = is_proven_clean or (self._screen(tape) and not tape.has_failed_with(error))
            # A NaN is the likelier cause of any error, and would be reported first.
            rejected = rejected_call_in(error, tape) if is_clean else None
            self._hand_over(
                tape, extent, is_clean and not rejected, error, is_last, rejected, read_stats()
            )
            is_carried = is_clean and not (is_last or is_proven_clean) and self._must_carry(tape)
            if is_carried:
                tape.carry_over()
        return is_carried

    def close_call(self, ended: Tape | None, may_be_differentiated: bool) -> None:
        """A call is over. Keep its ops if their backward pass may come in the next call."""
        self._follows_a_repair = False
        if ended is not None:
            events = ended.events if may_be_differentiated else []
            self._earlier_ops = [event for event in events if type(event) is tuple]

    def count_unrecorded(self, extent: Any, stats: StepStats | None) -> None:
        """Hand over a call that had no tape, so that it gets its number."""
        self._program.on_step(Step(_unrecorded, _nothing, "unseen", stats, extent=extent))

    def _hand_over(
        self,
        tape: Tape,
        extent: Any,
        is_clean: bool,
        error: BaseException | None = None,
        is_last: bool = False,
        rejected: RejectedCall | None = None,
        stats: StepStats | None = None,
    ) -> Any:
        """Give a tape to `check`, the prompt or `diff` as a `Step`. It gets a graph only if opened.

        For a `failed` extent, returns the outputs of the failed op once the user has repaired it.
        """
        objects, has_failed = self._observer.objects, extent == "failed"
        is_scaled, sessions = objects.is_scaled, list[Session]()

        def open_replay(**how: Any) -> Run:
            if not sessions:
                sessions.append(self._open(tape, objects, error, is_last, is_scaled, rejected))
            return sessions[0].start(**how)

        step = Step(
            open_replay,
            partial(_raise, error) if has_failed else _nothing,
            "clean" if is_clean else self._status_of_unclean(tape),
            stats,
            prefers_native=True,
            outlives_quit=self._program.options.module_class is not None and not has_failed,
            extent=extent,
            continues=self._follows_a_repair,
            has_error=error is not None,
            labels=lambda: {"rank": rank(), **self._labels()},
            write_back=lambda run: run.backend.write_back(run),  # type: ignore[attr-defined]
            after_finding=wait_for_the_others,
        )
        if isinstance(tape, ChecksumTape):
            has_updated = bool(objects.optimizers)
            step.call_checksums = TapeChecksums(tape, objects.variables, has_updated, error)
        try:
            return self._program.on_step(step)
        except SystemExit:
            # The program is being ended, and its clean-up may yet save the model.
            roll_back(tape, objects)
            raise

    def _status_of_unclean(self, tape: Tape) -> StepStatus:
        """`nonfinite` if the real results are sure to hold a fault, and otherwise `suspect`."""
        overflows = self._program.scaler_overflows
        if self._observer.objects.is_scaled or any(
            each.storage is not None and each.storage in overflows for each in tape.externals
        ):
            return "suspect"
        is_sure = tape.results.has_nan or tape.has_read_a_nan or not tape.strict_results.is_finite
        return "nonfinite" if is_sure else "suspect"

    def _open(
        self,
        tape: Tape,
        objects: CallObjects,
        error: BaseException | None,
        is_last: bool,
        is_scaled: bool,
        rejected: RejectedCall | None,
    ) -> Session:
        # Only a call that is looked into needs this, and it is slow to import.
        from stepper.importers.torch.tape.backend import RecordedBackend

        entries = (TapeEntry(*event) for event in reversed(self._earlier_ops))
        recording = TapeRecording(
            tape,
            find_names(objects, tape.leaves.values(), error),
            error,
            is_cut_short=is_last,
            is_scaled=is_scaled,
            earlier_ops={entry.number - 1: entry for entry in entries if entry.gradient_of is None},
            scaler_overflows=self._program.scaler_overflows,
            rejected_call=rejected,
        )
        return Session(RecordedBackend(recording))


def _nothing() -> None:
    return None


def _unrecorded(**how: Any) -> NoReturn:
    raise BadCallError("It was skipped, and so not recorded.")


def _raise(error: Any) -> NoReturn:
    raise error


# The other ranks of a distributed program

# A launcher ends every rank as soon as one ends. One that only received a NaN must not end before
# the rank that made it has found it, which can take long. The other way round matters less.
_WAIT_FOR_THE_ORIGIN, _WAIT_FOR_RECEIVERS = 300.0, 5.0
_REPORTED, _FOUND = "stepper/reported", "stepper/found"


def rank() -> int | None:
    """This process's rank, if it is one of several."""
    is_one = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        torch.distributed.get_rank() if is_one and torch.distributed.get_world_size() > 1 else None
    )


def wait_for_the_others(was_received: bool) -> None:
    """Having shown a finding, give the other ranks time to show theirs.

    `was_received` says that this rank's NaN came from another rank, through a collective.
    """
    if rank() is None:
        return
    # The store goes when the rank that serves it does, and then there is nothing to wait for.
    with suppress(RuntimeError):
        store, began = private.shared_store(), time.monotonic()
        store.add(_REPORTED, 1)
        store.add(_FOUND, int(not was_received))
        while store.add(_REPORTED, 0) < torch.distributed.get_world_size():
            if time.monotonic() - began > (
                _WAIT_FOR_RECEIVERS if store.add(_FOUND, 0) else _WAIT_FOR_THE_ORIGIN
            ):
                return
            time.sleep(0.05)
