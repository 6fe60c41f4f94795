"""Runs a call to find where its NaNs and Infs begin, and again with some of them repaired."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from stepper.analysis.nonfinite.origins import (
    Repair,
    holds,
    infinite_attributes,
    made_here,
    result_tensors,
    rewrite,
)
from stepper.analysis.report import Site
from stepper.analysis.tolerance import EXACT, Tolerance
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import FramePath, Node, Role, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float


@dataclass
class Outcome:
    """The fetches and updated variables of a run, or how it failed to end."""

    values: dict[Tensor, Value] = field(default_factory=dict)
    error: OpError | None = None
    endless: bool = False
    #: Those of the values that are not finite.
    spoiled: list[Tensor] = field(default_factory=list)


class Focus(NamedTuple):
    """One tensor that takes the place of the fetches."""

    path: FramePath
    tensor: Tensor


class Trials:
    """The survey is run on making one. `repaired` runs the trials."""

    def __init__(self, run: Run, focus: Focus | None = None, watch: Stop | None = None) -> None:
        self.run = run
        self._focus = focus
        self._watch = watch
        self._backend = run.backend
        #: Where a NaN or Inf is first made, in the order of the run, and whether a NaN is.
        self.origins: dict[Site, bool] = {}
        #: Where infinities are written on purpose.
        self.deliberate: list[Site] = []
        #: The nodes that gave a NaN or an Inf, their own or not.
        self.unhealthy: set[Node] = set()
        #: The tolerance of each origin's dtype.
        self.tolerances: dict[Node, Tolerance] = {}
        #: The origins that make a NaN and are given an Inf.
        self.turning: set[Site] = set()
        self.nodes_run = 0
        self._answers: dict[Site, tuple[Array, Array]] = {}
        for path, overrides in run.context.overrides.items():
            for tensor, value in overrides.items():
                self._note_source(Site(path, tensor.node), [value])
        self.original = self._outcome(run.trial(), self._survey, None)

    # The survey

    def _survey(self, frame: Frame, node: Node) -> None:
        self.nodes_run += 1
        backend, traits, site = self._backend, traits_of(node), Site(frame.path, node)
        results = frame.results(node)
        may_guard = traits.guard or (traits.compares and self._has_inf(node))
        if may_guard and not all(map(backend.all_finite, frame.arguments(node))):
            self._note_answer(site, frame.arguments(node), results[0])
        if all(map(backend.all_finite, results)):
            return
        self.unhealthy.add(node)
        if _is_source(frame, node):
            if not any(tensor in frame.overrides for tensor in node.outputs):
                self._note_source(site, results)
        elif node.compute is not None and (made := made_here(frame, node)):
            values = [backend.to_numpy(results[slot]) for slot in made]
            arrays = zip(arrays_in(values), (m for ms in made.values() for m in ms), strict=True)
            self.origins[site] = any((mask & (a != a)).any() for a, mask in arrays)
            if self.origins[site] and holds(
                np.isinf, [*map(backend.to_numpy, frame.arguments(node))]
            ):
                self.turning.add(site)
            before = self.tolerances.get(site.outermost, EXACT)
            self.tolerances[site.outermost] = max(before, Tolerance.of(values))
        elif node.compute is not None and infinite_attributes(node):
            self.deliberate.append(site)

    def _has_inf(self, node: Node) -> bool:
        written = (t.node for t in node.inputs if t.node.role is Role.CONSTANT)
        return bool(infinite_attributes(node)) or not self.unhealthy.isdisjoint(written)

    def _note_source(self, site: Site, stored: Sequence[Value]) -> None:
        values = [*map(self._backend.to_numpy, stored)]
        if holds(np.isnan, values):
            self.origins[site] = True
            self.unhealthy.add(site.node)
        if holds(np.isinf, values):
            self.deliberate.append(site)
            self.unhealthy.add(site.node)

    def _note_answer(self, site: Site, arguments: Sequence[Value], result: Value) -> None:
        answer = np.asarray(self._backend.to_numpy(result))
        tested = arrays_in([*map(self._backend.to_numpy, arguments)])
        bad = reduce(np.logical_or, (~np.isfinite(a) for a in tested if is_float(a.dtype)))
        places = np.flatnonzero(np.broadcast_to(bad, answer.shape)) if answer.ndim else np.arange(1)
        self._answers[site] = places, answer.reshape(-1)[places]

    # Trials

    def repaired(self, sites: Collection[Site], repair: Repair, *, masks: bool = False) -> Outcome:
        """The outcome with these sites repaired. With `masks`, their deliberate Infs go too."""
        backend, context, chosen = self._backend, self.run.context, set(sites)

        def mend(array: Array) -> Array:
            return repair.apply(array, None if masks else array != array)

        def mended(path: FramePath, tensor: Tensor | None, value: Value) -> Value:
            if tensor is None or Site(path, tensor.node) not in chosen:
                return value
            return rewrite(backend, tensor, value, mend)

        def amend(frame: Frame, node: Node) -> None:
            site, tensors = Site(frame.path, node), result_tensors(node)
            if site in self._answers:
                frame.substitute(node, 0, self._keep_answer(site, frame.results(node)[0]))
            # The largest number may overflow again at the next node, and so undo the repair.
            overflows_again = site not in self.origins and node in self.unhealthy
            if not (site in chosen or overflows_again) or node in frame.schedule.idle:
                return
            if _is_source(frame, node) or (site in chosen and site not in self.origins):
                for slot, value in enumerate(frame.results(node)):
                    frame.substitute(node, slot, mended(frame.path, tensors[slot], value))
            elif node.compute is not None:
                for slot, places in made_here(frame, node).items():
                    if (tensor := tensors[slot]) is not None:
                        value, change = frame.results(node)[slot], _each_at(repair, places)
                        frame.substitute(node, slot, rewrite(backend, tensor, value, change))

        trial = self.run.trial(
            muted=True,
            feeds={t: mended((), t, value) for t, value in context.feeds.items()},
            states={s: mended((), s.tensor, v) for s, v in self.run.root.journal.start.items()},
            overrides={
                path: {t: mended(path, t, value) for t, value in overrides.items()}
                for path, overrides in context.overrides.items()
            },
        )
        # A repair can keep a loop from ever ending.
        return self._outcome(trial, amend, most_nodes=10 * self.nodes_run + 1000)

    def _keep_answer(self, site: Site, result: Value) -> Value:
        places, answers = self._answers[site]

        def restore(array: Array) -> Array:
            kept = array.copy()
            kept.reshape(-1)[places[places < kept.size]] = answers[places < kept.size]
            return kept

        return rewrite(self._backend, site.node.outputs[0], result, restore)

    def _outcome(self, trial: Run, look: Stop, most_nodes: int | None) -> Outcome:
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
            return Outcome(error=error)
        outcome.spoiled = [t for t, v in outcome.values.items() if not self._backend.all_finite(v)]
        return outcome


def _is_source(frame: Frame, node: Node) -> bool:
    """A weight, a constant or a feed. A body's inputs only pass values on."""
    if node in frame.schedule.idle:
        return not frame.path
    return node.role in (Role.CONSTANT, Role.VARIABLE)


def _each_at(repair: Repair, places: Sequence[Array]) -> Callable[[Array], Array]:
    """A change for `rewrite` that repairs a value's float arrays, each at its own places."""
    remaining = iter(places)

    def change(array: Array) -> Array:
        return repair.apply(array, next(remaining)) if is_float(array.dtype) else array

    return change
