"""Finds the fault between two runs that work on other shapes.

As in `search`, a suspect is proved by injecting the other run's values. From there the search goes
back for as long as a node's inputs are what is wrong, and names the first layer that they reach.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.alignment import is_data
from stepper.analysis.diff.gaps import gap_of
from stepper.analysis.diff.layouts import distance, numbers, with_masks_of
from stepper.analysis.diff.parts import (
    PartPairing,
    Placement,
    computes,
    count_parts,
    holds_floats,
    windows_at,
)
from stepper.analysis.diff.reference import Reference
from stepper.analysis.diff.search import FaultSearch, Guess
from stepper.analysis.diff.sides import Side, ahead, behind
from stepper.analysis.diff.weights import shown
from stepper.analysis.diff.windows import Window
from stepper.analysis.report import Compared, Report
from stepper.analysis.tolerance import Limits, compare, scale_of
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Role, Tensor, Value
from stepper.text import abridged
from stepper.values.dtypes import Array, widened

_MOST_SUSPECTS = 96
_GUESSES = 3
_FEW_ELEMENTS = 3
_TRIAL_LENGTH = 24


def fault_in_parts(
    reference: Reference,
    candidate: Run,
    outputs: Mapping[Tensor, Tensor],
    limits: Limits,
    watch: Stop | None,
) -> Report | None:
    """The fault behind these outputs, if one run computes parts of the other's tensors."""
    closures = candidate.closure, reference.closure
    counts = {False: count_parts(*closures), True: count_parts(*closures[::-1])}
    for is_swapped in sorted(filter(counts.get, counts), key=lambda key: -counts[key]):
        if is_swapped:
            ends = {theirs: ours for ours, theirs in outputs.items()}
            pairing = PartPairing(Reference(candidate, watch), reference.call, ends, limits)
        else:
            pairing = PartPairing(reference, candidate, outputs, limits)
        pairing.advance(watch)
        report = PartSearch(pairing, watch, is_swapped).report() if pairing.has_parts() else None
        if report is not None:
            return report
    return None


class Part(NamedTuple):
    """That a tensor of the smaller run should have the values of a window of the larger's."""

    guess: Guess
    window: Window


class PartSearch(FaultSearch):
    """The search in the smaller run, which is the reference if the two are swapped."""

    pairing: PartPairing

    def __init__(self, pairing: PartPairing, watch: Stop | None, is_swapped: bool) -> None:
        super().__init__(pairing, watch)
        self._is_swapped = is_swapped
        self._placement: Placement = {}

    def report(self) -> Report | None:
        """The finding, if a suspect can be proved."""
        if (end := self._first_part()) is None:
            return None
        trail = [end]
        while (earlier := self._wrong_input(trail[-1])) is not None:
            trail.append(earlier)
        # Positions and masks are made before the layers, and do no harm until one takes them.
        layers = (
            p
            for p in trail[::-1]
            if p.guess.ours.node.inputs and p.guess.ours not in self.pairing.tables
        )
        blamed = next(layers, end)
        (_, ours, actual), (_, theirs, expected) = self._sides(blamed)
        cause = self._cause(blamed) if blamed is trail[-1] else self._origin(trail[-1])
        report = Report.parting(ours.node, theirs.node, cause, ours)
        tolerance = self.pairing.tolerance(blamed.guess.theirs, blamed.guess.ours)
        report.local_gap = gap_of(ours.name, expected, actual, tolerance)
        report.compared = Compared(report.local_gap, expected, actual)
        origin = self._sides(trail[-1])[0][1]
        report.differing_inputs = [origin.name] * (origin.node.role is Role.PLACEHOLDER)
        report.paired, report.unpaired = len(self.pairing.pairs), len(self.pairing.unpaired)
        return report

    def _sides(self, part: Part) -> list[tuple[Side, Tensor, Array]]:
        """The real candidate and then the real reference, each with its tensor and those values."""
        ours, theirs, expected = part.guess
        smaller, larger = (
            (self.pairing, ours, self.pairing.value(ours)),
            (self._reference, theirs, expected),
        )
        return [larger, smaller] if self._is_swapped else [smaller, larger]

    # The first wrong tensor

    def _first_part(self) -> Part | None:
        pairing = self.pairing
        wrong = [t for t in pairing.outputs if t in pairing.unpaired and not pairing.is_backward(t)]
        lost = behind(wrong, pairing.unpaired)
        suspects = [
            t
            for t in pairing.in_order(lost - pairing.tables)
            if computes(t.node) and holds_floats(t)
        ]
        unproved: list[Part] = []
        for ours in suspects[:_MOST_SUSPECTS]:
            self._placement = pairing.placement(ours)
            later = pairing.in_order(ahead([ours], lost))[1 : _TRIAL_LENGTH + 1]
            for theirs in pairing.counterparts(ours)[:_GUESSES]:
                if (part := self._part(ours, theirs)) is None or self._is_right(part):
                    continue
                is_end = ours in wrong and self._pairs_again(part.guess, ours, part.guess.expected)
                if is_end or self._proves(part.guess, later, self._pairs_again, wrong):
                    return self._first_alike(part, unproved)
                unproved.append(part)
        return None

    def _first_alike(self, proved: Part, unproved: list[Part]) -> Part:
        """A mask that all layers lack can be proved only in the last, if each is a single node."""
        node = proved.guess.ours.node
        for part in unproved:
            other = part.guess.ours.node
            if (other.op, other.trace) == (node.op, node.trace) and other.module != node.module:
                placement, self._placement = (
                    self._placement,
                    self.pairing.placement(part.guess.ours),
                )
                if self._takes_in_the_rest(part):
                    return part
                self._placement = placement
        return proved

    def _pairs_again(self, guess: Guess, ours: Tensor, value: Value) -> bool:
        pairing = self.pairing
        if (theirs := pairing.outputs.get(ours)) is not None:
            return self._agrees(Guess(ours, theirs, self._reference.value(theirs)), value)
        array = numbers(value)
        if array is None or not (
            ours in pairing.unpaired and computes(ours.node) and holds_floats(ours)
        ):
            return False
        # A single number, such as a row's mean, can be met by chance.
        return array.size > _FEW_ELEMENTS and any(pairing.windows(ours, array))

    def _part(self, ours: Tensor, theirs: Tensor) -> Part | None:
        """The window of a tensor that a smaller one should be. Of several, the nearest."""
        actual, whole = self.pairing.array(ours), self._reference.array(theirs)
        if actual is None or whole is None or actual.ndim != whole.ndim:
            return None
        # One run may have positions for each sample, where the other has one row for all.
        sizes = zip(actual.shape, whole.shape, strict=True)
        whole = np.broadcast_to(whole, [own if size == 1 else size for own, size in sizes])
        windows = windows_at(self._placement, actual.shape, whole.shape)
        window = min(windows, key=lambda each: distance(whole[each], actual), default=None)
        if window is None:
            return None
        return Part(Guess(ours, theirs, with_masks_of(actual, np.asarray(whole[window]))), window)

    def _is_right(self, part: Part) -> bool:
        return self._agrees(part.guess, self.pairing.value(part.guess.ours))

    # Going back

    def _wrong_input(self, end: Part) -> Part | None:
        """The first wrong input of a node that is right when all its inputs are."""
        ours, theirs, _ = end.guess
        if ours.node.word != theirs.node.word:
            return None
        wrong, nodes = [], {ours.node}
        for mine, right in zip(ours.node.inputs, theirs.node.inputs, strict=False):
            # The two shapes may take other changes of layout on the way.
            copies = _layouts_behind(mine) if is_data(mine) else []
            options = (self._part(a, b) for a in copies for b in _layouts_behind(right))
            parts = [part for part in options if part is not None]
            if parts and not any(map(self._is_right, parts)):
                wrong.append(parts[-1])
                nodes.update(copy.node for copy in copies[: copies.index(parts[-1].guess.ours)])
        if not wrong:
            return None
        replaced = {part.guess.ours: part.guess.expected for part in wrong}
        result = self.pairing.result(self.pairing.closure.sorted(nodes), replaced, ours)
        if self._agrees(end.guess, result):
            return wrong[0]
        # A linear layer flattens the positions, so the way back through it has no windows.
        first = self.pairing.first_misplaced(ours, self._placement)
        return self._part(first, self.pairing.pairs[first]) if first and first is not ours else None

    # The cause

    def _origin(self, part: Part) -> str:
        (side, ours, actual), (_, _, expected) = self._sides(part)
        graph = side.closure.graph
        copies = ahead([ours], {t for t in side.tables if traits_of(t.node).layout})
        name = next((n for n, t in graph.input_aliases.items() if t in copies), ours.name)
        with np.errstate(all="ignore"):
            differs = np.asarray(widened(actual) != widened(expected))
        held, right = (
            abridged([*map(shown, a[differs][:64].tolist())], most=6) for a in (actual, expected)
        )
        text = f"what it takes comes from {name}, which has {held} where the reference has {right}"
        return f"{text}, made at {ours.node.source}" if ours.node.source else text

    def _cause(self, part: Part) -> str:
        (_, ours, _), (_, theirs, _) = self._sides(part)
        node, other = ours.node, theirs.node
        if node.word != other.word:
            return f"it is {node.op} where the reference has {other.op}"
        if self._takes_in_the_rest(part):
            larger, smaller = ("candidate", "reference")[:: 1 if self._is_swapped else -1]
            return (
                f"in the {larger} it depends on elements that the {smaller} does not have, "
                "such as padding, later positions or other samples"
            )
        # Sizes and switches may rightly differ with the shapes.
        changes = [
            f"{name} is {shown(value)}, not {shown(other.attrs[name])}"
            for name, value in node.attrs.items()
            if isinstance(value, float) and other.attrs.get(name, value) != value
        ]
        return f"its attribute {', '.join(changes)}" if changes else ""

    def _takes_in_the_rest(self, end: Part) -> bool:
        """Whether the larger run's window changes with its inputs' elements outside theirs."""
        ours, theirs, _ = end.guess
        random, changed = np.random.default_rng(0), {}
        for mine, right in zip(ours.node.inputs, theirs.node.inputs, strict=False):
            if holds_floats(right) and (part := self._part(mine, right)) and self._is_right(part):
                whole = widened(self._reference.value(right))
                noise = np.asarray(random.normal(0, scale_of(whole), whole.shape))
                noise[part.window] = 0
                changed[right] = whole + noise
        result = numbers(self._reference.result([theirs.node], changed, theirs))
        before, tolerance = self._reference.value(theirs), self.pairing.tolerance(theirs, ours)
        return (
            result is not None
            and compare(before[end.window], result[end.window], tolerance).excess > 1
        )


def _layouts_behind(tensor: Tensor) -> list[Tensor]:
    """A tensor, and those that it is only another layout of, the nearest first."""
    copies = [tensor]
    while traits_of(node := copies[-1].node).layout and node.inputs:
        copies.append(node.inputs[0])
    return copies
