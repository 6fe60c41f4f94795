"""What the backends of a session and of a function share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Node, Value
from stepper.importers.tensorflow.kinds import first_refusal, is_fired_once
from stepper.interrupts import despite_interrupts


class TensorFlowBackend(Backend):
    """Values are numpy's arrays, and variables live in TensorFlow."""

    # That takes an op which the user's graph does not have.
    can_uninitialize = False
    saved_as = "tensorflow"

    def check_steppable(self, closure: Closure) -> None:
        running = (node for node in closure.order if node not in closure.cut)
        if reason := first_refusal(running, closure.tensors):
            raise StepperError(reason)

    def effect_inputs(self, node: Node, arguments: Sequence[Value]) -> Sequence[Value]:
        return () if is_fired_once(node) else arguments

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Lets TensorFlow run the whole graph its own way, and then puts the variables back."""
        nodes = self.graph.all_nodes()
        if lasting := next(filter(is_fired_once, nodes), None):
            raise StepperError(
                f'A whole run would repeat "{lasting.name}" ({lasting.op}), which cannot be undone.'
            )
        states = list(dict.fromkeys(state for node in nodes for state in node.updates))
        values = zip(states, self.read(states), strict=True)
        before = {state: value for state, value in values if value is not None}
        try:
            yield
        finally:
            despite_interrupts(lambda: self.write(before))
