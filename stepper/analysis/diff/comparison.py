"""Where a candidate model parts from a reference, or a stepped model from its own whole run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stepper.analysis.diff.alignment import weight_behind
from stepper.analysis.diff.blame import FaultSearch, Suspect, closest_layout
from stepper.analysis.diff.pairing import Limits, Pairing, Precision, Reference, numbers, value_of
from stepper.analysis.diff.verdict import gap_of, verdict
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report, Site, about, about_failure, called, report_error
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.descent import Descent
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.engine.traits import traits_of
from stepper.errors import OpError, StepperError
from stepper.graph import Graph, Node, Tensor, Value
from stepper.text import counted
from stepper.values.arrays import leaves

# An error below this share of the tolerance is one node's rounding, and growth is counted from it.
_ROUNDING = 0.01


class Drift(NamedTuple):
    """How far a tensor is from its pair in a plain run, as a multiple of the tolerance."""

    tensor: Tensor
    theirs: Tensor
    before: float
    after: float


def pair_up(
    reference: Graph, theirs: Sequence[Tensor], candidate: Graph, ours: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """The reference's input or output for each of the candidate's: by name, or else by position."""
    spare, pairs = list(theirs), {}
    for tensor in ours:
        # An export keeps a name, though perhaps not TensorFlow's `:0`. Its nodes' names are new.
        names = candidate.names_of(tensor)
        namesakes = [t for t in spare if t.name in names or tensor.name in reference.names_of(t)]
        if namesakes:
            pairs[tensor] = next((t for t in namesakes if t.name == tensor.name), namesakes[0])
            spare.remove(pairs[tensor])
    return pairs | dict(zip([t for t in ours if t not in pairs], spare, strict=False))


def start_beside(sess: Session, run: Run, fetches: Any = None, **how: Any) -> Run:
    """A call of another model, with the same feeds as this one."""
    graph, inputs, given = run.closure.graph, sess.graph.placeholders(), run.context.feeds
    pairs = pair_up(graph, graph.placeholders(), sess.graph, inputs)
    feeds = {ours: run.backend.to_numpy(given[t]) for ours, t in pairs.items() if t in given}
    other = sess.start(fetches, feeds, **how)
    for tensor in inputs:
        if tensor in other.closure.tensors and tensor not in other.context.feeds:
            if tensor in pairs:
                raise StepperError(f"The input {pairs[tensor].name} is not fed.")
            raise StepperError(f"The input {tensor.name} has no counterpart in the other model.")
    return other


def _outputs(run: Run) -> list[Tensor]:
    return [*dict.fromkeys(target for target in leaves(run.fetches) if isinstance(target, Tensor))]


class Comparison:
    """Two calls with the same inputs. Neither is changed."""

    def __init__(
        self, reference: Run, candidate: Run, limits: Limits, watch: Stop | None = None
    ) -> None:
        self._limits = limits
        self._watch = watch
        self._outputs = pair_up(
            reference.closure.graph,
            _outputs(reference),
            candidate.closure.graph,
            _outputs(candidate),
        )
        if not self._outputs:
            raise StepperError("There is nothing to compare: a model has no outputs.")
        try:
            self._reference = Reference(reference, candidate, watch)
        except OpError as error:
            raise StepperError(f"The reference cannot run. {error}") from error
        self._candidate = candidate = self._with_the_same_draws(candidate)
        # This first run also fires any effects, which the later ones reuse.
        plain = self._plain_outputs()
        self._pairing = Pairing(self._reference, candidate, limits).advance(watch)
        self.report = self._judge(plain)
        self.report.paired = len(self._pairing.pairs)
        self.report.unpaired = len(self._pairing.unpaired)

    def _with_the_same_draws(self, candidate: Run) -> Run:
        """Random nodes that are alike differ only by chance, so one takes the other's numbers."""
        draws = {
            ours: candidate.backend.from_numpy(value_of(self._reference.run, theirs), ours)
            for ours, theirs in self._reference.places.items()
            if traits_of(ours.node).random and _are_alike(ours.node, theirs.node)
        }
        overrides = candidate.context.overrides
        return candidate.trial(overrides={**overrides, (): draws | overrides.get((), {})})

    def _plain_outputs(
        self, forced: Mapping[Tensor, Value] | None = None
    ) -> dict[Tensor, Value] | OpError:
        overrides = {**self._candidate.context.overrides}
        overrides[()] = {**overrides.get((), {}), **(forced or {})}
        trial = self._candidate.trial(overrides=overrides, muted=forced is not None)
        try:
            trial.advance(self._watch)
        except OpError as error:
            return error
        return {tensor: value_of(trial, tensor) for tensor in self._outputs}

    def _differing(
        self, values: Mapping[Tensor, Value], strictly: bool = False
    ) -> dict[Tensor, Tensor]:
        """With `strictly`, by each output's own dtype, whatever went into it."""
        differing = {}
        for ours, theirs in self._outputs.items():
            expected, tolerance = self._expected(ours), self._pairing.tolerance(theirs, ours)
            if strictly:
                tolerance = self._limits.over(Tolerance.of([expected, values[ours]]))
            if compare(expected, values[ours], tolerance).excess > 1:
                differing[ours] = theirs
        return differing

    def _expected(self, output: Tensor) -> Value:
        return value_of(self._reference.run, self._outputs[output])

    def _judge(self, plain: dict[Tensor, Value] | OpError) -> Report:
        if isinstance(plain, OpError):
            search = FaultSearch(self._pairing, self._outputs, self._watch)
            suspect = search.first_wrong() if self._pairing.error else None
            if suspect is None:
                return report_error(plain)
            report = self._blame(search, suspect)
            report.later_failure = about_failure(plain)
            return report
        differing = self._differing(plain)
        if not differing:
            # A narrow dtype on some other way to an output must not excuse a wrong node.
            slightly = self._differing(plain, strictly=True)
            faint = self._find_faint_fault(slightly, strictly=True) if slightly else None
            return self._agreement() if faint is None else faint
        report = self._find_fault(differing)
        ours, theirs = next(iter(differing.items()))
        tolerance = self._pairing.tolerance(theirs, ours)
        report.output_gap = gap_of(ours.name, self._expected(ours), plain[ours], tolerance)
        return report

    def _agreement(self) -> Report:
        lacking = [t for t in _outputs(self._reference.run) if t not in self._outputs.values()]
        if lacking:
            summary = f"The candidate has no output to set beside {lacking[0].name}."
            return Report(False, summary, "mismatch", reference=about(lacking[0].node))
        report = Report(True, f"The models agree on {counted(len(self._outputs), 'output')}.")
        report.extra_outputs = [t.name for t in _outputs(self._candidate) if t not in self._outputs]
        return report

    def _find_fault(self, differing: Mapping[Tensor, Tensor]) -> Report:
        pairing = self._pairing
        if pairing.error is not None:
            return report_error(pairing.error)
        still = self._differing({tensor: value_of(pairing.run, tensor) for tensor in self._outputs})
        if still:
            search = FaultSearch(pairing, still, self._watch)
            if (suspect := search.first_wrong()) is not None:
                return self._blame(search, suspect)
        if (report := self._find_faint_fault(differing)) is not None:
            return report
        worst = max(self.drift(), key=lambda drift: drift.after / max(drift.before, _ROUNDING))
        node = worst.tensor.node
        summary = (
            "No single node is wrong, but the outputs differ. "
            f"The error grows most at node {called(node)}."
        )
        report = Report.at(Site((), node), "mismatch", summary, worst.tensor)
        report.reference = about(worst.theirs.node)
        report.cause = (
            f"the error goes from {worst.before:.2g} to {worst.after:.2g} times the tolerance"
        )
        return report

    def _find_faint_fault(
        self, differing: Mapping[Tensor, Tensor], strictly: bool = False
    ) -> Report | None:
        """A fault can be thinned to rounding by the next node, and only later grow again."""
        search = FaultSearch(self._pairing, differing, self._watch)
        for twin in search.twins(self._pairing.unpaired):
            mended = self._plain_outputs(search.forcing(twin))
            if not isinstance(mended, OpError) and not self._differing(mended, strictly):
                return self._blame(search, twin)
        return None

    def _blame(self, search: FaultSearch, suspect: Suspect) -> Report:
        report, counterpart = verdict(search, suspect)
        assert report.site is not None
        inner = self._look_inside(report.site.node, counterpart)
        self._pairing = search.mended(suspect).advance(self._watch)
        return report if inner is None else inner

    def _look_inside(self, ours: Node, theirs: Node) -> Report | None:
        """The fault within the first pass that differs, if both nodes have bodies."""
        if not (ours.bodies and theirs.bodies):
            return None
        roots = self._reference.run.root, self._pairing.run.root
        descents = [
            Descent[Frame](node, root.arguments(node))
            for node, root in zip((theirs, ours), roots, strict=True)
        ]
        for number in itertools.count(1):
            for descent, root in zip(descents, roots, strict=True):
                descent.run(root, None, last_pass=number)
            expected, actual = (descent.frame for descent in descents)
            if expected is None or actual is None:
                break
            ends = [
                [f.context.backend.to_numpy(f.value(t)) for t in f.closure.graph.outputs]
                for f in (expected, actual)
            ]
            if (
                compare(
                    ends[0], ends[1], self._pairing.tolerance(theirs.outputs[0], ours.outputs[0])
                ).excess
                <= 1
            ):
                continue
            try:
                inner = Comparison(
                    _as_run(expected), _as_run(actual), self._limits, self._watch
                ).report
            except StepperError:
                break
            if inner.site is None:
                break
            inner.site = Site((*actual.path, *inner.site.path), inner.site.node)
            inner.frames = inner.site.frames
            inner.extra_outputs = []
            return inner
        return None

    def drift(self) -> list[Drift]:
        """Each paired tensor's error when the candidate runs on its own, in order."""
        pairing, errors, drifts = self._pairing, dict[Tensor, float](), []

        def measure(frame: Frame, node: Node) -> None:
            before = max((errors.get(tensor, 0.0) for tensor in node.inputs), default=0.0)
            for tensor in () if frame.path else node.outputs:
                errors[tensor] = before
                if tensor in pairing.pairs or tensor in self._outputs:
                    theirs = self._outputs.get(tensor)
                    if theirs is None:
                        theirs = pairing.pairs[tensor].tensors[0]
                    expected = value_of(self._reference.run, theirs)
                    actual = frame.context.backend.to_numpy(frame.value(tensor))
                    if (left := numbers(expected)) is not None and (
                        right := numbers(actual)
                    ) is not None:
                        expected = closest_layout(left, right)
                    errors[tensor] = compare(
                        expected, actual, pairing.tolerance(theirs, tensor)
                    ).excess
                    drifts.append(Drift(tensor, theirs, before, errors[tensor]))

        try:
            self._candidate.trial(muted=True).advance(measure)
        except OpError:
            # The report has the error, and this has all that came before it.
            return drifts
        return drifts


def _are_alike(ours: Node, theirs: Node) -> bool:
    shaped_by_data = all(weight_behind(tensor) is None for tensor in ours.inputs)
    return shaped_by_data and (ours.op, repr(ours.attrs)) == (theirs.op, repr(theirs.attrs))


def _as_run(frame: Frame) -> Run:
    """One pass of a body as a call of its own."""
    context = replace(frame.context, feeds=frame.feeds, overrides={}, muted=True)
    return Run(context, frame.plan, frame.closure.graph.outputs, states=frame.journal.start)


def against_whole_run(run: Run, limits: Limits, watch: Stop | None = None) -> Report:
    """Compare a model's stepped outputs with those of its framework's own optimised run."""
    backend, precision = run.backend, Precision()
    outputs = backend.graph.outputs

    stepped = run.trial()
    try:
        stepped.advance(in_turn(precision.note, watch))
    except OpError as error:
        return report_error(error)
    with np.errstate(all="ignore"):
        whole = backend.run_whole(run.context.feeds)
    for tensor, stored in zip(outputs, whole, strict=True):
        tolerance = limits.over(precision[tensor])
        if backend.largest_difference(stored, stepped.root.value(tensor)) <= tolerance.atol:
            continue
        expected, actual = backend.to_numpy(stored), value_of(stepped, tensor)
        if compare(expected, actual, tolerance).excess <= 1:
            continue
        # A NaN or Inf that only stepping makes shows where fusing changes the arithmetic.
        origin = check(run, watch=watch)
        site = origin.site or Site((), tensor.node)
        summary = (
            f"Stepping and the whole optimised run differ, from node {called(site.node)} or before."
        )
        report = Report.at(site, "mismatch", summary, None if origin.site else tensor)
        report.cause = origin.cause and f"node by node, {origin.cause}"
        report.draws_random = not all(state.is_variable for state in run.closure.states) or None
        report.whole_run_gap = gap_of(tensor.name, expected, actual, tolerance)
        return report
    return Report(
        True, f"Stepping and the whole optimised run agree on {counted(len(outputs), 'output')}."
    )
