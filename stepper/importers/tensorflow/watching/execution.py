"""Runs a watched function in TensorFlow, and keeps all that a replay of the call would need."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from stepper.engine.effects import digest
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.concrete import loss_scale_of
from stepper.importers.tensorflow.functions import Site
from stepper.importers.tensorflow.kernels import read_resource
from stepper.importers.tensorflow.values import from_eager
from stepper.importers.tensorflow.watching.rewriting import Rewritten, with_original_names
from stepper.importers.tensorflow.watching.variables import Updated, run
from stepper.values.arrays import all_finite

# A test can keep TensorFlow from fusing two ops, and so change the last bit of a result. This many
# calls of a function are made both ways to find out.
_COMPARED_CALLS = 3
# Calls are rewound to be stepped or compared, which would lose another thread's update.
_updating = threading.RLock()


@dataclass
class Execution:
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


class WatchedFunction:
    """How to make the calls of one concrete function. Hold `lock` for the length of each."""

    def __init__(self, concrete: Any, inputs: Sequence[Any], *, screens: bool) -> None:
        self.name, self._screens = concrete.name, screens
        self._count = len(concrete.function_def.signature.output_arg)
        sees_guards = loss_scale_of(concrete) is not None
        self.copy = Rewritten(self.name.decode(), screens=screens, sees_guards=sees_guards)
        self.updated = Updated(concrete, inputs)
        #: Whether it is one of those that make variables, or save or restore them.
        self.only_sets_up = self.copy.saves_or_restores or (
            not self._count and bool(self.updated) and not any(self.updated.have_values(inputs))
        )
        # One with effects may wait for another thread's call.
        self.lock = _updating if self.updated and not self.copy.effects else threading.RLock()
        self.needs_lock = bool(self.updated or self.copy.effects)
        self._weights = [variable.handle for variable in concrete.variables if variable.trainable]
        self._to_compare = _COMPARED_CALLS if self.copy.has_tests and not self.copy.effects else 0
        self._copy_differs = self._is_ready = False

    def execute(self, inputs: Sequence[Any], *, is_skipped: bool = False) -> Execution:
        """Make one call. An error of TensorFlow's is kept, and not raised."""
        self._is_ready = self._is_ready or all(self.updated.have_values(inputs))
        keeps = self._is_ready and not is_skipped
        call = Execution(inputs, self.updated.read(inputs) if keeps else None)
        screens = self._screens and not is_skipped
        try:
            # An op's random stream is that of the function which it is in, so no other may run.
            if screens or self.copy.effects:
                self._run_copy(call)
            else:
                call.outputs = run(self.name, inputs, self._count)
            if screens and call.before is not None and (self._to_compare or self._copy_differs):
                self._run_original(call, call.before)
        except Exception as error:
            if isinstance(error, tf.errors.OpError):
                private.reword(error, with_original_names(error.message))
            call.error, call.is_clean = error, is_skipped
        finally:
            self._empty_logs(call)
        if screens and call.error is None:
            call.is_clean &= self.copy.is_screened and self.updated.are_finite(inputs)
            call.is_clean &= self._weights_are_finite()
        return call

    def _run_copy(self, call: Execution) -> None:
        more = sum(len(dtypes) for _, dtypes in self.copy.returned)
        results = deque(run(self.copy.name.encode(), call.inputs, self._count + 1 + more))
        call.outputs = [results.popleft() for _ in range(self._count)]
        call.is_clean = bool(results.popleft())
        for site, dtypes in self.copy.returned:
            call.effects[site] = [[results.popleft() for _ in dtypes]]

    def _run_original(self, call: Execution, before: Sequence[Any]) -> None:
        """Make the call again with the function itself, whose results the program then gets."""

        def again() -> bytes:
            self.updated.write(call.inputs, before)
            call.outputs = run(self.name, call.inputs, self._count)
            return b"" if self._copy_differs else self._digest(call)

        if self._copy_differs:
            again()
            return
        self._to_compare -= 1
        if self._digest(call) != (original := again()):
            # A function that does not even repeat itself has no bits to keep to.
            self._copy_differs, self._to_compare = again() == original, 0

    def _digest(self, call: Execution) -> bytes:
        return digest([*map(from_eager, [*call.outputs, *self.updated.read(call.inputs)])])

    def _empty_logs(self, call: Execution) -> None:
        for site, op, queue, dtypes in self.copy.logs:
            if count := int(tf.raw_ops.QueueSizeV2(handle=queue)):
                call.has_taken_data |= op.startswith("IteratorGetNext")
                call.effects[site] = [
                    tf.raw_ops.QueueDequeueV2(handle=queue, component_types=dtypes)[:-1]
                    for _ in range(count)
                ]

    def _weights_are_finite(self) -> bool:
        """An Inf in a weight matters even where it acts as a mask would. One look is enough."""
        weights, self._weights = self._weights, []
        held = ((handle, private.handle_data(handle).shape_and_type[0]) for handle in weights)
        return all(all_finite(read_resource(handle, each.dtype)) for handle, each in held)
