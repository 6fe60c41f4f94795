"""Measures how far rounding can move a tensor, by running the model with its codes nudged."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.sides import share_of_memory, stand_in
from stepper.analysis.quantisation.codes import Codes
from stepper.analysis.quantisation.grids import nudged
from stepper.analysis.quantisation.noise import powers
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array

_COPIES = 4


class NudgedRuns:
    """Copies of a call that keep pace with it, each with all its codes a random step off.

    Rounding moves a value by 0.29 steps on average, so these are 11 dB noisier than it can explain.
    """

    def __init__(self, call: Run, codes: Codes) -> None:
        self._codes = codes
        self._random = np.random.default_rng(0)
        limit = share_of_memory(call) // _COPIES
        self._runs = [call.trial(muted=True, memory_limit=limit) for _ in range(_COPIES)]
        self._latest: dict[Tensor, list[Array]] = {}

    def advance(self, node: Node) -> None:
        """Run the node that the call has just run."""
        self._latest = {tensor: [] for tensor in node.outputs}
        for run in list(self._runs):
            try:
                run.root.advance([node], self._nudge)
            except OpError:
                # Noise can change a decision, and so make a node fail.
                self._runs.remove(run)

    def spread(self, tensor: Tensor, actual: Array) -> float:
        """The mean noise in the copies of an output of the latest node."""
        draws = [powers(actual, draw).noise for draw in self._latest.get(tensor, ())]
        return sum(draws) / len(draws) if draws else 0.0

    def share(self, values: Mapping[Tensor, Value]) -> None:
        """Have each copy go on from these values of the latest node's outputs."""
        for run in self._runs:
            for tensor, value in values.items():
                if tensor in self._latest:
                    run.root.substitute(tensor.node, tensor.slot, value)

    def _nudge(self, frame: Frame, node: Node) -> None:
        codes = self._codes
        for tensor in () if frame.path else node.outputs:
            if tensor not in codes.settled and (real := codes.real(frame, tensor)) is not None:
                self._latest[tensor].append(real)
            coded = codes.weights.get(tensor) or codes.written.get(tensor)
            if coded is not None:
                array = numbers(frame.context.backend.to_numpy(frame.value(tensor)))
                assert array is not None
                moved = nudged(array, coded.bits, self._random)
                frame.substitute(node, tensor.slot, stand_in(frame, tensor, moved))
