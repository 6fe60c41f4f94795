"""Cuts one thread of a running program into calls."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from stepper.importers.torch import private
from stepper.importers.torch.monitor import ranks
from stepper.importers.torch.monitor.observer import CallObjects, Observer
from stepper.importers.torch.monitor.outcome import RetainedValues, has_clean_outcome, update_bounds
from stepper.importers.torch.monitor.stats import StepMeter, TimeBudget
from stepper.importers.torch.monitor.tapes import Handover, WatchedProgram
from stepper.importers.torch.ops import OpFacts, given
from stepper.importers.torch.screen import Norms, Screen
from stepper.importers.torch.structures import ReturnValue, named_tensors
from stepper.importers.torch.tape.checksums import ChecksumTape, mark_returned
from stepper.importers.torch.tape.recording import rejected_call_in
from stepper.importers.torch.tape.tape import (
    Tape,
    is_cause,
)
from stepper.patches import replaced

# Outside a training step, a tape this long is checked and dropped, so that memory stays flat.
_MAX_EVENTS, _MAX_BYTES = 20_000, 256 << 20
# Any tape is, at this length: a step of several hundred micro-batches, say.
_MAX_EVENTS_IN_A_CALL = 400_000

T = TypeVar("T")


class Monitor(Observer):
    """A call ends with an optimizer's step, or with an outermost module that awaits no gradient."""

    def __init__(self, program: WatchedProgram) -> None:
        super().__init__(None)
        self._program = program
        self._class = program.interest.module_class
        self._is_in_class = self._is_in_one_call = False
        self._steps_open = self._steps_before = 0
        self._handover = Handover(program, self._labels)
        self._meter, self._budget = StepMeter(program.parts), TimeBudget()
        self._shown_error: Exception | None = None
        #: Whether a stretch of the program has been checked and dropped without being a call.
        self._has_pieces = False
        self.begin()

    def begin(self, carried: Tape | None = None) -> None:
        """Start on the next call, on a new tape unless the last call's is carried on."""
        is_wanted = get_worker_info() is None and not self._program.interest.skips_next()
        self.tape = (carried or self._new_tape()) if is_wanted else None
        self._meter.begin(
            is_wanted or (self._program.interest.is_stepped and self._budget.is_left())
        )
        self.objects = self.objects.continued() if carried else CallObjects()
        self._is_carried = carried is not None
        #: Whether a backward pass has run or is awaited, so that only a step can end the call.
        self._is_training = False
        self._has_class = self._class is None
        self._has_module = self._has_stepped = self._is_clean = False
        self.ignores_modules = False
        if is_wanted:
            self._steps_before = max(self._program.steps.values(), default=0)
        if is_wanted != self.is_on and private.running_gradient() is None:
            self.switch(is_wanted)

    def _new_tape(self) -> Tape:
        interest = self._program.interest
        checksums = interest.checksums
        tape = ChecksumTape(checksums == "ops") if checksums else Tape(interest.is_stepped)
        tape.max_events, tape.max_bytes = _MAX_EVENTS, _MAX_BYTES
        self._retained = RetainedValues(tape)
        return tape

    def begin_in_fork(self) -> None:
        """Drop the parent's call. Whether this is a data loader's worker shows only later."""
        self.calling.clear()
        self._steps_open = 0
        self._is_in_class = self._is_in_one_call = self._has_pieces = False
        self.begin()
        if self.tape is not None:
            self.tape.max_events = 0

    # Where calls end

    def discard_setup(self) -> None:
        if self._is_in_one_call or self.calling:
            return
        self._is_training = False
        if (tape := self.tape) is not None and tape.events:
            self._drop_piece(tape)
            tape.begins = None
            tape.release_savepoint()
        if self.tape is not tape:
            self.objects = CallObjects()

    def run_as_one_call(self, call: Callable[[], Any]) -> Any:
        if self._is_in_one_call or private.running_gradient() is not None:
            return call()
        with replaced(self, "_is_in_one_call", True):
            try:
                result = call()
            finally:
                self._steps_open = 0
        self._end("whole")
        return result

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        is_outermost = not self.calling if self._class is None else self._is_of_class(module)
        if not is_outermost or private.running_gradient() is not None or _is_traced():
            return self._call_in_step(call, module, args, kwargs)
        if self._is_clean:
            # The step that was not recorded has ended in an error, which the program has caught.
            self._steps_open = 0
            self._end("whole")
        if not self._is_in_one_call:
            self._before_module(module, (args, kwargs))
        self._is_in_class = self._has_class = True
        if self.calling:
            self.on_outermost(module, args, kwargs)
        # In a call that is only counted, the modules inside this one make no difference.
        self.ignores_modules = not self._meter.is_on
        try:
            result = self._call_in_step(call, module, args, kwargs)
        finally:
            self._is_in_class = self.ignores_modules = False
        if not (self._is_training or self._steps_open or self._is_in_one_call):
            self._after_module(module, (args, kwargs), result)
        return result

    def _call_in_step(self, call: Any, module: Module, args: Any, kwargs: Any) -> Any:
        if (tape := self.tape) is not None:
            if buffers := private.own_buffers(module):
                self.objects.note_bindings(buffers)
            # A module with no state, such as a transform of the data, may run between two steps.
            if tape.known_at_savepoint is None and (buffers or _has_weights(module)):
                tape.set_savepoint()
        return super().call_module(call, module, args, kwargs)

    def _is_of_class(self, module: Module) -> bool:
        return type(module).__name__ == self._class and not self._is_in_class

    def _before_module(self, module: Module, arguments: Any) -> None:
        if self._program.has_optimizer:
            if self._has_class or torch.is_grad_enabled():
                return
        elif id(module) in self.objects.outermost:
            # With no optimizer to say where a step ends, the model's next call does.
            if self._are_finite(arguments):
                self._end("whole")
            return
        if not (self._has_class or self._is_training):
            self.begin()

    def _after_module(self, module: Module, arguments: Any, result: Any) -> None:
        program = self._program
        if program.has_optimizer and type(result) is torch.Tensor and result.requires_grad:
            self._is_training = True
            return
        returned = ReturnValue(result, self.objects.took_part)
        outputs = returned.tensors()
        if program.has_optimizer and self._class is None and not _has_weights(module):
            # Between the steps of a training program, this is a transform of its data, or a loss.
            self._is_training = any(tensor.requires_grad for tensor in outputs)
            return
        self._has_module = True
        if _awaits_gradient(outputs):
            is_for_inference = not (
                program.has_optimizer or (module.training and self._class is None)
            )
            if not is_for_inference or any(
                t.requires_grad for _, t in named_tensors("", arguments)
            ):
                self._is_training = True
                if not program.has_optimizer:
                    self._mark_outputs(returned)
                return
        self._mark_outputs(returned)
        self._end("whole")

    def _mark_outputs(self, returned: ReturnValue) -> None:
        if self.tape is not None:
            with self.internal_ops():
                mark_returned(returned, self.tape, computed_only=True)

    def _are_finite(self, value: Any) -> bool:
        screen = Screen()
        with self.internal_ops():
            for _, tensor in named_tensors("", value) if self.tape is not None else ():
                screen.add(tensor)
            return screen.is_finite

    def differentiate(self, backward: Callable[[], Any], losses: Any) -> Any:
        if self.tape is not None and self.tape.begins is None:
            self.tape.begins = 0
        self._is_training = True
        result = super().differentiate(backward, losses)
        # An optimizer may take its step in a hook, as each gradient is ready.
        self._end_if_stepped()
        return result

    def after_backward(self, losses: Any) -> None:
        if self._meter.is_on and private.running_gradient() is None and not _is_traced():
            self._measure(self._meter.after_backward, losses, self.objects)

    def on_scale(self, scale: torch.Tensor) -> None:
        super().on_scale(scale)
        if self._meter.is_on:
            self._measure(self._meter.on_scale, scale)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        if self.tape is not None and not self._program.has_optimizer:
            # A module that has run was only tried out, and a checkpoint may yet be loaded.
            self.tape.release_savepoint()
            self.objects.bindings.clear()
        self._note_optimizer(optimizer)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._program.has_optimizer = True
        self._program.parts.add_optimizer(optimizer)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        super().before_step(optimizer, has_closure)
        if isinstance(self.tape, ChecksumTape):
            with self.internal_ops():
                self.tape.treat_as_external(optimizer)
        is_last = not (has_closure or self._steps_open or private.running_gradient() is not None)
        self._steps_open += 1
        if not self._meter.is_on:
            return
        weights = self._measure(self._meter.before_step, optimizer, has_closure, self.objects)
        tape = self.tape
        if is_last and tape is not None and not tape.is_verified and private.mode_count() == 1:
            with self.internal_ops():
                self._is_clean = self._can_skip_recording_update(tape, optimizer, weights)
            self.switch(not self._is_clean)
        if tape is not None and not self._is_clean:
            tape.set_savepoint()
            self.objects.note_bindings(optimizer.state, *optimizer.state.values())

    def _can_skip_recording_update(self, tape: Tape, optimizer: Optimizer, weights: Norms) -> bool:
        """Whether a call is sure to, with only this step to come. It takes one wait to tell."""
        if (bounds := update_bounds(optimizer, weights)) is None:
            return False
        return self._screen(tape, bounds.tensors) and bounds.hold and not self._must_carry(tape)

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps_open = max(self._steps_open - 1, 0)
        if not self._steps_open:
            self._count_step(optimizer)
            self._end_if_stepped()

    def step_scaled(
        self, step: Callable[[], Any], has_skipped: Callable[[], bool], optimizer: Optimizer
    ) -> Any:
        self.objects.optimizers[id(optimizer)] = optimizer
        self._steps_open += 1
        try:
            result = super().step_scaled(step, has_skipped, optimizer)
        finally:
            self._steps_open = 0
        self._count_step(optimizer)
        with self.internal_ops():
            is_skipped = has_skipped()
        # After a skip, other optimizers' gradients may overflow too. The scaler's update ends it.
        if not is_skipped:
            self._end_if_stepped()
        elif self._meter.is_on:
            self._meter.is_skipped = True
            self._measure(self._meter.measure_weights, optimizer)
        return result

    def before_rescale(self) -> None:
        self._end_if_stepped()

    def _count_step(self, optimizer: Optimizer) -> None:
        if not (steps := self._program.steps.get(optimizer, 0)):
            # It may have been made before torch was watched, or unpickled.
            self._note_optimizer(optimizer)
        self._program.steps[optimizer] = steps + 1
        self._is_training = self._has_stepped = True

    def _end_if_stepped(self) -> None:
        is_open = self._steps_open or self._is_in_one_call
        if self._has_stepped and not is_open and private.running_gradient() is None:
            self._end("whole")

    def on_compile(self) -> None:
        if not self._program.has_compiled:
            self._program.has_compiled = True
            self._program.interest.tell("torch.compile runs eagerly while stepper watches.")

    def on_long_tape(self) -> None:
        tape = self.tape
        assert tape is not None
        if get_worker_info() is not None:
            self.tape = None
        elif not tape.max_events:
            tape.max_events = _MAX_EVENTS
        elif len(tape.events) < _MAX_EVENTS_IN_A_CALL and self._is_in_a_call():
            tape.max_events, tape.max_bytes = (
                len(tape.events) + 1000,
                tape.held_bytes + _MAX_BYTES,
            )
        else:
            self._drop_piece(tape)

    def _is_in_a_call(self) -> bool:
        is_stepping = self._is_in_one_call or (self._is_training and self._program.has_optimizer)
        return is_stepping or bool(self.calling) or private.running_gradient() is not None

    def _drop_piece(self, tape: Tape) -> None:
        with self.internal_ops():
            is_clean = self._screen(tape)
            if (
                is_clean
                and len(tape.events) < _MAX_EVENTS_IN_A_CALL
                and self._retained.have_nonfinite()
            ):
                # It is no result yet, and only this tape can say where it came from.
                tape.max_events, tape.max_bytes = (
                    2 * len(tape.events),
                    2 * tape.held_bytes + _MAX_BYTES,
                )
                return
            if self._has_class and (self._program.interest.checksums or not is_clean):
                self._handover.recorded(tape, self.objects, "piece", None, is_clean)
        self.tape, self._has_pieces = self._new_tape(), True

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        if not (self._program.interest.stops_at_errors and self._has_class) or get_worker_info():
            raise error
        tape = self.tape
        assert tape is not None
        self._shown_error = error
        try:
            with self.internal_ops():
                outputs = self._handover.recorded(
                    tape, self.objects, "failed", error, is_clean=False
                )
        finally:
            self.tape, self._handover.continues = self._new_tape(), True
            self.tape.begins = 0
        if places := facts.written(args, kwargs):
            outputs = [given(place, args, kwargs) for place in places]
        count = len(private.schema_of(facts.op).returns)
        return tuple(outputs[:count]) if count > 1 else outputs[0] if count else None

    def finish(self, error: BaseException | None) -> None:
        """The thread has ended. Hand over what it has run since its last call."""
        is_call = self._is_training or self._has_module or bool(self.objects.outermost and error)
        has_ops = self._has_pieces or (self.tape is not None and self.tape.events)
        if (is_call or has_ops) and not is_cause(self._shown_error, error):
            # A thread that made no call, such as one that loads weights, takes no number.
            rest = "rest" if threading.current_thread() is threading.main_thread() else "piece"
            self._end("whole" if is_call else rest, error, is_last=True)
        self.tape = None

    # Handing over

    def _end(self, extent: Any, error: BaseException | None = None, is_last: bool = False) -> None:
        tape, self.tape, carried = self.tape, None, None
        if self._has_class and get_worker_info() is None:
            if tape is None:
                stats = self._measure(self._meter.read, self.objects) if self._meter.is_on else None
                self._handover.skipped(extent, stats)
            else:
                with self.internal_ops():
                    is_clean = self._is_clean or (
                        self._screen(tape) and not tape.has_failed_with(error)
                    )
                    # A NaN is the likelier cause of any error, and would be reported first.
                    rejected_call = rejected_call_in(error, tape) if is_clean else None
                    self._handover.recorded(
                        tape,
                        self.objects,
                        extent,
                        error,
                        is_clean and not rejected_call,
                        is_last,
                        rejected_call,
                        self._meter.read(self.objects),
                    )
                    if is_clean and not (is_last or self._is_clean) and self._must_carry(tape):
                        carried = tape
                        tape.carry_over()
                may_be_needed = len(self._program.steps) > 1 or self._steps_before == 0
                events = tape.events if may_be_needed else []
                self._handover.earlier_ops = [event for event in events if type(event) is tuple]
        self._handover.continues = False
        self.begin(carried)

    def _measure(self, gauge: Callable[..., T], *args: Any) -> T:
        began = time.perf_counter()
        with self.internal_ops():
            result = gauge(*args)
        if self.tape is None:
            self._budget.spend(time.perf_counter() - began)
        return result

    def _must_carry(self, tape: Tape) -> bool:
        """Whether a later call may meet a NaN that only this clean tape can account for."""
        return self._may_carry(tape) and self._retained.have_nonfinite()

    def _may_carry(self, tape: Tape) -> bool:
        is_long = len(tape.events) > _MAX_EVENTS or tape.held_bytes > _MAX_BYTES
        return not (tape.is_verified or self._class is not None or (is_long and self._is_carried))

    def _screen(self, tape: Tape, bounded: Sequence[torch.Tensor] = ()) -> bool:
        if self._may_carry(tape):
            self._retained.enqueue()
        return has_clean_outcome(tape, self.objects, self._program.seen_weights, bounded)

    def _labels(self) -> dict[str, Any]:
        labels: dict[str, Any] = {"rank": ranks.rank()}
        if self._program.has_optimizer and self._is_training:
            counts = [self._program.steps.get(each, 0) for each in self.objects.optimizers.values()]
            labels["optimizer_step"] = max(counts) if self._has_stepped else self._steps_before + 1
        elif self._steps_before:
            labels["after_optimizer_step"] = self._steps_before
        return labels


def _is_traced() -> bool:
    return private.is_transforming() or private.is_tracing()


def _has_weights(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def _awaits_gradient(outputs: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in outputs)
    # The forward of a custom function, as a reentrant checkpoint is, runs with autograd off.
    return not (private.has_forward_gradients() or torch.is_inference_mode_enabled())
