"""Holds plans against many feeds, with only a few of them in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.precision.choices import Choices, Plan
from stepper.analysis.precision.judging import Outcome
from stepper.analysis.precision.simulation import Simulation
from stepper.analysis.precision.survey import Seen, Survey
from stepper.analysis.precision.trials import Reference, try_plan
from stepper.analysis.report import called
from stepper.analysis.tolerance import Limits
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Graph, Node, Role
from stepper.text import counted
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import DType, is_float, widened

T = TypeVar("T")
#: Takes a call, and a dict that lasts from feed to feed. It and its result must survive pickle.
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
    """Surveys the float32 model on every feed, and sets aside those that can prove nothing."""

    def __init__(
        self, graph: Graph, calls: Calls, dtype: DType, limits: Limits, progress: Progress
    ) -> None:
        self.survey = Survey(dtype)
        self.usable: list[str] = []
        #: The feeds on which the float32 model is wrong itself, and those that were of no use.
        self.failures: dict[str, str] = {}
        self.unread: dict[str, str] = {}
        self.calls = calls
        self.limits = limits
        self._progress = progress
        progress.begin("Running in float32", len(names := [*calls.starts]))
        results = calls.results(partial(_look_at, dtype, limits), names)
        for name, result in zip(names, results, strict=True):
            look = _Look([], unread=str(result)) if isinstance(result, StepperError) else result
            self.survey.take_in(look.seen, graph)
            if look.failure:
                self.failures[name] = look.failure
            elif look.unread:
                self.unread[name] = look.unread
            else:
                self.usable.append(name)
            progress.done += 1
        #: The references that are not computed again.
        self.held = {name: self.reference(name) for name in self.usable[:1]}

    def reference(self, name: str) -> Reference:
        """What float32 gives on a feed."""
        return Reference.of(self.calls.starts[name](), self.survey.dtype, self.limits)

    def references(self, task: str) -> Iterator[tuple[str, Reference]]:
        """Each feed that is of use, with what float32 gives on it."""
        self._progress.begin(task, len(self.usable))
        for name in self.usable:
            yield name, self.held.get(name) or self.reference(name)
            self._progress.done += 1

    def outcomes(self, simulation: Simulation, plan: Plan) -> Iterator[tuple[str, Outcome]]:
        """How a plan does on each feed that is not held."""
        names, graph = [name for name in self.usable if name not in self.held], simulation.original
        self._progress.begin("Trying the plan", len(names))
        self.calls.kept[Simulation] = simulation
        seen = self.survey.seen_of(self.survey.ran, graph)
        work = _PlanTrial(plan, seen, self.survey.dtype, self.limits, simulation.keeps_weights)
        for name, result in zip(names, self.calls.results(work, names), strict=True):
            if isinstance(result, StepperError):
                raise result
            yield name, result
            self._progress.done += 1


class _Look(NamedTuple):
    """What the float32 model does on one feed, and any reason to set that aside."""

    seen: list[Seen]
    failure: str = ""
    unread: str = ""


def _look_at(dtype: DType, limits: Limits, call: Run, kept: dict[Any, Any]) -> _Look:
    _refuse_what_cannot_be_tried(call)
    # One survey for all feeds, so that each weight is looked at once.
    survey, ran = kept.setdefault(Survey, Survey(dtype)), dict[Node, None]()

    def note(frame: Frame, node: Node) -> None:
        survey.note(frame, node)
        ran[node] = None

    try:
        reason = _reason_to_set_aside(Reference.of(call, dtype, limits, note))
    except UnimplementedError as error:
        reason = {"unread": f"Cannot run the node {error.op.name}: {error.reason}"}
    except OpError as error:
        reason = {"failure": f"Node {called(error.op)} fails: {error.reason}"}
    return _Look(survey.seen_of(ran, call.backend.graph), **reason)


def _reason_to_set_aside(reference: Reference) -> dict[str, str]:
    outputs = dict(zip(reference.expected, reference.values, strict=True))
    arrays = [(t, a) for t, value in outputs.items() for a in arrays_in(value) if a.size]
    floats = ((tensor, widened(a)) for tensor, a in arrays if is_float(a.dtype))
    # An Inf among finite numbers can be a mask, and can be compared.
    if spoiled := [t for t, a in floats if np.isnan(a).any() or np.isinf(a).all()]:
        origin = check(reference.call)
        found = f" {origin.summary}" * (origin.status == 1)
        return {"failure": f"The output {spoiled[0].name} is not finite.{found}"}
    return {} if arrays else {"unread": "The outputs are empty."}


@dataclass
class _PlanTrial:
    """Tries a plan on a feed, in a process that may have no simulation yet."""

    plan: Plan
    seen: list[Seen]
    dtype: DType
    limits: Limits
    keeps_weights: bool

    def __call__(self, call: Run, kept: dict[Any, Any]) -> Outcome:
        if Simulation not in kept:
            survey, backend = Survey(self.dtype), call.backend
            survey.take_in(self.seen, backend.graph)
            kept[Simulation] = Simulation(backend, Choices(backend, survey), self.keeps_weights)
        return try_plan(kept[Simulation], self.plan, Reference.of(call, self.dtype, self.limits))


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
