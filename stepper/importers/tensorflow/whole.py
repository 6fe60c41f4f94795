"""Lets TensorFlow run a whole graph its own way, and leaves the program as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stepper.errors import StepperError
from stepper.runtime import Runtime


@contextmanager
def leaving_no_trace(runtime: Runtime) -> Iterator[None]:
    nodes = [node for graph in runtime.graph.with_bodies() for node in graph.nodes.values()]
    if lasting := next((node for node in nodes if node.fires_once), None):
        raise StepperError(
            f'A whole run would repeat "{lasting.name}" ({lasting.op}), which cannot be undone.'
        )
    states = list(dict.fromkeys(state for node in nodes for state in node.updates))
    before = zip(states, runtime.read(states), strict=True)
    try:
        yield
    finally:
        runtime.write({state: value for state, value in before if value is not None})
