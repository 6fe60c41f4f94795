"""Tries a plan on one feed, and measures how far the outputs are from the float32 ones."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.judge import gap_from
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.precision.plans import Plan
from stepper.analysis.precision.ranges import is_weight
from stepper.analysis.precision.simulation import KernelCall, Rounding, Simulation
from stepper.analysis.report import Gap, called
from stepper.analysis.tolerance import (
    SHARE_OF_SCALE,
    TAIL_SHARE,
    TAIL_SIZE,
    Limits,
    Signal,
    Tolerance,
    compare,
    pieces_of,
    scale_of,
)
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array, DType


class Deviation(NamedTuple):
    """How far a run's outputs are from the float32 ones."""

    #: The error as a multiple of what is allowed, so 1 or less is agreement.
    excess: float
    #: The mean square of all the errors in that unit, which is steadier than the largest.
    noise: float = math.inf
    #: The worst element, or else why the run gave no outputs.
    gap: Gap | None = None
    failure: str | None = None


class Float32Output:
    """An output's float32 value, and how far each of its elements may be from that."""

    def __init__(self, name: str, signal: Signal, dtype: DType, limits: Limits) -> None:
        self._name = name
        self._signal = signal
        self._has_tail = limits == Limits()
        rtol, atol = max(Tolerance.of_dtype(dtype), Tolerance.of([signal.expected]))
        if signal.floats is not None and (scale := scale_of(signal.floats)):
            atol = min(atol, SHARE_OF_SCALE * scale)
        self._tolerance = limits.over(Tolerance(rtol, atol))

    def judge(self, actual: Value) -> Deviation:
        """How far another value of the output is off."""
        expected, floats = self._signal.expected, self._signal.like(actual)
        if floats is None:
            difference = compare(expected, actual, self._tolerance)
            noise = difference.excess**2
        else:
            # Digits that are lost to an offset are not allowed for, since float32 would keep them.
            errors = self._signal.errors(floats, self._tolerance)
            excess = errors.excess.reshape(-1)
            with np.errstate(all="ignore"):
                noise = float(np.mean(np.square(excess), dtype=np.float64))
            difference = errors.difference()._replace(excess=self._but_for_the_tail(excess))
        gap = gap_from(self._name, expected, actual, difference) if difference.excess else None
        return Deviation(difference.excess, noise, gap)

    def _but_for_the_tail(self, excess: Array) -> float:
        """The largest error, with more room for the few elements that are furthest off."""
        last = excess.size - 1 - int(TAIL_SHARE * excess.size * self._has_tail)
        return max(float(np.partition(excess, last)[last]), float(excess.max()) / TAIL_SIZE)


#: A counter stops growing at 2,048 in float16, so a loop may never end. It gets this many times
#: the steps that it took in float32, and a few more.
_PATIENCE, _SPARE_STEPS = 4, 1000


class Baseline(NamedTuple):
    """The float32 model's outputs on one feed, and how many steps and bytes that run took."""

    call: Run
    expected: dict[Tensor, Float32Output]
    values: list[Value]
    steps: int
    #: The bytes of all the values that it computes, outside bodies.
    size: int

    @classmethod
    def of(cls, call: Run, dtype: DType, limits: Limits, watch: Stop | None = None) -> Baseline:
        """Run a call as it is. Nothing of the user's changes."""
        steps = size = 0

        def count(frame: Frame, node: Node) -> None:
            nonlocal steps, size
            steps += 1
            if not (frame.path or is_weight(node)):
                size += sum(map(frame.size_of, node.outputs))

        outputs = outputs_of(call)
        targets = [*outputs, *(piece for output in outputs for piece in pieces_of(output))]
        run = with_feeds(call, {}, targets).trial(muted=True)
        run.advance(in_turn(count, watch))
        value_of = dict(zip(targets, _values(run, targets), strict=True)).__getitem__
        expected = {
            t: Float32Output(t.name, Signal.of(t, value_of), dtype, limits) for t in outputs
        }
        values = [*map(value_of, outputs)]
        return cls(call, expected, values, steps, size)

    def judge(self, values: Sequence[Value]) -> Deviation:
        """How far the worst of these outputs, in numpy form, is off."""
        pairs = zip(self.expected.values(), values, strict=True)
        deviations = [expected.judge(value) for expected, value in pairs]
        return worst_of(deviations)._replace(noise=sum(deviation.noise for deviation in deviations))

    def judge_run(self, run: Run) -> Deviation:
        """Take a run of the model in another form to its end, and judge its outputs."""
        left = _PATIENCE * self.steps + _SPARE_STEPS

        def is_endless(frame: Frame, node: Node) -> bool:
            nonlocal left
            left -= bool(frame.path)
            return left < 0

        try:
            if run.advance(is_endless):
                return Deviation(math.inf, failure="a loop does not end")
        except OpError as error:
            return Deviation(math.inf, failure=f"node {called(error.op)} fails: {error.reason}")
        return self.judge(_values(run, outputs_of(run)))


def worst_of(deviations: Sequence[Deviation]) -> Deviation:
    """The deviation that is furthest beyond its tolerance."""
    return max(deviations, key=lambda deviation: deviation.excess)


def _values(run: Run, tensors: Sequence[Tensor]) -> list[Value]:
    values = (run.backend.to_numpy(run.root.value(tensor)) for tensor in tensors)
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in values]


def try_plan(simulation: Simulation, plan: Plan, baseline: Baseline) -> Deviation:
    """How far the outputs are off on one feed if just the nodes of the plan stay float32."""
    return PlanTrials(simulation, baseline, keep=False).deviation(plan)


class PlanTrials:
    """Tries one plan after another on one feed."""

    def __init__(self, simulation: Simulation, baseline: Baseline, *, keep: bool) -> None:
        """With `keep` it holds every value, and runs only what follows from a change of plan."""
        self.baseline = baseline
        self.keep = keep
        self._simulation = simulation
        self._run: Run | None = None
        self._roundings: Mapping[Node, Rounding] = {}
        self._latest: dict[Node, KernelCall] | None = {} if keep else None
        self._deviations: dict[Hashable, Deviation] = {}
        self._fused: dict[Hashable, Deviation] = {}
        #: A plan must hold in both kinds of runtime. The last to turn one down is tried first.
        self._ways = [PlanTrials._with_all_rounded, PlanTrials._with_only_weights_rounded]

    def deviation(self, plan: Plan, short: str | None = None) -> Deviation:
        """As `try_plan`. The node named `short` loses digits, but keeps float32's range."""
        key = self._simulation.choices.effect(plan), short
        if key not in self._deviations:
            roundings = self._simulation.roundings_for(plan, short)
            deviation = self._ways[0](self, roundings)
            if deviation.excess <= 1:
                other = self._ways[1](self, roundings)
                deviation = worst_of([deviation, other])._replace(
                    noise=deviation.noise + other.noise
                )
                if other.excess > 1:
                    self._ways.reverse()
            self._deviations[key] = deviation
        return self._deviations[key]

    def _with_all_rounded(self, roundings: Mapping[Node, Rounding]) -> Deviation:
        return self.baseline.judge_run(self._rewound(roundings))

    def _with_only_weights_rounded(self, roundings: Mapping[Node, Rounding]) -> Deviation:
        """The deviation in a runtime that rounds the weights, and keeps float32 between nodes.

        Without this, a plan could pass because the nodes' errors happen to cancel the weights'.
        """
        simulation, baseline = self._simulation, self.baseline
        weights = {node: each for node, each in roundings.items() if is_weight(node)}
        for node, each in roundings.items():
            # A constant that is kept is still rounded for a narrow node that takes it.
            if taken := tuple(at for at in each.inputs if is_weight(node.inputs[at].node)):
                weights[node] = each._replace(inputs=taken, outputs=())
        if (key := frozenset(weights.items())) not in self._fused:
            simulation.roundings, simulation.latest = weights, None
            run = simulation.start(baseline.call, [*baseline.expected], keep=False)
            self._fused[key] = baseline.judge_run(run)
        return self._fused[key]

    def _rewound(self, roundings: Mapping[Node, Rounding]) -> Run:
        """A run with these roundings, in which only what they change has to be computed again."""
        simulation, run, before = self._simulation, self._run, self._roundings
        simulation.roundings, simulation.latest = roundings, self._latest
        if run is None:
            run = simulation.start(self.baseline.call, [*self.baseline.expected], self.keep)
        else:
            changed = {node for node, _ in roundings.items() ^ before.items()}
            owners = (
                owner for node in changed for owner in simulation.choices.owners.get(node, ())
            )
            copies = (simulation.nodes[node] for node in (*changed, *owners))
            run.root.invalidate(filter(run.closure.position.__contains__, copies))
        if self.keep:
            self._run, self._roundings = run, roundings
        return run
