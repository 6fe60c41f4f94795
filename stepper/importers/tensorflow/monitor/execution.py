"""Runs a watched function in TensorFlow, and keeps all that a replay of the call would need."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.backend import loss_scale_of
from stepper.importers.tensorflow.functions import Site
from stepper.importers.tensorflow.kernels import read_resource
from stepper.importers.tensorflow.monitor.copies import (
    FunctionCopy,
    all_of,
    passes,
)
from stepper.importers.tensorflow.monitor.definitions import (
    FunctionEditor,
    RegisteredFunctions,
    run,
    with_original_names,
)
from stepper.importers.tensorflow.monitor.stats import StatsPlan
from stepper.importers.tensorflow.values import from_eager
from stepper.internal_errors import forward, is_for_the_program, is_from_a_signal
from stepper.interrupts import despite_interrupts
from stepper.training import StepStats
from stepper.values.arrays import all_finite
from stepper.values.checksums import digest

# A test can keep TensorFlow from fusing two ops, and so change the last bit of a result. This many
# calls of a function are made both ways to find out.
_COMPARED_CALLS = 3
# Calls are rewound to be stepped or compared, which would lose another thread's update.
_updating = threading.RLock()


@dataclass
class FinishedCall:
    """One call that has been made."""

    inputs: Sequence[Any]
    #: The values of the variables that it may update, unless it gave some their first.
    before: Sequence[Any] | None
    outputs: Sequence[Any] = ()
    error: BaseException | None = None
    #: The outputs of each effect, for each time that it fired.
    effects: dict[Site, Sequence[Sequence[Any]]] = field(default_factory=dict)
    is_clean: bool = True
    has_taken_data: bool = False
    stats: StepStats | None = None


class WatchedFunction:
    """Makes the calls of one concrete function. Hold `lock` for the length of each."""

    def __init__(self, concrete: Any, inputs: Sequence[Any], *, screens: bool) -> None:
        self.name, self._screens = concrete.name, screens
        self._count = len(concrete.function_def.signature.output_arg)
        sees_guards = loss_scale_of(concrete) is not None
        self.updated = UpdatedVariables(concrete, inputs)
        copy = partial(FunctionCopy, self.name.decode(), screens=screens, sees_guards=sees_guards)
        self.copy = copy(stats=StatsPlan(concrete, self.updated.positions(inputs)) or None)
        if self.copy.stats is not None and not self.copy.can_be_compared:
            # Nothing could show that measuring leaves the results as they are.
            self.copy = copy()
        #: Whether it is one of those that make variables, or save or restore them.
        self.only_sets_up = self.copy.saves_or_restores or (
            not self._count and bool(self.updated) and not any(self.updated.have_values(inputs))
        )
        # One with effects may wait for another thread's call.
        self.lock = _updating if self.updated and not self.copy.effects else threading.RLock()
        self.needs_lock = bool(self.updated or self.copy.effects)
        self._weights = [variable.handle for variable in concrete.variables if variable.trainable]
        self._may_differ = self.copy.has_tests and self.copy.can_be_compared
        self._to_compare = _COMPARED_CALLS if self._may_differ else 0
        self._copy_differs = self._is_ready = False

    def execute(self, inputs: Sequence[Any], *, is_skipped: bool = False) -> FinishedCall:
        """Make one call. An error of TensorFlow's is kept, and not raised."""
        self._is_ready = self._is_ready or all(self.updated.have_values(inputs))
        screens = self._screens and not is_skipped
        # The prompt screens nothing, but its `trend` has the calls that it skipped too.
        measures = not self._screens and self.copy.stats is not None
        keeps = self._is_ready and (measures or not is_skipped)
        call = FinishedCall(inputs, self.updated.read(inputs) if keeps else None)
        try:
            # An op's random stream is that of the function which it is in, so no other may run.
            if screens or measures or self.copy.effects:
                self._run_copy(call)
            else:
                call.outputs = forward(run, self.name, inputs, self._count)
        except Exception as error:
            if is_from_a_signal(error) or not is_for_the_program(error):
                raise
            if isinstance(error, tf.errors.OpError):
                private.reword(error, with_original_names(error.message))
            call.error, call.is_clean = error, is_skipped
        finally:
            self._empty_logs(call)
        can_repeat = (screens or measures) and call.before is not None and not self.copy.effects
        if can_repeat and call.error is not None and self._run_again(call, call.before or ()):
            raise RuntimeError("the function runs, but its screened copy fails") from call.error
        is_compared = self._to_compare or self._copy_differs
        if (screens or measures) and is_compared and call.error is None and call.before is not None:
            self._run_original(call, call.before)
        if screens and call.error is None:
            call.is_clean &= self.copy.is_screened and self.updated.are_finite(inputs)
            if call.before is not None and self._may_differ and not (call.is_clean or is_compared):
                # A test can keep TensorFlow from rewriting an op into one that makes no Inf.
                self._run_again(call, call.before)
            call.is_clean &= self._weights_are_finite()
        return call

    def _run_copy(self, call: FinishedCall) -> None:
        stats = self.copy.stats
        more = sum(len(dtypes) for _, dtypes in self.copy.returned) + (stats is not None)
        results = deque(forward(run, self.copy.name.encode(), call.inputs, self._count + 1 + more))
        call.outputs = [results.popleft() for _ in range(self._count)]
        call.is_clean = bool(results.popleft())
        for site, dtypes in self.copy.returned:
            call.effects[site] = [[results.popleft() for _ in dtypes]]
        if stats is not None and call.before is not None:
            call.stats = stats.read(results.popleft(), call.before)

    def _run_original(self, call: FinishedCall, before: Sequence[Any]) -> None:
        """Make the call again with no tests, and give the program the results of that."""
        if self._copy_differs:
            self._run_again(call, before)
            return
        self._to_compare -= 1
        tested = self._digest(call)
        self._run_again(call, before)
        if tested != (original := self._digest(call)):
            # A function that does not even repeat itself has no bits to keep to.
            self._run_again(call, before)
            self._copy_differs, self._to_compare = self._digest(call) == original, 0

    def _run_again(self, call: FinishedCall, before: Sequence[Any]) -> bool:
        """Make the call with no tests, from the same state. Returns whether that succeeds."""
        after = self.updated.read(call.inputs)
        try:
            self.updated.write(call.inputs, before)
            if not self.copy.effects:
                call.outputs = run(self.name, call.inputs, self._count)
            else:
                for site, fired in call.effects.items():
                    self.copy.logs[site].put_back(fired)
                name = self._without_effects.name.encode()
                call.outputs = run(name, call.inputs, self._count + 1)[:-1]
        except BaseException as error:
            # The first run stands, if this one was interrupted or its last bit led another way.
            self.updated.write(call.inputs, after)
            if not isinstance(error, tf.errors.OpError):
                raise
            return False
        finally:
            for log in self.copy.logs.values():
                log.take_all()
        return True

    @cached_property
    def _without_effects(self) -> FunctionCopy:
        return FunctionCopy(self.name.decode(), screens=False, recalls=self.copy.logs)

    def _digest(self, call: FinishedCall) -> bytes:
        return digest([*map(from_eager, [*call.outputs, *self.updated.read(call.inputs)])])

    def _empty_logs(self, call: FinishedCall) -> None:
        for site, log in self.copy.logs.items():
            if fired := log.take_all():
                call.effects[site] = fired
                call.has_taken_data |= log.op.startswith("IteratorGetNext")

    def _weights_are_finite(self) -> bool:
        """An Inf in a weight matters even where it acts as a mask would. One look is enough."""
        weights, self._weights = self._weights, []
        held = ((handle, private.handle_data(handle).shape_and_type[0]) for handle in weights)
        return all(all_finite(read_resource(handle, each.dtype)) for handle, each in held)


class UpdatedVariables:
    """The variables that a function may update: it reads their values, and puts them back.

    Each method takes a call's flat inputs, among which are the variables' handles.
    """

    def __init__(self, concrete: Any, inputs: Sequence[Any]) -> None:
        only_read = set(private.only_read(concrete.graph))
        self._places = [
            place
            for place, given in enumerate(inputs)
            if place not in only_read and is_variable(given)
        ]
        self._functions = RegisteredFunctions()
        held = (private.handle_data(inputs[place]).shape_and_type[0] for place in self._places)
        dtypes = [tf.as_dtype(each.dtype) for each in held]
        self._reader, self._screen = (self._define(dtypes, screens) for screens in (False, True))

    def _define(self, dtypes: Sequence[Any], screens: bool) -> bytes:
        function = FunctionEditor()
        function.proto.signature.name, function.proto.signature.is_stateful = "variables", True
        handles = [function.add_argument(tf.resource) for _ in dtypes]
        results = [
            function.add("ReadVariableOp", [handle], dtype=dtype)[0]
            for handle, dtype in zip(handles, dtypes, strict=True)
        ]
        if screens:
            floats = filter(function.is_float, results)
            results = [all_of(function, [passes(function, ref, "finite") for ref in floats])]
        for ref in results:
            function.add_result(ref)
        return self._functions.add(function).encode()

    def __bool__(self) -> bool:
        return bool(self._places)

    def _handles(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[place] for place in self._places]

    def positions(self, inputs: Sequence[Any]) -> dict[int, int]:
        """By the id of its handle, where each is among the values that `read` gives."""
        return {id(handle): position for position, handle in enumerate(self._handles(inputs))}

    def have_values(self, inputs: Sequence[Any]) -> list[bool]:
        """Whether each is initialized."""
        return [bool(tf.raw_ops.VarIsInitializedOp(resource=h)) for h in self._handles(inputs)]

    def read(self, inputs: Sequence[Any]) -> list[Any]:
        """Their values. TensorFlow copies one only when it goes on to update the variable."""
        return run(self._reader, self._handles(inputs), len(self._places)) if self else []

    def are_finite(self, inputs: Sequence[Any]) -> bool:
        """False also if a sum of their values overflows."""
        return not self or bool(run(self._screen, self._handles(inputs), 1)[0])

    def write(self, inputs: Sequence[Any], values: Sequence[Any]) -> None:
        """Give them all these values, wherever Ctrl-C lands."""
        despite_interrupts(partial(_assign, self._handles(inputs), values))


def _assign(handles: Sequence[Any], values: Sequence[Any]) -> None:
    for handle, value in zip(handles, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def is_variable(given: Any) -> bool:
    """Whether an eager tensor is a variable's handle, initialized or not."""
    return given.dtype == tf.resource and "tensorflow::Var" in str(given)
