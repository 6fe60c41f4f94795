"""Reads and writes a session's variables through ops that its graph has already."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from stepper.errors import FailedPreconditionError
from stepper.graph import State, Value
from stepper.importers.tensorflow import kinds, private
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.kinds import Operation
from stepper.importers.tensorflow.startup import without_native_log


class SessionVariables:
    """The op that reads, and the op that assigns, each of a session's variables."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.readers: dict[State, Any] = {}
        self.writers: dict[State, Operation] = {}
        self._initialized: set[State] = set()

    def add(self, state: State, variable: Operation) -> None:
        """Find the ops that read and assign a variable. A loaded graph may lack either."""
        is_reference = variable.type in kinds.REFERENCE_VARIABLES
        readers = [variable] if is_reference else _free_uses(variable, {"ReadVariableOp"})
        if readers and not kinds.is_opaque(readers[0].outputs[0]):
            self.readers[state] = readers[0].outputs[0]
        if writers := _free_uses(variable, kinds.ASSIGNMENTS):
            # If any assignment may change the shape, then restoring may have to.
            self.writers[state] = min(writers, key=lambda op: op.get_attr("validate_shape"))

    def read(self, states: Sequence[State]) -> list[Value]:
        """Each variable's value, or None if it is uninitialized."""
        if not states:
            return []
        # Only a failed read tells that a variable is uninitialized, and the session logs those.
        quiet = nullcontext if self._initialized.issuperset(states) else without_native_log
        try:
            with quiet():
                values = run_in(self._session, [self.readers[state] for state in states])
        except FailedPreconditionError:
            return [None] if len(states) == 1 else [self.read([state])[0] for state in states]
        self._initialized.update(states)
        return values

    def write(self, values: Mapping[State, Value]) -> None:
        """Assign these values, in as few runs of the session as can be."""
        waiting = [(self.writers[state], value) for state, value in values.items()]
        while waiting:
            # Variables that are initialized from one tensor cannot be fed in the same run.
            batch = {op.inputs[1].name: (op, value) for op, value in waiting}.values()
            feeds, targets = [(op.inputs[1], value) for op, value in batch], [op for op, _ in batch]
            run_in(self._session, (), feeds, targets)
            written = set(targets)
            waiting = [(op, value) for op, value in waiting if op not in written]


def _free_uses(variable: Operation, types: Collection[str]) -> list[Operation]:
    """The ops of these types that act on the variable and wait for nothing, oldest first."""
    uses = (op for op in variable.outputs[0].consumers() if op.type in types)
    free = (op for op in uses if op.inputs[0].op is variable and not op.control_inputs)
    return sorted(free, key=private.creation_rank)
