"""Runs a call as it is and with its origins repaired, to see which of them change its results."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from stepper.analysis.nonfinite.decisions import (
    count_bad_inputs,
    decide_otherwise,
    dense_inputs,
    has_masked_row,
)
from stepper.analysis.nonfinite.origins import (
    holds,
    marks_unfilled,
    not_finite,
    result_tensors,
    where,
)
from stepper.analysis.nonfinite.repairs import Repairs
from stepper.analysis.nonfinite.survey import Survey
from stepper.analysis.report import Site
from stepper.analysis.tolerance import EXACT, Tolerance, compare, scale_of
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import NotStoredError, OpError
from stepper.graph import FramePath, Node, Role, Tensor, Value
from stepper.values.dtypes import Array, is_text

# Of both signs and unlike sizes, so that a maximum or a relu cannot hide them all.
_SAMPLES = (0.75, -3.5, 1234.5)
# A maximum or a minimum hides those among larger numbers, but not these.
_EXTREMES = (1e30, -1e30)


@dataclass
class Outcome:
    """The fetches and updated variables of a run, or how it failed to end."""

    values: dict[Tensor, Value] = field(default_factory=dict)
    error: OpError | None = None
    endless: bool = False
    #: The results that are not finite, masks that a result may hold aside.
    spoiled: dict[Tensor, Value] = field(default_factory=dict)
    #: The numbers that were printed, logged or stored.
    handed_over: dict[tuple[Site, Tensor], Value] = field(default_factory=dict)

    @property
    def ending(self) -> object:
        """Equal for two runs that both finish, both go on without end, or fail at one node."""
        return self.endless, self.error and self.error.op


class Focus(NamedTuple):
    """One tensor that takes the place of the fetches."""

    path: FramePath
    tensor: Tensor


class Harm(NamedTuple):
    """What some origins do to a call."""

    #: The results that they change. There are none if they change how it ends.
    changed: list[Tensor]
    #: Whether that is so only if a decision goes the other way.
    by_decision: bool = False
    #: The node that prints, logs or stores what they change, if they change no other result.
    handed_to: Site | None = None
    #: Whether they leave a NaN or an Inf in each of the results that they change.
    spoils_all: bool = False


def _handed_over_by(node: Node) -> list[Tensor]:
    """What a node prints, logs or stores. Python that returns nothing is taken to log.

    Text has no tolerance, so it is judged earlier, by the numbers that are formatted.
    """
    if not (traits_of(node).hands_over or (node.op_kind == "python" and not node.outputs)):
        return []
    return [t for t in node.inputs if t.dtype is not None and not is_text(t.dtype)]


def _is_buffer(tensor: Tensor) -> bool:
    """Whether it is a variable that is not trained, or a buffer that the call itself made."""
    node = tensor.node
    return not tensor.trainable and (node.role is Role.VARIABLE or tensor.is_buffer)


class Trials:
    """One call's trials. The survey, and so the call as it is, runs on making one."""

    def __init__(self, run: Run, focus: Focus | None = None, watch: Stop | None = None) -> None:
        self.run = run
        self._focus = focus
        self._watch = watch
        self.survey = Survey(run)
        #: The failure of a trial that gave a saved call's op inputs that it has no results for.
        self.blocked: OpError | None = None
        #: A call of the program's Python whose inputs a repair changed. No trial makes it again.
        self.unrepeated: Node | None = None
        #: The places of each buffer that have yet to be filled. No outcome shows them.
        self._unfilled: dict[Tensor, Array] = {}
        self.original = self._outcome(run.trial(), self.survey, None)
        if focus is None:
            self._unfilled = self._find_unfilled()
            self._judge(self.original)
        #: For each decision, the places in its inputs that are infinite with all origins repaired.
        self._masks: dict[Site, list[Array]] = {}
        self._needing_repair: set[Site] = set()
        self._all_repaired = cache(self._repair_all)

    @cached_property
    def independent(self) -> list[Site]:
        """The origins that remain when those before them are repaired: the first of each chain."""
        origins = list(self.survey.origins)
        if origins:
            self._all_repaired(_SAMPLES[0])
        return [site for site in origins if site in self._needing_repair] or origins[:1]

    def harm(self, sites: Collection[Site]) -> Harm | None:
        """What these origins do when every other is repaired, or None if that is nothing."""
        origins, everything = self.survey.origins, len(sites) == len(self.independent)
        makes_nan = any(origin.is_nan for origin in origins.values())
        samples = _SAMPLES + _EXTREMES if self.survey.picks_among_bad else _SAMPLES
        for sample in samples if makes_nan else samples[:1]:
            left = self.original if everything else self._repaired(sample, sites)
            if (harm := self._between(left, self._all_repaired(sample))) is not None:
                return harm
        if self.survey.decisions:
            other = self._repaired(sample, origins if everything else sites, self._decide_otherwise)
            if (harm := self._between(left, other)) is not None:
                return harm._replace(by_decision=True)
        return None

    def note_rewritten(self, sites: Collection[Site]) -> None:
        """From now on repair these origins with small numbers, which drown no other's harm."""
        self.survey.rewritten.update(sites)
        self._all_repaired.cache_clear()

    def draws_from_nothing(self) -> Site | None:
        """A draw from a wholly masked row, if a result depends on the class that it gave."""
        draws = {site for site in self.survey.decisions if site.node.op_kind == "categorical"}
        opened: list[Site] = []

        def draw_otherwise(frame: Frame, node: Node) -> None:
            site = Site(frame.path, node)
            if site in draws and has_masked_row(dense_inputs(frame, node)[0]):
                decide_otherwise(frame, node)
                opened.append(site)

        if not draws:
            return None
        other = self._repaired(_SAMPLES[0], (), draw_otherwise)
        matters = opened and self._between(self._all_repaired(_SAMPLES[0]), other)
        return opened[0] if matters else None

    def spoils_without(self, tamed: Collection[Site]) -> bool:
        """Whether a result is not finite with all origins repaired, and these masks gone too."""
        repairs = Repairs(self.run.backend, self.survey, _SAMPLES[0], tamed=set(tamed))
        return bool(self._run(repairs, None).spoiled)

    def _find_unfilled(self) -> dict[Tensor, Array]:
        """Where a buffer only keeps a NaN that was written out, and so would keep any number."""
        backend, origins = self.run.backend, self.survey.origins
        markers = {site for site in origins if marks_unfilled(site.node)}
        values = {t: backend.to_numpy(v) for t, v in self.original.spoiled.items() if _is_buffer(t)}
        found = {t: where(np.isnan, v) for t, v in values.items() if isinstance(v, np.ndarray)}
        if not (markers and found):
            return {}
        for sample in _SAMPLES[:2]:
            repairs = Repairs(backend, self.survey, sample, origins.keys() - markers, markers)
            repaired = self._run(repairs, None).values
            for tensor, places in found.items():
                kept = backend.to_numpy(repaired.get(tensor))
                found[tensor] = places & (np.shape(kept) == places.shape and kept == sample)
        return found

    def _repair_all(self, sample: float) -> Outcome:
        repairs = Repairs(self.run.backend, self.survey, sample)
        outcome = self._run(repairs, self._note_repaired_inputs)
        if sample == _SAMPLES[0]:
            self._needing_repair = repairs.repaired
        return outcome

    def _repaired(
        self, sample: float, left_alone: Collection[Site], then: Stop | None = None
    ) -> Outcome:
        others = self._needing_repair
        return self._run(
            Repairs(self.run.backend, self.survey, sample, set(left_alone), others), then
        )

    def _note_repaired_inputs(self, frame: Frame, node: Node) -> None:
        if (site := Site(frame.path, node)) in self.survey.decisions:
            self._masks[site] = [where(not_finite, array) for array in dense_inputs(frame, node)]
        if (count := self.survey.given_to_python.get(site)) and count != count_bad_inputs(
            frame, node
        ):
            self.unrepeated = node

    def _decide_otherwise(self, frame: Frame, node: Node) -> None:
        if (site := Site(frame.path, node)) in self.survey.decisions:
            decide_otherwise(frame, node, self._masks.get(site, ()))

    def _run(self, repairs: Repairs, then: Stop | None) -> Outcome:
        context, repaired = self.run.context, repairs.source_value
        trial = self.run.trial(
            {
                state: repaired((), state.tensor, v)
                for state, v in self.run.root.journal.start.items()
            },
            muted=True,
            feeds={tensor: repaired((), tensor, value) for tensor, value in context.feeds.items()},
            overrides={
                path: {tensor: repaired(path, tensor, value) for tensor, value in overrides.items()}
                for path, overrides in context.overrides.items()
            },
        )
        # A repair can keep a loop from ever ending.
        return self._outcome(trial, in_turn(repairs, then), 10 * self.survey.nodes_run + 1000)

    def _outcome(self, trial: Run, look: Stop | None, most_nodes: int | None) -> Outcome:
        root, focus, outcome, count = trial.root, self._focus, Outcome(), 0
        # A variable that has been updated is judged by what the whole run leaves in it.
        is_updated = (
            focus is not None
            and focus.tensor.node.role is Role.VARIABLE
            and self.run.root.is_updated(focus.tensor.node.reads[0])
        )
        stops_early = focus is not None and not is_updated

        def stop(frame: Frame, node: Node) -> bool:
            nonlocal count
            count += 1
            for tensor in () if focus else _handed_over_by(node):
                outcome.handed_over[Site(frame.path, node), tensor] = frame.value(tensor)
            if stops_early and focus and node is focus.tensor.node and frame.path == focus.path:
                outcome.values[focus.tensor] = frame.value(focus.tensor)
            outcome.endless = most_nodes is not None and count > most_nodes
            return outcome.endless or bool(outcome.values)

        target = Site(focus.path, focus.tensor.node).outermost if stops_early and focus else None
        try:
            if focus is not None and focus.tensor in trial.context.overrides.get(focus.path, ()):
                outcome.values[focus.tensor] = trial.context.overrides[focus.path][focus.tensor]
            elif not trial.advance(in_turn(look, self._watch, stop), target) and not stops_early:
                fetched = (target for target in trial.closure.targets if isinstance(target, Tensor))
                outcome.values = {} if focus else {t: root.value(t) for t in fetched}
                for state in trial.closure.states:
                    wanted = state.tensor is focus.tensor if focus else root.is_updated(state)
                    if state.tensor is not None and wanted:
                        outcome.values[state.tensor] = root.state(state)
        except OpError as error:
            self.blocked = error if isinstance(error, NotStoredError) else self.blocked
            return Outcome(error=error)
        self._judge(outcome)
        return outcome

    def _judge(self, outcome: Outcome) -> None:
        """Find which of an outcome's results are spoiled."""
        backend = self.run.backend
        for tensor in self._unfilled.keys() & outcome.values.keys():
            array, places = backend.to_numpy(outcome.values[tensor]), self._unfilled[tensor]
            if array.shape == places.shape:
                filled = np.where(places, np.zeros_like(array), array)
                outcome.values[tensor] = backend.from_numpy(filled, tensor, outcome.values[tensor])
        outcome.spoiled = {t: v for t, v in outcome.values.items() if self._is_spoiled(t, v)}
        for (_, tensor), value in outcome.handed_over.items():
            if tensor.node in self.survey.mixed and not backend.all_finite(value):
                outcome.spoiled.setdefault(tensor, value)

    def _is_spoiled(self, tensor: Tensor, value: Value) -> bool:
        backend = self.run.backend
        if backend.all_finite(value):
            return False
        is_mask = tensor.may_hold_mask and not self._focus and tensor.node not in self.survey.mixed
        return not is_mask or holds(np.isnan, backend.to_numpy(value))

    def _between(self, left: Outcome, right: Outcome) -> Harm | None:
        if left.ending != right.ending:
            return Harm([])
        changed = [
            t for t, value in left.values.items() if self._differs(t, value, right.values.get(t))
        ]
        if changed:
            return Harm(changed, spoils_all=left.spoiled.keys() >= set(changed))
        ours, theirs = left.handed_over, right.handed_over
        for key in ours | theirs:
            site, tensor = key
            if (
                key not in ours
                or key not in theirs
                or self._differs(tensor, ours[key], theirs[key])
            ):
                return Harm([], handed_to=site)
        return None

    def _differs(self, tensor: Tensor, value: Value, other: Value) -> bool:
        backend = self.run.backend
        if not backend.largest_difference(value, other):
            return False
        value, other = backend.to_numpy(value), backend.to_numpy(other)
        tolerance = max(self._inherited_tolerances.get(tensor, EXACT), Tolerance.of([value]))
        if tensor.node.forward is not None and isinstance(other, np.ndarray):
            # A gradient is often small all over, and an optimizer scales it up again.
            tolerance = Tolerance(
                tolerance.rtol, min(tolerance.atol, 1e-6 + 0.02 * scale_of(other))
            )
        return compare(value, other, tolerance).excess > 1

    @cached_property
    def _inherited_tolerances(self) -> dict[Tensor, Tolerance]:
        """A result that follows a float16 origin is judged as float16, whatever its own dtype."""
        least: dict[Tensor, Tolerance] = {}
        origins = self.survey.origins
        for tolerance in sorted({origin.tolerance for origin in origins.values()}):
            starts = [site.outermost for site in origins if origins[site].tolerance == tolerance]
            for node in reach(starts, self.run.closure.successors.__getitem__):
                inner = (t for body in node.bodies for t in body.tensors.values())
                results = (*result_tensors(node), *inner)
                least.update((tensor, tolerance) for tensor in results if tensor is not None)
        return least
