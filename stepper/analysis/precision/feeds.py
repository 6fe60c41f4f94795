"""Runs a search's work on many feeds, with only a few of them in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.precision.plans import Choices, Plan
from stepper.analysis.precision.ranges import NodeRanges, Ranges
from stepper.analysis.precision.simulation import Simulation
from stepper.analysis.precision.trials import Baseline, Deviation, try_plan
from stepper.analysis.report import called
from stepper.analysis.tolerance import Limits
from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Graph, Node, Role
from stepper.text import counted
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import DType, is_float, widened

T = TypeVar("T")
#: Takes a call, and a dict that lasts from feed to feed. It and its result must survive pickle.
#: In a worker, the dict has a folder for scratch files under `Path`.
FeedWork: TypeAlias = Callable[[Run, dict[Any, Any]], T]


class Calls:
    """The calls that a plan must hold for. A subclass may have other processes work on them."""

    def __init__(self, starts: Mapping[str, Callable[[], Run]]) -> None:
        #: By name, what reads a feed and starts its call. One that is not of a set has no name.
        self.starts = starts
        self.kept: dict[Any, Any] = {}

    def results(self, work: FeedWork[T], names: Sequence[str]) -> Iterator[T | StepperError]:
        """What the work gives for each feed in turn, or why that could not be read."""
        for name in names:
            try:
                call = self.starts[name]()
            except StepperError as error:
                yield error
            else:
                yield work(call, self.kept)


@dataclass
class Progress:
    """What the search is doing. Another thread may show it."""

    task: str = ""
    done: int = 0
    of: int = 0

    def begin(self, task: str, of: int = 0) -> None:
        """Count from 0 again."""
        self.task, self.done, self.of = task, 0, of

    def __str__(self) -> str:
        count = f"{self.done:,} of {counted(self.of, 'feed')}" if self.of else ""
        return self.task and f"{self.task}: {count or counted(self.done, 'trial')}"


class Feeds:
    """The feeds of one search: which are of use, and what the float32 model does on them."""

    def __init__(self, calls: Calls, dtype: DType, limits: Limits, progress: Progress) -> None:
        self.ranges = Ranges(dtype)
        self.usable: list[str] = []
        #: The feeds on which the float32 model is wrong itself, and those that were of no use.
        self.failures: dict[str, Float32Failure] = {}
        self.unread: dict[str, str] = {}
        #: The baselines that stay in memory: those of the feeds that the search runs on.
        self.held: dict[str, Baseline] = {}
        self.calls = calls
        self.limits = limits
        self._progress = progress

    def look_at_all(self, graph: Graph) -> None:
        """Run the float32 model on every feed, and set aside those on which it is itself wrong."""
        self._progress.begin("Running in float32", len(names := [*self.calls.starts]))
        results = self.calls.results(partial(_look_at, self.ranges.dtype, self.limits), names)
        for name, result in zip(names, results, strict=True):
            seen, reason = ([], str(result)) if isinstance(result, StepperError) else result
            self.ranges.merge(seen, graph)
            if isinstance(reason, Float32Failure):
                self.failures[name] = reason
            elif reason:
                self.unread[name] = reason
            else:
                self.usable.append(name)
            self._progress.done += 1
        for name in self.usable[:1]:
            # Unless another process ran it, it is still here.
            self.held[name] = self.calls.kept.pop(Baseline, None) or self.baseline(name)

    def baseline(self, name: str) -> Baseline:
        """Run the float32 model on the feed of this name."""
        return Baseline.of(self.calls.starts[name](), self.ranges.dtype, self.limits)

    def on_the_rest(self, task: str, work: FeedWork[T]) -> Iterator[tuple[str, T]]:
        """What the work gives for each usable feed whose baseline is not `held` in memory."""
        names = [name for name in self.usable if name not in self.held]
        self._progress.begin(task, len(names))
        for name, result in zip(names, self.calls.results(work, names), strict=True):
            if isinstance(result, StepperError):
                raise result
            yield name, result
            self._progress.done += 1

    def portable(self, plan: Plan, graph: Graph) -> PortablePlan:
        """A plan in a form that another process can use."""
        seen = self.ranges.export(self.ranges.ran, graph)
        return PortablePlan(plan, seen, self.ranges.dtype, self.limits)

    def deviations(self, simulation: Simulation, plan: Plan) -> Iterator[tuple[str, Deviation]]:
        """How far a plan's outputs are off on each feed whose baseline is not `held`."""
        self.calls.kept[Simulation] = simulation
        work = partial(_try, self.portable(plan, simulation.original), simulation.keeps_weights)
        return self.on_the_rest("Trying the plan", work)


class Float32Failure(NamedTuple):
    """How the float32 model goes wrong on a feed, and at which node if that is known."""

    text: str
    node: str
    op: str


class PortablePlan(NamedTuple):
    """A plan with the ranges and tolerances behind it, to send to a worker that has the model."""

    plan: Plan
    seen: list[NodeRanges]
    dtype: DType
    limits: Limits

    def choices(self, backend: Backend) -> Choices:
        """The choices that it was made from, for this process's copy of the model."""
        ranges = Ranges(self.dtype)
        ranges.merge(self.seen, backend.graph)
        return Choices(backend, ranges)

    def baseline(self, call: Run) -> Baseline:
        """Run the float32 model on a call."""
        return Baseline.of(call, self.dtype, self.limits)


def _look_at(
    dtype: DType, limits: Limits, call: Run, kept: dict[Any, Any]
) -> tuple[list[NodeRanges], Float32Failure | str | None]:
    """What the float32 model does on one feed, and any reason to set that aside."""
    _refuse_what_cannot_be_tried(call)
    # The same ranges for all feeds, so that each weight is looked at once.
    ranges, ran = kept.setdefault(Ranges, Ranges(dtype)), dict[Node, None]()

    def note(frame: Frame, node: Node) -> None:
        ranges.note(frame, node)
        ran[node] = None

    try:
        baseline = Baseline.of(call, dtype, limits, note)
        if (reason := _reason_to_set_aside(baseline)) is None:
            kept.setdefault(Baseline, baseline)
    except UnimplementedError as error:
        reason = f"Cannot run the node {error.op.name}: {error.reason}"
    except OpError as error:
        node = error.op
        reason = Float32Failure(f"Node {called(node)} fails: {error.reason}", node.name, node.op)
    return ranges.export(ran, call.backend.graph), reason


def _reason_to_set_aside(baseline: Baseline) -> Float32Failure | str | None:
    outputs = dict(zip(baseline.expected, baseline.values, strict=True))
    arrays = [(t, a) for t, value in outputs.items() for a in arrays_in(value) if a.size]
    floats = ((tensor, widened(a)) for tensor, a in arrays if is_float(a.dtype))
    # An Inf among finite numbers can be a mask, and can be compared.
    if not_finite := [t for t, a in floats if np.isnan(a).any() or np.isinf(a).all()]:
        origin = check(baseline.call)
        text = f"The output {not_finite[0].name} is not finite."
        text += f" {origin.summary}" * (origin.status == 1)
        return Float32Failure(text, origin.node or "", origin.op or "")
    return None if arrays else "The outputs are empty."


def _try(portable: PortablePlan, keeps_weights: bool, call: Run, kept: dict[Any, Any]) -> Deviation:
    """Tries a plan on a feed, in a process that may have no simulation yet."""
    if Simulation not in kept:
        kept[Simulation] = Simulation(call.backend, portable.choices(call.backend), keeps_weights)
    return try_plan(kept[Simulation], portable.plan, portable.baseline(call))


def _refuse_what_cannot_be_tried(call: Run) -> None:
    if not (outputs := outputs_of(call)):
        raise StepperError("The model has no outputs, so there is nothing to compare.")
    for tensor in call.context.feeds:
        if tensor.node.role is not Role.PLACEHOLDER:
            raise StepperError(f"{tensor.name} is not an input of the model. Feed only those.")
    closure = with_feeds(call, {}, outputs).closure
    for tensor in closure.placeholders():
        if tensor not in call.context.feeds and tensor.node.compute is None:
            raise StepperError(f"The input {tensor.name} is not fed.")
    for node in closure.effects:
        if node.outputs or node.updates:
            raise StepperError(
                f"Node {called(node)} cannot be undone, so the model cannot be run many times."
            )
