"""The monitor: finds where each call of a running program ends, and measures it, by hooks alone.

A *call* is what a report numbers: a training step, or one pass of inference. A training step ends
with `optimizer.step()`, so micro-batches that accumulate gradients are one call. A pass of
inference ends when the outermost module returns. Each call begins where the one before it ended.

The current call has a `CallState`, which says how far it has got, and a `WatchLevel`, which says
how much of it is kept.

    SETUP ------ an outermost module returns, and no backward pass is due -> FORWARD
    FORWARD ---- at once --------------------------------------------------> the call ends
    any state -- a backward pass runs, or a module's result awaits one ----> TRAINING
    TRAINING --- the program has no optimizer, and calls the model again --> the call ends
    any state -- an optimizer steps, or a loss scaler skips its step ------> STEPPED
    STEPPED ---- no step, backward pass or library's step is still open ---> the call ends

The next call then begins in SETUP. An error, or the end of the thread, ends a call in any state.

With `--module CLASS`, the modules of that class count as the outermost. A call is then *wanted*
only once it has run one, and any other is dropped with no number. Without it, all are wanted.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from stepper.importers.torch import private
from stepper.importers.torch.monitor.observer import CallObjects, Observer
from stepper.importers.torch.monitor.stats import StepMeter, TimeBudget
from stepper.importers.torch.monitor.tapes import TapeKeeper, WatchedProgram
from stepper.importers.torch.ops import OpFacts
from stepper.importers.torch.screen import Screen
from stepper.importers.torch.structures import ReturnValue, named_tensors
from stepper.importers.torch.tape.checksums import ChecksumTape
from stepper.importers.torch.tape.tape import Tape, is_cause
from stepper.patches import replaced

T = TypeVar("T")


class CallState(IntEnum):
    """How far the current call has got. The states follow each other in this order."""

    #: Nothing has run yet but the making of weights or data, or a module that has not returned.
    SETUP = auto()
    #: An outermost module has returned from a pass of inference, and the call is ending.
    FORWARD = auto()
    #: A backward pass has run or is awaited, so a module's return no longer ends the call.
    TRAINING = auto()
    #: An optimizer has stepped, or a loss scaler has skipped its step.
    STEPPED = auto()


class WatchLevel(IntEnum):
    """How much is kept of the current call. Each level includes those before it."""

    #: It only gets its number.
    COUNTED = auto()
    #: Its loss and its norms go into the history. No dispatch mode is on.
    MEASURED = auto()
    #: Its ops go on a tape.
    RECORDED = auto()
    #: It was recorded up to its optimizer's step, which cannot overflow and so runs unrecorded.
    PROVEN_CLEAN = auto()


class Monitor(Observer):
    """Cuts one thread of a watched program into calls, and hands each over as a `Step`."""

    def __init__(self, program: WatchedProgram) -> None:
        super().__init__(None)
        self._program = program
        #: The name given to `--module`. Only calls that run a module of that class are wanted.
        self._module_class = program.options.module_class
        self._tapes = TapeKeeper(program, self, self._labels)
        self._meter, self._budget = StepMeter(program.groups), TimeBudget()
        #: How many calls of `optimizer.step` are running, since one optimizer can wrap another.
        self._open_steps = 0
        #: Whether a library's step, such as Keras's, is running. No call ends within either kind.
        self._is_in_library_step = False
        #: How many optimizer steps came before the last call that was recorded.
        self._steps_before = 0
        self._begin()

    # Beginning and ending a call

    def _begin(self, carried: Tape | None = None) -> None:
        """Start on the next call. `carried` is the last call's tape, if it is to go on."""
        self._state, self._level = CallState.SETUP, self._choose_level()
        self._is_wanted, self.ignores_modules = self._module_class is None, False
        self.objects = self.objects.continued() if carried else CallObjects()
        self._meter.begin(self._level >= WatchLevel.MEASURED)
        if is_recorded := self._level is WatchLevel.RECORDED:
            self._tapes.start(carried)
            self._steps_before = max(self._program.steps.values(), default=0)
        else:
            self.mode.tape = None
        if is_recorded != self.mode.is_on and private.running_grad_fn() is None:
            self.mode.switch(is_recorded)

    def _choose_level(self) -> WatchLevel:
        options = self._program.options
        if get_worker_info() is None and not options.skips_next():
            return WatchLevel.RECORDED
        has_time = options.is_stepped and self._budget.is_left()
        return WatchLevel.MEASURED if has_time else WatchLevel.COUNTED

    def _reach(self, state: CallState) -> None:
        """Move the call on to a state, unless it is past that already."""
        self._state = max(self._state, state)

    def _end_if_stepped(self) -> None:
        is_open = self._open_steps or self._is_in_library_step
        if self._state is CallState.STEPPED and not is_open and private.running_grad_fn() is None:
            self._end()

    def _end(
        self, extent: str = "whole", error: BaseException | None = None, is_last: bool = False
    ) -> None:
        """Hand the call over, if it is wanted, and begin the next.

        `extent` becomes `Step.extent`. `is_last` says that the thread has ended.
        """
        tape, self.mode.tape, is_carried = self.tape, None, False
        if not self._is_wanted or get_worker_info() is not None:
            tape = None
        elif tape is None:
            self._tapes.count_unrecorded(extent, self._measure(self._meter.read, self.objects))
        else:
            is_carried = self._tapes.end(
                tape,
                extent,
                partial(self._meter.read, self.objects),
                error,
                is_proven_clean=self._level is WatchLevel.PROVEN_CLEAN,
                is_last=is_last,
            )
        # With two optimizers, as in a GAN, one call's backward pass runs through another's ops.
        # Until the first step is over, there is no telling how many the program has.
        self._tapes.close_call(tape, len(self._program.steps) > 1 or self._steps_before == 0)
        self._begin(tape if is_carried else None)

    def finish(self, error: BaseException | None) -> None:
        """The thread has ended. Hand over what it has run since its last call."""
        is_call = self._state > CallState.SETUP or bool(self.objects.outermost and error)
        has_ops = self._tapes.has_pieces or (self.tape is not None and self.tape.events)
        if (is_call or has_ops) and not is_cause(self._tapes.shown_error, error):
            # A thread that made no call, such as one that loads weights, takes no number.
            rest = "rest" if threading.current_thread() is threading.main_thread() else "piece"
            self._end("whole" if is_call else rest, error, is_last=True)
        self.mode.tape = None

    def begin_in_fork(self) -> None:
        """This process has just been forked. Drop the call that its parent was in."""
        self.calling.clear()
        self._open_steps, self._is_in_library_step = 0, False
        self._begin()
        self._tapes.start_in_fork()

    def _measure(self, measure: Callable[..., T], *args: Any) -> T | None:
        """Call one of the meter's methods, unless this call is only counted."""
        if self._level is WatchLevel.COUNTED:
            return None
        began = time.perf_counter()
        with self.internal_ops():
            result = measure(*args)
        if self.mode.tape is None:
            self._budget.spend(time.perf_counter() - began)
        return result

    def _labels(self) -> dict[str, Any]:
        """The fields of a report that place this call among the optimizer's steps."""
        if not (self._program.has_optimizer and self._state >= CallState.TRAINING):
            return {"after_optimizer_step": self._steps_before} if self._steps_before else {}
        if self._state is CallState.TRAINING:
            return {"optimizer_step": self._steps_before + 1}
        counts = [self._program.steps.get(each, 0) for each in self.objects.optimizers.values()]
        return {"optimizer_step": max(counts)}

    # A library that has steps of its own, as Keras has

    def discard_setup(self) -> None:
        if self._is_in_library_step or self.calling:
            return
        self._state = CallState.SETUP
        if (tape := self.tape) is not None and tape.events:
            self._tapes.drop_piece(tape, self._is_wanted)
            tape.setup_end = None
            tape.release_savepoint()
        if self.tape is not tape:
            self.objects = CallObjects()

    def run_as_one_call(self, call: Callable[[], Any]) -> Any:
        if self._is_in_library_step or private.running_grad_fn() is not None:
            return call()
        with replaced(self, "_is_in_library_step", True):
            try:
                result = call()
            finally:
                self._open_steps = 0
        self._end()
        return result

    # The forward pass

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        is_outermost = (
            not self.calling if self._module_class is None else self._is_first_of_class(module)
        )
        if not is_outermost or private.running_grad_fn() is not None or _is_traced():
            return self._run_module(call, module, args, kwargs)
        if self._level is WatchLevel.PROVEN_CLEAN:
            # The step that was not recorded has ended in an error, which the program has caught.
            self._open_steps = 0
            self._end()
        if not self._is_in_library_step:
            self._before_outermost(module, (args, kwargs))
        self._is_wanted = True
        if self.calling:
            self.on_outermost(module, args, kwargs)
        self.ignores_modules = self._level is WatchLevel.COUNTED
        try:
            result = self._run_module(call, module, args, kwargs)
        finally:
            self.ignores_modules = False
        if self._state < CallState.TRAINING and not (self._open_steps or self._is_in_library_step):
            self._after_outermost(module, (args, kwargs), result)
        return result

    def _is_first_of_class(self, module: Module) -> bool:
        """Whether a module is of the class that `--module` names, and inside no other such."""
        return type(module).__name__ == self._module_class and all(
            type(outer).__name__ != self._module_class for outer in self.calling
        )

    def _run_module(self, call: Any, module: Module, args: Any, kwargs: Any) -> Any:
        """Call a module, having kept what a rollback of this call would need."""
        if (tape := self.mode.tape) is not None:
            if buffers := private.own_buffers(module):
                self.objects.note_bindings(buffers)
            # A module with no state, such as a transform of the data, may run between two steps.
            if tape.known_at_savepoint is None and (buffers or _has_weights(module)):
                tape.set_savepoint()
        return super().call_module(call, module, args, kwargs)

    def _before_outermost(self, module: Module, arguments: Any) -> None:
        """An outermost module is about to run. Decide whether a new call starts here.

        With no optimizer to end a call, the second run of one module does. With `--module`, the
        ops that came before the module are dropped, unless they may be part of a training step.
        """
        if self._program.has_optimizer:
            if self._is_wanted or torch.is_grad_enabled():
                return
        elif id(module) in self.objects.outermost:
            # If its arguments have a NaN, the call goes on, since its tape shows the origin.
            if self._are_finite(arguments):
                self._end()
            return
        if not self._is_wanted and self._state < CallState.TRAINING:
            self._begin()

    def _are_finite(self, value: Any) -> bool:
        with self.internal_ops():
            return self.tape is None or Screen.of(t for _, t in named_tensors("", value)).is_finite

    def _after_outermost(self, module: Module, arguments: Any, result: Any) -> None:
        """An outermost module has returned. End the call, unless a backward pass is to follow."""
        has_optimizer = self._program.has_optimizer
        # The usual training step, settled without a search of the result for its tensors.
        if has_optimizer and type(result) is torch.Tensor and result.requires_grad:
            self._reach(CallState.TRAINING)
            return
        returned = ReturnValue(result, self.objects.took_part)
        outputs = returned.tensors()
        if has_optimizer and self._module_class is None and not _has_weights(module):
            # Between the steps of a training program, this is a transform of its data, or a loss.
            if any(tensor.requires_grad for tensor in outputs):
                self._reach(CallState.TRAINING)
            return
        trains = _awaits_gradient(outputs) and (
            has_optimizer
            or (module.training and self._module_class is None)
            or any(tensor.requires_grad for _, tensor in named_tensors("", arguments))
        )
        self._reach(CallState.TRAINING if trains else CallState.FORWARD)
        if not (trains and has_optimizer):
            self.mark_returned(returned, computed_only=True)
        if not trains:
            self._end()

    # The backward pass

    def differentiate(self, backward: Callable[[], Any], losses: Any) -> Any:
        # If no module has run, the forward pass was plain ops, so none of them was setup.
        if (tape := self.tape) is not None and tape.setup_end is None:
            tape.setup_end = 0
        self._reach(CallState.TRAINING)
        result = super().differentiate(backward, losses)
        # An optimizer may take its step in a hook, as each gradient is ready.
        self._end_if_stepped()
        return result

    def after_backward(self, losses: Any) -> None:
        if private.running_grad_fn() is None and not _is_traced():
            self._measure(self._meter.after_backward, losses, self.objects)

    def on_scale(self, scale: torch.Tensor) -> None:
        super().on_scale(scale)
        self._measure(self._meter.on_scale, scale)

    # The update

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        if self.tape is not None and not self._program.has_optimizer:
            # Training has not begun, so a rollback must keep all so far, and a checkpoint that is
            # loaded next. The next module to run sets a new savepoint.
            self.tape.release_savepoint()
            self.objects.bindings.clear()
        self._program.add_optimizer(optimizer)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        super().before_step(optimizer, has_closure)
        if isinstance(tape := self.tape, ChecksumTape):
            with self.internal_ops():
                tape.treat_as_external(optimizer.state)
        ends_call = not (has_closure or self._open_steps or private.running_grad_fn() is not None)
        self._open_steps += 1
        weights = self._measure(self._meter.before_step, optimizer, has_closure, self.objects)
        if weights is None or tape is None or self._level is WatchLevel.PROVEN_CLEAN:
            return
        if ends_call and self._tapes.can_skip_recording_update(tape, optimizer, weights):
            self._level = WatchLevel.PROVEN_CLEAN
            self.mode.switch(False)
        else:
            tape.set_savepoint()
            self.objects.note_bindings(optimizer.state, *optimizer.state.values())

    def after_step(self, optimizer: Optimizer) -> None:
        self._open_steps = max(self._open_steps - 1, 0)
        if not self._open_steps:
            self._count_step(optimizer)
            self._end_if_stepped()

    def step_scaled(
        self, step: Callable[[], Any], has_skipped: Callable[[], bool], optimizer: Optimizer
    ) -> Any:
        self.objects.optimizers[id(optimizer)] = optimizer
        self._open_steps += 1
        try:
            result = super().step_scaled(step, has_skipped, optimizer)
        finally:
            self._open_steps = 0
        self._count_step(optimizer)
        with self.internal_ops():
            is_skipped = has_skipped()
        if is_skipped:
            # Other optimizers' gradients may overflow too, so the scaler's update ends the call.
            self._measure(self._meter.on_skip, optimizer)
        else:
            self._end_if_stepped()
        return result

    def before_rescale(self) -> None:
        self._end_if_stepped()

    def _count_step(self, optimizer: Optimizer) -> None:
        if not (steps := self._program.steps.get(optimizer, 0)):
            # It may have been made before torch was watched, or unpickled.
            self._program.add_optimizer(optimizer)
        self._program.steps[optimizer] = steps + 1
        self._reach(CallState.STEPPED)

    def on_compile(self) -> None:
        if not self._program.has_compiled:
            self._program.has_compiled = True
            self._program.options.tell("torch.compile runs eagerly while stepper watches.")

    # What the dispatch mode reports

    def on_long_tape(self) -> None:
        assert self.tape is not None
        if get_worker_info() is not None:
            # A data loader's worker is not recorded. See `TapeKeeper.start_in_fork`.
            self.mode.tape = None
            return
        awaits_step = self._state >= CallState.TRAINING and self._program.has_optimizer
        is_in_a_pass = bool(self.calling) or private.running_grad_fn() is not None
        is_in_a_call = awaits_step or is_in_a_pass or self._is_in_library_step
        self._tapes.shorten(self.tape, is_in_a_call=is_in_a_call, is_wanted=self._is_wanted)

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        if not (self._program.options.stops_at_errors and self._is_wanted) or get_worker_info():
            raise error
        assert self.tape is not None
        # If the user repairs the op at the prompt, the program goes on with the replay's outputs.
        repaired = self._tapes.end_at_failure(self.tape, error)
        outputs = facts.written_arguments(args, kwargs) or repaired
        count = len(private.schema_of(facts.op).returns)
        return tuple(outputs[:count]) if count > 1 else outputs[0] if count else None


def _is_traced() -> bool:
    """Whether `torch.func` or `torch.jit.trace` is running, under which no call ends."""
    return private.is_transforming() or private.is_tracing()


def _has_weights(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def _awaits_gradient(outputs: Sequence[torch.Tensor]) -> bool:
    """Whether a backward pass could yet run through the module that returned these."""
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in outputs)
    # The forward of a custom function, as a reentrant checkpoint is, runs with autograd off.
    return not (private.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
