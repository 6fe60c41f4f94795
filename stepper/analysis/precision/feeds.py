"""Holds plans against many feeds, with only a few of them in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.precision.survey import Survey
from stepper.analysis.precision.trials import Reference
from stepper.analysis.report import called
from stepper.analysis.tolerance import Limits
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Role
from stepper.text import counted
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import DType, is_float, widened

#: For the name of each feed, a function that reads it and starts a call of the model with it.
#: A feed that is not one of a set has the empty name.
Calls = Mapping[str, Callable[[], Run]]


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

    def __init__(self, calls: Calls, dtype: DType, limits: Limits, progress: Progress) -> None:
        self.survey = Survey(dtype)
        self.usable: list[str] = []
        #: The feeds on which the float32 model is wrong itself, and those that were of no use.
        self.failures: dict[str, str] = {}
        self.unread: dict[str, str] = {}
        #: The references that are not computed again.
        self.held: dict[str, Reference] = {}
        self._calls = calls
        self._limits = limits
        self._progress = progress
        progress.begin("Running in float32", len(calls))
        for name in calls:
            self._admit(name)
            progress.done += 1

    def _admit(self, name: str) -> None:
        try:
            call = self._calls[name]()
        except StepperError as error:
            self.unread[name] = str(error)
            return
        _refuse_what_cannot_be_tried(call)
        try:
            reference = Reference.of(call, self.survey.dtype, self._limits, self.survey.note)
        except UnimplementedError as error:
            self.unread[name] = f"Cannot run the node {error.op.name}: {error.reason}"
            return
        except OpError as error:
            self.failures[name] = f"Node {called(error.op)} fails: {error.reason}"
            return
        outputs = dict(zip(reference.expected, reference.values, strict=True))
        arrays = [(t, a) for t, value in outputs.items() for a in arrays_in(value) if a.size]
        floats = ((tensor, widened(a)) for tensor, a in arrays if is_float(a.dtype))
        # An Inf among finite numbers can be a mask, and can be compared.
        if spoiled := [t for t, a in floats if np.isnan(a).any() or np.isinf(a).all()]:
            origin = check(call)
            found = f" {origin.summary}" * (origin.status == 1)
            self.failures[name] = f"The output {spoiled[0].name} is not finite.{found}"
        elif not arrays:
            self.unread[name] = "The outputs are empty."
        else:
            self.usable.append(name)
            self.held = self.held or {name: reference}

    def references(self, task: str) -> Iterator[tuple[str, Reference]]:
        """Each feed that is of use, with what float32 gives on it."""
        self._progress.begin(task, len(self.usable))
        for name in self.usable:
            held = self.held.get(name)
            yield name, held or Reference.of(self._calls[name](), self.survey.dtype, self._limits)
            self._progress.done += 1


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
