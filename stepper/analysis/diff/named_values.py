"""Compares a model with tensors that were saved by name, from any runtime, or two such sets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepper.analysis.diff.judge import WrongOutput, agreement, gap_from, why_blank, wrong_outputs
from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.sides import Side, first_use, on_outputs, stand_in, with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.report import Compared, Gap, Report, Site, called, report_error
from stepper.analysis.tolerance import EXACT, Difference, Limits, Signal, Tolerance, compare
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.session import value_for
from stepper.errors import OpError, StepperError
from stepper.graph import Role, Tensor, Value
from stepper.text import abridged, counted
from stepper.values.archives import Archive
from stepper.values.arrays import map_nested

# Each suspect costs a run.
_MOST_SUSPECTS = 12


def is_archive(side: Any) -> bool:
    """Whether a side of a comparison is tensors by name, and not a model."""
    is_path = isinstance(side, str | os.PathLike)
    return isinstance(side, Mapping) or (is_path and Path(side).suffix.lower() == ".npz")


class NamedValues(NamedTuple):
    """Tensors by name, and what a report calls them, such as their file's name."""

    label: str
    values: Mapping[str, Value]

    @classmethod
    def of(cls, side: Any) -> NamedValues:
        """Those of a .npz file, or of a mapping from names to arrays."""
        if isinstance(side, Mapping):
            return cls("the dict", {n: map_nested(np.asarray, v) for n, v in side.items()})
        return cls(str(side), Archive(Path(side)))

    def names_in(self, run: Run) -> dict[Tensor, str]:
        """The name that is held here for each of a call's tensors, in the call's order."""
        graph = run.closure.graph
        found = {graph.find(name): name for name in self.values}
        # A name that both an input and an output have is the input's.
        found = {t: n for n, t in graph.output_aliases.items() if n in self.values} | found
        return {
            tensor: found[key]
            for node in run.closure.order
            for tensor in node.outputs
            for key in (node if len(node.outputs) == 1 else None, tensor)
            if key is not None and key in found
        }

    def feeding(self, run: Run, keeps: Mapping[Tensor, Value]) -> Run:
        """The call, fed with the inputs that are held here. Those in `keeps` keep that value."""
        names, examples = self.names_in(run), run.backend.example_feeds
        feeds = {
            t: value_for(run.backend, "feed", self.values[names[t]], t, examples.get(t))
            for t in run.closure.placeholders()
            if t in names and t not in keeps
        }
        run = with_feeds(run, {**feeds, **keeps})
        if unfed := [t.name for t in run.closure.placeholders() if t not in run.root.given]:
            raise StepperError(
                f"{self.label} does not hold {abridged(unfed)}. Feed what it was made from."
            )
        return run


@dataclass
class AgainstNamedValues:
    """Compares a call, which is not changed, with saved tensors. Either may be the reference."""

    run: Run
    saved: NamedValues
    limits: Limits
    watch: Stop | None
    is_saved_the_reference: bool

    def __post_init__(self) -> None:
        self._side = Side(self.run, muted=self.run.context.muted)
        self._names = self.saved.names_in(self.run)

    def report(self) -> Report:
        """The verdict, and the first node that is wrong on the saved tensors' own inputs."""
        side, names, label = self._side, self._names, self.saved.label
        computed = [tensor for tensor in names if tensor.node.role in (Role.OP, Role.EFFECT)]
        if not computed:
            held = abridged([*self.saved.values]) or "nothing"
            raise StepperError(f"{label} has no tensor that the model computes. It holds {held}.")
        try:
            side.run.advance(in_turn(side.precision.note, self.watch))
        except OpError as error:
            return report_error(error)
        outputs = outputs_of(self.run)
        missing = [tensor for tensor in outputs if tensor not in names]
        # With an output missing, any tensor's error may be one that reaches it.
        judged = computed if missing else outputs
        for tensor in judged:
            for wrong in wrong_outputs(
                side, {tensor: self._saved(tensor)}, self.limits, self.watch
            ):
                report = self._blame(wrong)
                is_wrong_itself = report.local_gap and len(report.stretch) <= 1
                if is_wrong_itself or not wrong.only_rounds(self.watch):
                    return report
        if not missing:
            return agreement(f"The model and {label}", side.run, outputs)
        return Report.cannot_tell(
            f"{label} agrees on the {counted(len(computed), 'tensor')} that it has, "
            f"but has nothing for {abridged([tensor.name for tensor in missing])}."
        )

    def _saved(self, tensor: Tensor) -> Value:
        """A saved value, in the stepped shape if it was only saved flat or without axes of 1."""
        value = self.saved.values[self._names[tensor]]
        array, like = numbers(value), self._side.array(tensor)
        if array is None or like is None or array.size != like.size:
            return value
        is_alike = array.ndim == 1 or array.squeeze().shape == like.squeeze().shape
        return array.reshape(like.shape) if is_alike else value

    def _stored(self, tensor: Tensor) -> Value:
        """A saved value as the model's framework holds it."""
        value = self._saved(tensor)
        array = numbers(value)
        return value if array is None else stand_in(self._side.run.root, tensor, array)

    def _in_order(self, tensor: Tensor, stepped: Value) -> tuple[Value, Value]:
        """The reference's value, and the candidate's."""
        values = self._saved(tensor), stepped
        return values if self.is_saved_the_reference else values[::-1]

    def _gap(self, tensor: Tensor, stepped: Value, difference: Difference) -> Gap:
        expected, actual = self._in_order(tensor, stepped)
        return gap_from(tensor.name, expected, actual, difference)

    def _local_errors(self) -> dict[Tensor, tuple[float, Gap]]:
        """How far each tensor is off when it is computed from the saved ones before it."""
        errors, narrowest = {}, EXACT

        def measure_and_replace(frame: Frame, tensor: Tensor) -> None:
            nonlocal narrowest
            if tensor not in self._names:
                return
            saved, stepped = (
                self._saved(tensor),
                frame.context.backend.to_numpy(frame.value(tensor)),
            )
            narrowest = max(narrowest, Tolerance.of([saved]))
            tolerance = self.limits.over(max(self._side.precision[tensor], narrowest))
            if not (difference := compare(saved, stepped, tolerance)).excess:
                return
            errors[tensor] = difference.excess, self._gap(tensor, stepped, difference)
            if difference.where is not None:
                frame.substitute(tensor.node, tensor.slot, self._stored(tensor))

        # A wrong value can make a later node fail, and by then it has been noted.
        with suppress(OpError):
            self.run.trial(muted=True).advance(in_turn(on_outputs(measure_and_replace), self.watch))
        return errors

    def _blame(self, wrong: WrongOutput) -> Report:
        errors = self._local_errors()
        leading = reach([wrong.tensor], lambda tensor: tensor.node.inputs)
        # First those past the tolerance, in order, and then the others from the worst down.
        suspects = sorted(filter(leading.__contains__, errors), key=lambda t: -min(errors[t][0], 1))
        causes = (
            tensor
            for tensor in suspects[:_MOST_SUSPECTS]
            if wrong.is_caused_by({tensor: self._stored(tensor)}, self.watch)
        )
        tensor = next(causes, next(iter(suspects), wrong.tensor))
        report = self._report_at(tensor)
        if tensor in errors and errors[tensor][0] > 1:
            report.local_gap = errors[tensor][1]
        stepped = self._side.value(wrong.tensor)
        report.output_gap = self._gap(wrong.tensor, stepped, wrong.difference)
        report.compared = Compared(report.output_gap, *self._in_order(wrong.tensor, stepped))
        return report

    def _report_at(self, tensor: Tensor) -> Report:
        subject, role = f"The model and {self.saved.label}", tensor.node.role
        if role is Role.PLACEHOLDER:
            report = Report(False, f"{subject} have different inputs.", "mismatch")
            report.differing_inputs = [tensor.name]
            return report
        if role in (Role.CONSTANT, Role.VARIABLE):
            node = first_use(tensor)
            report = Report.at(
                Site((), node), "mismatch", f"{subject} part at node {called(node)}."
            )
            report.weight, report.cause = tensor.name, f"the weight {tensor.name} differs"
            return report
        unsaved = reach([tensor], lambda t: [i for i in t.node.inputs if i not in self._names])
        stretch = self.run.closure.sorted({t.node for t in unsaved if t.node.role is Role.OP})
        before = f" or in the {counted(len(stretch) - 1, 'node')} before it" * (len(stretch) > 1)
        summary = f"{subject} part at node {called(tensor.node)}{before}."
        report = Report.at(Site((), tensor.node), "mismatch", summary, tensor)
        report.stretch = [node.name for node in stretch]
        return report


def between_named_values(reference: NamedValues, candidate: NamedValues, limits: Limits) -> Report:
    """The first tensor, in the reference's order, that two saved sets have other values for."""
    are_dicts = [isinstance(side.values, dict) for side in (reference, candidate)]
    both = "the two dicts" if all(are_dicts) else f"{reference.label} and {candidate.label}"
    # A file's name keeps its case at the start of a sentence.
    subject = both[0].upper() + both[1:] if are_dicts[0] else both
    shared = [name for name in reference.values if name in candidate.values]
    if not shared:
        raise StepperError(f"{subject} have no name in common.")
    report, blank = Report(True, f"{subject} agree on {counted(len(shared), 'tensor')}."), 0
    for name in shared:
        expected, actual = reference.values[name], candidate.values[name]
        tolerance = limits.over(Tolerance.of([expected, actual]))
        if (difference := Signal(expected).compare(actual, tolerance)).excess > 1:
            report = Report(False, f"{subject} first differ in {name}.", "mismatch", tensor=name)
            report.output_gap = gap_from(name, expected, actual, difference)
            report.compared = Compared(report.output_gap, expected, actual)
            break
        blank += why_blank(expected) is not None
    if blank == len(shared):
        report = Report.cannot_tell(f"all that {both} share is empty, NaN or Inf.")
    report.uncompared = sorted(reference.values.keys() ^ candidate.values.keys())
    return report
