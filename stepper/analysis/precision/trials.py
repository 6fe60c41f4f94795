"""Tries a plan on one feed."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.precision.choices import Plan
from stepper.analysis.precision.judging import Expected, Outcome
from stepper.analysis.precision.simulation import Evaluation, Rounding, Simulation
from stepper.analysis.precision.survey import is_weight
from stepper.analysis.report import called
from stepper.analysis.tolerance import Limits, Signal, pieces_of
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import DType

#: A counter stops growing at 2,048 in float16, so a loop may never end. It gets this many times
#: the steps that it took in float32, and a few more.
_PATIENCE, _SPARE_STEPS = 4, 1000


class Reference(NamedTuple):
    """What the float32 model gives on one feed, and what that takes."""

    call: Run
    expected: dict[Tensor, Expected]
    values: list[Value]
    steps: int
    #: The bytes of all the values that it computes, outside bodies.
    size: int

    @classmethod
    def of(cls, call: Run, dtype: DType, limits: Limits, watch: Stop | None = None) -> Reference:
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
        expected = {t: Expected(t.name, Signal.of(t, value_of), dtype, limits) for t in outputs}
        values = [*map(value_of, outputs)]
        return cls(call, expected, values, steps, size)

    def judge(self, values: Sequence[Value]) -> Outcome:
        """How far the worst of these outputs, in numpy form, is off."""
        pairs = zip(self.expected.values(), values, strict=True)
        outcomes = [expected.judge(value) for expected, value in pairs]
        return worst_of(outcomes)._replace(noise=sum(outcome.noise for outcome in outcomes))

    def judge_run(self, run: Run) -> Outcome:
        """Take a run of the model in another form to its end, and judge its outputs."""
        left = _PATIENCE * self.steps + _SPARE_STEPS

        def is_endless(frame: Frame, node: Node) -> bool:
            nonlocal left
            left -= bool(frame.path)
            return left < 0

        try:
            if run.advance(is_endless):
                return Outcome(math.inf, failure="a loop does not end")
        except OpError as error:
            return Outcome(math.inf, failure=f"node {called(error.op)} fails: {error.reason}")
        return self.judge(_values(run, outputs_of(run)))


def worst_of(outcomes: Sequence[Outcome]) -> Outcome:
    """The outcome that is furthest off."""
    return max(outcomes, key=lambda outcome: outcome.excess)


def _values(run: Run, tensors: Sequence[Tensor]) -> list[Value]:
    values = (run.backend.to_numpy(run.root.value(tensor)) for tensor in tensors)
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in values]


def try_plan(simulation: Simulation, plan: Plan, reference: Reference) -> Outcome:
    """How far the outputs are off on one feed if just the nodes of the plan stay float32."""
    return Trials(simulation, reference, keep=False).outcome(plan)


class Trials:
    """Tries one plan after another on one feed."""

    def __init__(self, simulation: Simulation, reference: Reference, *, keep: bool) -> None:
        """With `keep` it holds every value, and runs only what follows from a change of plan."""
        self.reference = reference
        self.keep = keep
        self._simulation = simulation
        self._run: Run | None = None
        self._roundings: Mapping[Node, Rounding] = {}
        self._latest: dict[Node, Evaluation] | None = {} if keep else None
        self._outcomes: dict[Hashable, Outcome] = {}
        self._fused: dict[Hashable, Outcome] = {}
        #: A plan must hold in both. The one that last turned a plan down is tried first.
        self._ways = [Trials._with_all_rounded, Trials._with_only_weights_rounded]

    def outcome(self, plan: Plan, short: str | None = None) -> Outcome:
        """As `try_plan`. The node named `short` loses digits, but keeps float32's range."""
        key = self._simulation.choices.effect(plan), short
        if key not in self._outcomes:
            roundings = self._simulation.roundings_for(plan, short)
            outcome = self._ways[0](self, roundings)
            if outcome.excess <= 1:
                other = self._ways[1](self, roundings)
                outcome = worst_of([outcome, other])._replace(noise=outcome.noise + other.noise)
                if other.excess > 1:
                    self._ways.reverse()
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def _with_all_rounded(self, roundings: Mapping[Node, Rounding]) -> Outcome:
        return self.reference.judge_run(self._rewound(roundings))

    def _with_only_weights_rounded(self, roundings: Mapping[Node, Rounding]) -> Outcome:
        """As in a runtime that keeps float32 between nodes.

        Without this, a plan could pass because the nodes' errors happen to cancel the weights'.
        """
        simulation, reference = self._simulation, self.reference
        weights = {node: each for node, each in roundings.items() if is_weight(node)}
        for node, each in roundings.items():
            # A constant that is kept is still rounded for a narrow node that takes it.
            if taken := tuple(at for at in each.inputs if is_weight(node.inputs[at].node)):
                weights[node] = each._replace(inputs=taken, outputs=())
        if (key := frozenset(weights.items())) not in self._fused:
            simulation.roundings, simulation.latest = weights, None
            run = simulation.start(reference.call, [*reference.expected], keep=False)
            self._fused[key] = reference.judge_run(run)
        return self._fused[key]

    def _rewound(self, roundings: Mapping[Node, Rounding]) -> Run:
        simulation, run, before = self._simulation, self._run, self._roundings
        simulation.roundings, simulation.latest = roundings, self._latest
        if run is None:
            run = simulation.start(self.reference.call, [*self.reference.expected], self.keep)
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
