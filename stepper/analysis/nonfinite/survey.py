"""One look at every value of a call: where NaNs and Infs begin, and what is done with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from stepper.analysis.nonfinite.decisions import count_bad_inputs, dense_inputs, is_decision
from stepper.analysis.nonfinite.origins import (
    Places,
    holds,
    infinite_attributes,
    is_source,
    made_here,
    not_finite,
    where,
)
from stepper.analysis.nonfinite.overflows import hidden_overflow
from stepper.analysis.report import Site
from stepper.analysis.tolerance import Tolerance
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array


@dataclass
class Origin:
    """What a node made that none of its inputs brought."""

    is_nan: bool
    #: That of the dtype in which it was made.
    tolerance: Tolerance
    #: Whether it made its NaN of an Inf.
    turns_an_inf: bool = False
    #: Whether it is an Inf in a trainable weight, which is a finding whatever it changes.
    is_infinite_weight: bool = False


class Survey:
    """A watcher that notes the facts which the trials and the report are built on."""

    def __init__(self, run: Run) -> None:
        self._backend = run.backend
        self.nodes_run = 0
        #: In the order of the run.
        self.origins: dict[Site, Origin] = {}
        #: Those that have turned out not to be in the framework's own run.
        self.rewritten: set[Site] = set()
        #: Where infinities are written on purpose.
        self.deliberate: list[Site] = []
        self._writing: set[Node] = set()
        #: The nodes that gave a NaN or an Inf, their own or not.
        self.unhealthy: set[Node] = set()
        #: Those whose infinities have been multiplied with other elements, and so are no mask.
        self.mixed: set[Node] = set()
        #: For each test for NaN or Inf that met some: their flat places, and its answers there.
        self.answers: dict[Site, tuple[Array, Array]] = {}
        #: For each node that leaves NaNs out on purpose and met some, where each input had them.
        self.skipped: dict[Site, list[Array]] = {}
        #: The origins whose overflow left no Inf.
        self.hidden: set[Site] = set()
        #: The gradient nodes that multiplied NaNs by nothing but zeros, as they do under a mask.
        self.unmasking: list[Node] = []
        #: The nodes that decided something by a value that was not finite.
        self.decisions: set[Site] = set()
        #: For each call of the program's Python that gives results, how many NaNs and Infs it took.
        self.given_to_python: dict[Site, int] = {}
        #: Whether a maximum or a minimum was taken over values that were not finite.
        self.picks_among_bad = False
        for path, overrides in run.context.overrides.items():
            for tensor, value in overrides.items():
                self._note_source(Site(path, tensor.node), [value])

    def __call__(self, frame: Frame, node: Node) -> None:
        self.nodes_run += 1
        site, all_finite, results = (
            Site(frame.path, node),
            self._backend.all_finite,
            frame.results(node),
        )
        is_guard = self._is_guard(node)
        if traits_of(node).skips_nan:
            self._note_skipped(site, dense_inputs(frame, node))
        may_decide = not (is_guard or site in self.skipped) and is_decision(frame, node)
        if (is_guard or may_decide) and not all(map(all_finite, frame.arguments(node))):
            if is_guard:
                self._note_answer(site, frame.arguments(node), results[0])
            else:
                self.decisions.add(site)
        if traits_of(node).picks_extreme and not all(map(all_finite, frame.arguments(node))):
            self.picks_among_bad = True
        if node.op_kind == "python" and node.outputs:
            self.given_to_python[site] = count_bad_inputs(frame, node)
        if (overflow := hidden_overflow(frame, node)) is not None:
            self.hidden.add(site)
            self.origins[site] = Origin(False, Tolerance.of([overflow.repaired]))
        if all(map(all_finite, results)):
            return
        self.unhealthy.add(node)
        if node.forward is not None and node.op_kind == "mul" and _has_nan_times_zero(frame, node):
            self.unmasking.append(node)
        if traits_of(node).mixes or any(tensor.node in self.mixed for tensor in node.inputs):
            self.mixed.add(node)
            self.mixed.update(s.tensor.node for s in node.updates if s.tensor is not None)
        if is_source(frame, node):
            if not any(tensor in frame.overrides for tensor in node.outputs):
                self._note_source(site, results)
        elif node.compute is not None and (made := made_here(frame, node)):
            self._note_made(site, made, frame.arguments(node), results)
        elif node.compute is not None and infinite_attributes(node):
            self._note_deliberate(site)

    def _is_guard(self, node: Node) -> bool:
        """`x != x`, and a comparison with a written infinity, test for NaN and Inf too."""
        traits = traits_of(node)
        if not traits.compares:
            return traits.guard
        if node.forward is not None and traits_of(node.forward).skips_nan:
            # The gradient asks which elements its op took.
            return True
        written = (t for t in node.inputs if t.node.role is Role.CONSTANT or t.shape == ())
        is_reflexive = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        is_written = not self._writing.isdisjoint(tensor.node for tensor in written)
        return is_reflexive or is_written or bool(infinite_attributes(node))

    def _note_skipped(self, site: Site, inputs: Sequence[Array]) -> None:
        places = [where(np.isnan, array) for array in inputs]
        if any(each.any() for each in places):
            self.skipped[site] = places

    def _note_deliberate(self, site: Site) -> None:
        self.deliberate.append(site)
        self._writing.add(site.node)

    def _note_made(
        self, site: Site, made: Places, arguments: Sequence[Value], results: Sequence[Value]
    ) -> None:
        to_numpy = self._backend.to_numpy
        values = [to_numpy(results[slot]) for slot in made]
        arrays = zip(arrays_in(values), (m for masks in made.values() for m in masks), strict=True)
        is_nan = any((mask & where(np.isnan, array)).any() for array, mask in arrays)
        turns_an_inf = is_nan and holds(np.isinf, [*map(to_numpy, arguments)])
        self.origins[site] = Origin(is_nan, Tolerance.of(values), turns_an_inf)

    def _note_source(self, site: Site, stored: Sequence[Value]) -> None:
        values = [*map(self._backend.to_numpy, stored)]
        is_nan, is_infinite = holds(np.isnan, values), holds(np.isinf, values)
        is_weight = is_infinite and any(tensor.trainable for tensor in site.node.outputs)
        if is_nan or is_weight:
            self.origins[site] = Origin(is_nan, Tolerance.of(values), is_infinite_weight=is_weight)
        if is_infinite and not is_weight:
            self._note_deliberate(site)
        if is_nan or is_infinite:
            self.unhealthy.add(site.node)

    def _note_answer(self, site: Site, arguments: Sequence[Value], result: Value) -> None:
        answer = np.asarray(self._backend.to_numpy(result))
        tested = arrays_in([*map(self._backend.to_numpy, arguments)])
        bad = reduce(np.logical_or, (where(not_finite, array) for array in tested))
        places = np.flatnonzero(np.broadcast_to(bad, answer.shape)) if answer.ndim else np.arange(1)
        self.answers[site] = places, answer.reshape(-1)[places]


def _has_nan_times_zero(frame: Frame, node: Node) -> bool:
    """Whether one factor of a product has NaNs, and the other is a gradient that is 0 there."""
    factors = [*zip(node.inputs, dense_inputs(frame, node), strict=True)]
    return len(factors) == 2 and any(
        (nans := where(np.isnan, values)).any() and not (nans & (slopes != 0)).any()
        for (_, values), (gradient, slopes) in (factors, factors[::-1])
        if gradient.node.forward is not None
    )
