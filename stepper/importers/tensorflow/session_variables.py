"""Reads and writes a session's variables through ops that its graph has already."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stepper.errors import FailedPreconditionError
from stepper.graph import State, Value
from stepper.importers.tensorflow import kinds
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.kinds import Operation


class SessionVariables:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._readers: dict[State, Any] = {}
        self._writers: dict[State, Operation] = {}

    def add(self, state: State, variable: Operation) -> str:
        """Find the ops that read and assign a variable, or return why it cannot be stepped."""
        is_reference = variable.type in kinds.REFERENCE_VARIABLES
        readers = [variable] if is_reference else _free_uses(variable, {"ReadVariableOp"})
        writers = _free_uses(variable, kinds.ASSIGNMENTS)
        if not readers or not writers or kinds.is_opaque(readers[0].outputs[0]):
            return (
                f'Cannot step "{variable.name}" ({variable.type}): the graph has no plain read and '
                "assignment to save and restore its value with. Make it a tf.Variable of numbers."
            )
        self._readers[state] = readers[0].outputs[0]
        # If any assignment may change the shape, then restoring may have to.
        self._writers[state] = min(writers, key=lambda op: op.get_attr("validate_shape"))
        return ""

    def read(self, states: Sequence[State]) -> list[Value]:
        if not states:
            return []
        try:
            return run_in(self._session, [self._readers[state] for state in states])
        except FailedPreconditionError:
            return [None] if len(states) == 1 else [self.read([state])[0] for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        waiting = [(self._writers[state], value) for state, value in values.items()]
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
    return sorted(free, key=lambda op: op._id)
