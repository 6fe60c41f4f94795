"""Matches the results of two calls: outputs, losses, gradients, updates and returned numbers.

The tensors fall into two groups. The first has the outputs, losses and gradients. The second has
the updates, which are compared on the reference's gradients, because Adam makes a whole step of a
gradient that is only rounding.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import starmap

import numpy as np

from stepper.analysis.diff.judge import gap_from
from stepper.analysis.diff.layouts import TensorView, numbers
from stepper.analysis.diff.match import Match
from stepper.analysis.diff.sides import TrainingScales, made_from
from stepper.analysis.diff.training_steps import has_other_micro_batches
from stepper.analysis.diff.variables import (
    GRADIENT,
    RecordedSide,
    StatePair,
    VariableMatches,
    view_as_tensor,
    was_read,
)
from stepper.analysis.report import Report
from stepper.analysis.tolerance import EXACT, SHARE_OF_SCALE, Limits, Tolerance, compare, scale_of
from stepper.closure import reach
from stepper.graph import Graph, Role, Tensor, Value
from stepper.text import abridged, counted
from stepper.values.dtypes import is_float

# What Python computes from the numbers that it read may widen their gap by this factor.
_WIDENING = 2


@dataclass
class ResultGroup:
    """The results for one `Comparison`. `pairs` has the reference's for each of the candidate's."""

    pairs: dict[Tensor, Tensor] = field(default_factory=dict)
    scales: TrainingScales = field(default_factory=lambda: TrainingScales({}, {}))
    #: What the user calls a result of the candidate, by the name of its tensor.
    labels: dict[str, str] = field(default_factory=dict)
    #: The outputs that the other side has no counterpart for.
    our_unmatched: list[Tensor] = field(default_factory=list)
    their_unmatched: list[Tensor] = field(default_factory=list)

    def only(self, label: str) -> ResultGroup:
        """The same group for just one of its results."""
        return replace(
            self, pairs={o: t for o, t in self.pairs.items() if self.labels[o.name] == label}
        )


class ResultMatches:
    """All the results of two calls, matched as far as they can be. `str()` counts them."""

    def __init__(self, variables: VariableMatches) -> None:
        self._reference, self._candidate = variables.reference, variables.candidate
        self.first, self.second = ResultGroup(), ResultGroup()
        self._counts: Counter[str] = Counter()
        changed = [each for each in variables.kept() if each.ours.end or each.theirs.end]
        #: The gradients that both sides have, and whatever only one side computes.
        self.gradients = [each for each in changed if each.ends and each.kind == GRADIENT]
        self.one_sided = [each for each in changed if not each.ends]
        #: The losses and the values that Python read, if they could not be paired.
        self.uncompared: list[str] = []
        #: The matched outputs, losses and values that Python read.
        self.results: list[Match] = []
        #: Whether the sides have other micro-batches, so that only sums over those correspond.
        self.is_split = has_other_micro_batches(self._reference, self._candidate)
        self._other_losses = _other_losses(self._reference, self._candidate, self.is_split)
        if self.is_split:
            self.uncompared += [loss.name for loss in self._candidate.losses]
        # What is computed from a gradient comes in the second group, with the updates.
        ends = (each.theirs.end for each in self.gradients)
        self._after_gradients = reach((t for end in ends if end for t in made_from(end)), made_from)
        self._pair_outputs()
        self._pair_others(has_results=bool(changed or self._counts))
        for each in changed:
            self._pair_kept(each)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def __str__(self) -> str:
        kinds = ("output", "other result", "gradient", "update")
        *most, last = (counted(self._counts[kind], kind) for kind in kinds if self._counts[kind])
        return f"{', '.join(most)} and {last}" if most else last

    def _pair_outputs(self) -> None:
        """Match the outputs by key or else by position, except losses that do not correspond."""
        theirs, ours = self._reference, self._candidate
        their_keys, our_keys = theirs.graph.output_aliases, ours.graph.output_aliases
        updated = set(theirs.graph.outputs).difference(theirs.outputs)
        named = [
            (our_keys[k], t) for k, t in their_keys.items() if k in our_keys and t not in updated
        ]
        has_keys = any(tensor in theirs.outputs for _, tensor in named)
        pairs = named if has_keys else [*zip(ours.outputs, theirs.outputs, strict=False), *named]
        losses = self._other_losses
        self._add_all([pair for pair in pairs if not losses.issuperset(pair)], "output")
        settled = losses.union(*pairs)
        self.first.our_unmatched = [t for t in ours.outputs if t not in settled]
        self.first.their_unmatched = [t for t in theirs.outputs if t not in settled]

    def _pair_others(self, has_results: bool) -> None:
        """Match the losses and the values that Python read, in order and group by group.

        The groups are what each line reads, then all else that is read, and then the rest. A group
        is matched only if it has the same shapes on both sides.
        """
        sides = [self._comparable(side, has_results) for side in (self._reference, self._candidate)]
        for group_of in (_reading_line, was_read):
            their_groups, our_groups = (_grouped(side, group_of) for side in sides)
            for key, theirs in their_groups.items():
                ours = our_groups[key]
                if key is not None and [t.shape for t in ours] == [t.shape for t in theirs]:
                    self._add_all([*zip(ours, theirs, strict=True)], "other result")
                    paired = {*theirs, *ours}
                    sides = [[t for t in side if t not in paired] for side in sides]
        self.uncompared = [*dict.fromkeys([*self.uncompared, *(t.name for s in sides for t in s)])]

    def _comparable(self, side: RecordedSide, has_results: bool) -> list[Tensor]:
        """A side's other results, without counts and what a micro-batch gives: those may differ."""
        others = [t for t in side.others if not has_results or t.dtype is None or is_float(t.dtype)]
        if not self.is_split:
            return [tensor for tensor in others if tensor not in self._other_losses]
        weights = (tensor for tensor in side.kept if tensor.trainable)
        forward = reach(weights, made_from) - side.backward
        self.uncompared += [t.name for t in others if t in forward and t not in side.losses]
        return [tensor for tensor in others if tensor not in forward]

    def _add(self, group: ResultGroup, match: Match, label: str = "") -> Tensor:
        """Put two results in a group. Returns the tensor that stands for the reference's there."""
        ours, theirs, our_view, their_view = match
        if not our_view.is_identity or group.pairs.get(ours, theirs) is not theirs:
            ours = view_as_tensor(our_view, ours, self._candidate.backend)
        group.pairs[ours] = self._their_view(their_view, theirs)
        group.labels[ours.name] = our_view.label(label or match.ours.name)
        return group.pairs[ours]

    def _their_view(self, view: TensorView, theirs: Tensor) -> Tensor:
        return theirs if view.is_identity else view_as_tensor(view, theirs, self._reference.backend)

    def _add_all(self, pairs: list[tuple[Tensor, Tensor]], kind: str) -> None:
        for match in starmap(Match, pairs):
            self._add(self.second if match.theirs in self._after_gradients else self.first, match)
            self.results.append(match)
            self._counts[kind] += 1

    def _pair_kept(self, each: StatePair) -> None:
        if (ends := each.ends) is None:
            return
        if each.kind == GRADIENT:
            largest = self._reference.gradient_scales[each.owners.theirs.node.module]
            self.first.scales.module_gradients[self._add(self.first, ends)] = largest
        else:
            old = each.theirs.start and self._their_view(ends.their_view, each.theirs.start)
            self.second.scales.old_values[self._add(self.second, ends, each.ours.name)] = old
        self._counts["gradient" if each.kind == GRADIENT else "update"] += 1


def _reading_line(tensor: Tensor) -> str | None:
    """The text of the line on which Python first read a tensor, if it did."""
    lines = (node.source for node in tensor.consumers if node.op_kind == "read")
    return next((line.code for line in lines if line and line.code), None)


def _grouped(tensors: list[Tensor], key: Callable[[Tensor], object]) -> dict[object, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return groups


def _other_losses(first: RecordedSide, second: RecordedSide, is_split: bool) -> set[Tensor]:
    """The losses of two calls if they differ in number, in batch, or by a loss scaler's factor."""
    scales = [[_scale_of(side, loss) for loss in side.losses] for side in (first, second)]
    differ = all(scales) and (is_split or scales[0] != scales[1])
    return {*first.losses, *second.losses} if differ else set()


def _scale_of(side: RecordedSide, loss: Tensor) -> float:
    """The loss scale: the scalar that a loss was last multiplied by, if no weight leads to it."""
    factors = loss.node.inputs[1:] if loss.node.op_kind == "mul" else ()
    return next(
        (float(side.value(t)) for t in factors if t in side.masks_and_positions and t.shape == ()),
        1.0,
    )


# Numbers that pass through Python


class LoggedNumbers:
    """Keeps the rounding of numbers that pass through Python out of a comparison.

    After `history[step] = loss.item()`, `history` holds the loss's rounding, but no op links the
    two. This tracks how far apart the numbers are that two runs have read so far.
    """

    def __init__(self) -> None:
        #: The share by which a logged number may differ. It is 0 until Python has read one.
        self._allowed = 0.0

    def rounded(
        self, variables: VariableMatches, results: list[Match], drifted: Iterable[Match]
    ) -> list[Match]:
        """The results that come from no variable, and differ no more than what Python has read.

        The `drifted` inputs were computed from variables in earlier calls.
        """
        weights = (t for t in variables.candidate.kept if t.node.role is Role.VARIABLE)
        inputs = [*drifted]
        computed = reach([*weights, *(match.ours for match in inputs)], made_from)
        if any(map(was_read, computed)):
            rtol = narrowest_tolerance(variables.reference.graph, variables.candidate.graph).rtol
            # Programs that have drifted apart read numbers that are further apart than that.
            read = (match for match in (*inputs, *results) if was_read(match.ours))
            gaps = (variables.gap(match) for match in read if match.ours in computed)
            shares = (_WIDENING * gap / norm for gap, norm in gaps if gap < norm)
            self._allowed = max(self._allowed, rtol, *shares)
        logged = (match for match in results if self._allowed and match.ours not in computed)
        tolerance = Tolerance(self._allowed, 0.0)
        return [
            match
            for match in logged
            if 0 < compare(*variables.values(match), tolerance).excess <= 1
        ]


# What a function returns besides its outputs


def narrowest_tolerance(*graphs: Graph) -> Tolerance:
    """The tolerance of the narrowest dtype in these graphs, which bounds what Python read."""
    dtypes = {tensor.dtype for graph in graphs for tensor in graph.tensors.values()}
    return max((Tolerance.of_dtype(d) for d in dtypes if d is not None), default=EXACT)


def attributes_of(graph: Graph) -> dict[str, Tensor]:
    """The tensors within the objects that a recorded call returned, by their paths."""
    aliases = graph.output_aliases.items() if graph.is_recording else ()
    return {path: tensor for path, tensor in aliases if tensor not in graph.outputs}


def unless_uncompared(report: Report, reference: Graph, candidate: Graph) -> Report:
    """The report, or "cannot tell" if it is agreement and something returned was not compared."""
    if report.status == 1:
        return report
    graphs = reference, candidate
    opaque = [*dict.fromkeys(path for graph in graphs for path in graph.opaque)]
    if not (report.extra_outputs or all(graph.is_recording or graph.opaque for graph in graphs)):
        # A model file has only tensors, and leaves out an object such as a cache on purpose.
        report.uncompared += [*attributes_of(reference), *attributes_of(candidate), *opaque]
        return report
    theirs, ours = (attributes_of(graph) | graph.returned for graph in graphs)
    if opaque:
        report.opaque, reason = opaque, f"stepper cannot look into {abridged(opaque)}."
    elif lacking := [path for path in theirs if path not in ours]:
        reason = f"nothing that the candidate returns pairs with {abridged(lacking)}."
    else:
        return report
    summary = f"Cannot tell: {reason} Return the tensors to compare. {report.summary}"
    return replace(report, ok=False, kind="cannot_tell", summary=summary) if report.ok else report


def wrong_return(variables: VariableMatches, limits: Limits) -> Report | None:
    """The finding that two calls whose tensors agree return other numbers, arrays or text.

    Python made those, so no node stands for them and no replay changes them.
    """
    reference, candidate = variables.reference.graph, variables.candidate.graph
    read = map(variables.reference.array, filter(was_read, variables.reference.closure.tensors))
    scales = [scale_of(array) for array in read if array is not None and is_float(array.dtype)]
    inherited = narrowest_tolerance(reference, candidate) if scales else EXACT
    for key, expected in reference.returned.items():
        if (actual := candidate.returned.get(key)) is None:
            continue
        tolerance = max(Tolerance.of([expected, actual]), inherited)
        # A small number, such as a learning rate, is noise only if Python read one that is.
        if not any(scale <= tolerance.atol for scale in scales):
            tolerance = tolerance._replace(atol=min(tolerance.atol, _least_atol(expected)))
        if (difference := compare(expected, actual, limits.over(tolerance))).excess > 1:
            gap = gap_from(key, expected, actual, difference)
            report = Report(False, "The functions return other values.", "mismatch", output_gap=gap)
            report.cause = "their tensors agree, so look at what Python or numpy makes of those"
            return report
    return None


def _least_atol(value: Value) -> float:
    """An `atol` that does not swallow this value, and is no tighter than that of a Python float."""
    array = numbers(value)
    scale = scale_of(array) if array is not None and is_float(array.dtype) else 0.0
    return max(SHARE_OF_SCALE * scale, Tolerance.of([np.float64(0)]).atol)
