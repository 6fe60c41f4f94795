"""Compares two recordings that work on other shapes, where one's tensors are slices of the other's.

A single sample is a slice of a padded batch, and a step with a cache is a slice of a pass over the
whole sequence. The smaller run takes the candidate's place, whichever of the two it is. As in
`search`, a suspect is proved by injection. From there the search goes back for as long as a node's
inputs are what is wrong, and names the first layer that those inputs reach.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import TypeAlias

import numpy as np

from stepper.analysis.diff.judge import gap_of
from stepper.analysis.diff.layouts import (
    TensorView,
    Window,
    distance,
    fits_in,
    numbers,
    shape_of,
    window_at,
    windows_with,
    with_masks_of,
)
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.search import FaultSearch
from stepper.analysis.diff.sides import (
    Reference,
    Side,
    ahead,
    behind,
    data_inputs,
    is_data,
    made_from,
)
from stepper.analysis.diff.weights import shown
from stepper.analysis.report import Compared, Report
from stepper.analysis.tolerance import Limits, compare, compare_arrays, scale_of
from stepper.closure import Closure, reach
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import abridged
from stepper.values.dtypes import Array, is_float, widened

#: Where the smaller run lies in the larger: the offset along an axis, by its size in each run.
Placement: TypeAlias = dict[tuple[int, int], int]

_MOST_COUNTERPARTS = 32
_MOST_OFFSETS = 256
_MOST_SUSPECTS = 96
_GUESSES = 3
_FEW_ELEMENTS = 3
_TRIAL_LENGTH = 24


def fault_on_other_shapes(matching: Matching, wrong: Collection[Tensor]) -> Report | None:
    """Find why the `wrong` outputs differ, where one run's tensors are slices of the other's.

    One sample and a padded batch are such a pair. Returns the report on the fault, or None if
    neither run is a slice of the other or no fault is found.
    """
    reference, limits, watch = matching.reference, matching.limits, matching.watch
    outputs = {ours: matching.outputs[ours] for ours in wrong}
    closures = matching.closure, reference.closure
    counts = {False: count_sliced_ops(*closures), True: count_sliced_ops(*closures[::-1])}
    for is_swapped in sorted(filter(counts.get, counts), key=lambda key: -counts[key]):
        if is_swapped:
            ends = {theirs: ours for ours, theirs in outputs.items()}
            larger = Reference(matching.call, watch)
            sliced = WindowMatching(larger, reference.call, ends, limits, watch)
        else:
            sliced = WindowMatching(reference, matching.call, outputs, limits, watch)
        report = WindowSearch(sliced, is_swapped).report() if sliced.has_slices() else None
        if report is not None:
            return report
    return None


def computes(node: Node) -> bool:
    """Whether a node makes new values, and does not just move or pick them."""
    traits = traits_of(node)
    return node.role is Role.OP and not (traits.layout or traits.selects or traits.joins)


def holds_floats(tensor: Tensor) -> bool:
    """Whether a tensor is declared to have a float dtype."""
    return tensor.dtype is not None and is_float(tensor.dtype)


def _computes_floats(tensor: Tensor) -> bool:
    return computes(tensor.node) and holds_floats(tensor)


def count_sliced_ops(smaller: Closure, larger: Closure) -> int:
    """How many pairs of op and shape only `smaller` has, in a shape that fits within `larger`'s."""
    ours, theirs = (
        {
            (n.op_kind, shape_of(t))
            for n in c.order
            if computes(n) and not n.forward
            for t in n.outputs
        }
        for c in (smaller, larger)
    )
    return sum(any(w == word and fits_in(own, s) for w, s in theirs) for word, own in ours - theirs)


class WindowMatching(Matching):
    """A matching in which a tensor may also be a slice of what the same op gave the reference."""

    def __init__(
        self,
        larger: Reference,
        smaller: Run,
        outputs: Mapping[Tensor, Tensor],
        limits: Limits,
        watch: Stop | None,
    ) -> None:
        #: For each tensor that matches a slice, all the placements that give its values.
        self.placements: dict[Tensor, list[Placement]] = {}
        self._by_word: dict[tuple[str, int], list[Tensor]] = {}
        for tensor in larger.sizes:
            if tensor not in larger.backward:
                self._by_word.setdefault((tensor.node.op_kind, tensor.slot), []).append(tensor)
        super().__init__(larger, smaller, outputs, limits, watch)

    def expected(self, match: Match) -> Value:
        """The larger run's slice, repeated along any axis on which it has one row for all."""
        value = super().expected(match)
        if not match.their_view.window:
            return value
        actual = np.asarray(self.value(match.ours))
        return with_masks_of(actual, np.broadcast_to(value, actual.shape))

    def _propose_by_wiring(self) -> dict[Tensor, Tensor]:
        return {}

    def has_slices(self) -> bool:
        """Whether any computed tensor matches a slice, or the inputs have other shapes."""
        theirs = {t.name: t.shape for t in self.reference.closure.placeholders()}
        is_given = any(theirs.get(t.name, t.shape) != t.shape for t in self.closure.placeholders())
        return is_given or any(computes(tensor.node) for tensor in self.placements)

    def counterparts(self, ours: Tensor) -> list[Tensor]:
        """The tensors of the same op that this one can be or lie in, the likeliest first."""
        node, shape = ours.node, shape_of(ours)

        def can_hold(theirs: Tensor) -> bool:
            # A result that is smaller although its inputs are not comes of other weights.
            inputs = ([*map(shape_of, data_inputs(n))] for n in (node, theirs.node))
            is_explained = shape == shape_of(theirs) or next(inputs) != next(inputs)
            return is_explained or not (computes(node) and node.inputs)

        def doubt(theirs: Tensor) -> tuple[bool, bool]:
            return theirs.node.module != node.module, theirs.node.trace != node.trace

        alike = self._by_word.get((node.op_kind, ours.slot), ())
        fitting = sorted((t for t in alike if fits_in(shape, shape_of(t))), key=doubt)
        fitting = [t for t in fitting if t.node.module == node.module] or fitting
        return [*islice(filter(can_hold, fitting), _MOST_COUNTERPARTS)]

    def windows(self, ours: Tensor, array: Array) -> Iterator[tuple[Tensor, list[Window]]]:
        """The counterparts that hold these values, each with the places where it does."""
        for theirs in self.counterparts(ours):
            whole = self.reference.array(theirs)
            tolerance = self.tolerance(Match(ours, theirs))
            if whole is not None and (found := [*windows_with(array, whole, tolerance)]):
                yield theirs, found

    def _by_value(self, ours: Tensor) -> tuple[Match, float] | None:
        if ours in self.backward or (array := self.array(ours)) is None:
            return None
        if (whole := super()._by_value(ours)) or not holds_floats(ours):
            return whole
        for theirs, windows in self.windows(ours, array):
            self.placements[ours] = [_placement(window, theirs) for window in windows]
            match = Match(ours, theirs, their_view=TensorView(windows[0]))
            return match, compare_arrays(self.expected(match), array, self.tolerance(match)).excess
        return None

    def placement(self, ours: Tensor) -> Placement:
        """Where the data that a tensor is computed from lies in the larger run.

        Position embeddings match too, at the wrong offset if they are wrong. So the earliest
        tensors that come from an input decide. Earlier tokens come in through a cache and have no
        say: of what is concatenated, only the last piece counts.
        """

        def sources(tensor: Tensor) -> list[Tensor]:
            floats = [*filter(holds_floats, tensor.node.inputs)]
            return floats[-1:] if _is_cache(tensor) and tensor is not ours else floats

        parts = self.in_order(reach([ours], sources) & self.placements.keys())
        parts.sort(key=lambda tensor: self.matches[tensor].theirs not in self._from_inputs)
        placed: Placement = {}

        def votes(option: Placement) -> tuple[int, list[int]]:
            agreeing = (any(_is_consistent(option, o) for o in self.placements[t]) for t in parts)
            return sum(agreeing), [*option.values()]

        for tensor in parts:
            options = [
                option for option in self.placements[tensor] if _is_consistent(option, placed)
            ]
            if options and not options[0].keys() <= placed.keys():
                placed |= max(options, key=votes)
        return placed

    def first_misplaced(self, ours: Tensor, placement: Placement) -> Tensor | None:
        """The first ancestor of a tensor that matches at an offset other than `placement`.

        Attention does, if its causal mask lets a step with a cache see only the first token.
        """

        def is_misplaced(tensor: Tensor) -> bool:
            options = self.placements.get(tensor)
            return options is not None and not any(_is_consistent(o, placement) for o in options)

        def sources(tensor: Tensor) -> list[Tensor]:
            inputs = () if _is_cache(tensor) else filter(holds_floats, tensor.node.inputs)
            wrong = (t for t in inputs if t in self.unmatched or is_misplaced(t))
            return [tensor for tensor in wrong if tensor not in self.masks_and_positions]

        found = (t for t in self.in_order(reach([ours], sources)) if computes(t.node))
        return next(filter(is_misplaced, found), None)

    @cached_property
    def _from_inputs(self) -> set[Tensor]:
        return reach(self.reference.closure.placeholders(), made_from)


def windows_at(
    placement: Placement, shape: Sequence[int], whole: Sequence[int]
) -> Iterator[Window]:
    """The windows of one shape within another that a placement allows."""
    if fits_in(shape, whole):
        axes = zip(shape, whole, strict=True)
        offsets = ([placement[a, b]] if (a, b) in placement else range(b - a + 1) for a, b in axes)
        yield from (window_at(at, shape) for at in islice(product(*offsets), _MOST_OFFSETS))


def _is_cache(tensor: Tensor) -> bool:
    return traits_of(tensor.node).joins or tensor.node.op_kind == "scatter"


def _placement(window: Window, whole: Tensor) -> Placement:
    axes = (
        (each.stop - each.start, size, each.start)
        for each, size in zip(window, shape_of(whole), strict=True)
    )
    return {(own, size): offset for own, size, offset in axes if own != size}


def _is_consistent(first: Placement, second: Placement) -> bool:
    return all(second.get(sizes, offset) == offset for sizes, offset in first.items())


class WindowSearch(FaultSearch):
    """The search in the smaller run, which is the reference if the two are swapped."""

    matching: WindowMatching

    def __init__(self, matching: WindowMatching, is_swapped: bool) -> None:
        super().__init__(matching)
        self._is_swapped = is_swapped
        self._placement: Placement = {}

    def report(self) -> Report | None:
        """The finding, if a suspect can be proved."""
        if (end := self._first_proved_slice()) is None:
            return None
        trail = [end]
        while (earlier := self._wrong_input(trail[-1])) is not None:
            trail.append(earlier)
        # Positions and masks are made before the layers, and do no harm until one takes them.
        in_layers = (p for p in trail[::-1] if p.ours not in self.matching.masks_and_positions)
        blamed = next((part for part in in_layers if part.ours.node.inputs), end)
        (_, ours, actual), (_, theirs, expected) = self._sides(blamed)
        cause = self._cause(blamed) if blamed is trail[-1] else self._describe_origin(trail[-1])
        report = Report.parting(ours.node, theirs.node, cause, ours)
        tolerance = self.matching.tolerance(blamed)
        report.local_gap = gap_of(ours.name, expected, actual, tolerance)
        report.compared = Compared(report.local_gap, expected, actual)
        origin = self._sides(trail[-1])[0][1]
        report.differing_inputs = [origin.name] * (origin.node.role is Role.PLACEHOLDER)
        report.paired, report.unpaired = len(self.matching.matches), len(self.matching.unmatched)
        return report

    def _sides(self, part: Match) -> list[tuple[Side, Tensor, Array]]:
        """The user's candidate and then the user's reference, each with its tensor and values."""
        smaller = self.matching, part.ours, self.matching.value(part.ours)
        larger = self._reference, part.theirs, self.matching.expected(part)
        return [larger, smaller] if self._is_swapped else [smaller, larger]

    # The first wrong tensor

    def _first_proved_slice(self) -> Match | None:
        """The first tensor that makes later ones match when it is given the larger run's slice."""
        matching = self.matching
        forward = (tensor for tensor in matching.outputs if not matching.is_backward(tensor))
        wrong = matching.unmatched.intersection(forward)
        lost = behind(wrong, matching.unmatched)
        suspects = matching.in_order(filter(_computes_floats, lost - matching.masks_and_positions))
        unproved: list[Match] = []
        for ours in suspects[:_MOST_SUSPECTS]:
            self._placement = matching.placement(ours)
            later = matching.in_order(ahead([ours], lost))[1 : _TRIAL_LENGTH + 1]
            for theirs in matching.counterparts(ours)[:_GUESSES]:
                if (part := self._slice(ours, theirs)) is None or self.matching.holds(part):
                    continue
                is_end = ours in wrong and self._matches_again(part, ours, matching.expected(part))
                if is_end or self._proves(part, later, self._matches_again, wrong):
                    return self._earliest_layer_with_same_fault(part, unproved)
                unproved.append(part)
        return None

    def _earliest_layer_with_same_fault(self, proved: Match, unproved: list[Match]) -> Match:
        """If every layer runs the same faulty line, report the first.

        Where attention is a single node, injection can prove a missing mask only in the last layer.
        """
        node = proved.ours.node
        for part in unproved:
            other = part.ours.node
            if (other.op, other.trace) == (node.op, node.trace) and other.module != node.module:
                placement = self._placement
                self._placement = self.matching.placement(part.ours)
                if self._depends_on_other_elements(part):
                    return part
                self._placement = placement
        return proved

    def _matches_again(self, guess: Match, ours: Tensor, value: Value) -> bool:
        """Whether a later tensor matches with the `value` that an injected guess gave it."""
        matching = self.matching
        if (theirs := matching.outputs.get(ours)) is not None:
            return matching.agrees(Match(ours, theirs), value)
        array = numbers(value)
        if array is None or not (ours in matching.unmatched and _computes_floats(ours)):
            return False
        # A single number, such as a row's mean, can be met by chance.
        return array.size > _FEW_ELEMENTS and any(matching.windows(ours, array))

    def _slice(self, ours: Tensor, theirs: Tensor) -> Match | None:
        """The slice of `theirs` that `ours` should be: of those that can be, the nearest."""
        actual, whole = self.matching.array(ours), self._reference.array(theirs)
        if actual is None or whole is None or actual.ndim != whole.ndim:
            return None
        # One run may have positions for each sample, where the other has one row for all.
        sizes = zip(actual.shape, whole.shape, strict=True)
        whole = np.broadcast_to(whole, [own if size == 1 else size for own, size in sizes])
        windows = windows_at(self._placement, actual.shape, whole.shape)
        window = min(windows, key=lambda each: distance(whole[each], actual), default=None)
        return None if window is None else Match(ours, theirs, their_view=TensorView(window))

    # Going back

    def _wrong_input(self, end: Match) -> Match | None:
        """The first wrong input of a node that is right when all its inputs are."""
        ours, theirs = end.ours, end.theirs
        if ours.node.op_kind != theirs.node.op_kind:
            return None
        wrong, nodes = [], {ours.node}
        for mine, right in zip(ours.node.inputs, theirs.node.inputs, strict=False):
            # The two shapes may take other changes of layout on the way.
            copies = _layouts_behind(mine) if is_data(mine) else []
            options = (self._slice(a, b) for a in copies for b in _layouts_behind(right))
            parts = [part for part in options if part is not None]
            if parts and not any(map(self.matching.holds, parts)):
                wrong.append(parts[-1])
                nodes.update(copy.node for copy in copies[: copies.index(parts[-1].ours)])
        if not wrong:
            return None
        replaced = {part.ours: self.matching.expected(part) for part in wrong}
        result = self.matching.result(self.matching.closure.sorted(nodes), replaced, ours)
        if self.matching.agrees(end, result):
            return wrong[0]
        # A linear layer flattens the positions, so the way back through it has no windows.
        first = self.matching.first_misplaced(ours, self._placement)
        if first is None or first is ours:
            return None
        return self._slice(first, self.matching.matches[first].theirs)

    # The cause

    def _describe_origin(self, part: Match) -> str:
        """The cause for a layer that is given wrong positions or a wrong mask: where they begin."""
        (side, ours, actual), (_, _, expected) = self._sides(part)
        graph = side.closure.graph
        copies = ahead([ours], {t for t in side.masks_and_positions if traits_of(t.node).layout})
        name = next((n for n, t in graph.input_aliases.items() if t in copies), ours.name)
        with np.errstate(all="ignore"):
            differs = np.asarray(widened(actual) != widened(expected))
        held, right = (
            abridged([*map(shown, a[differs][:64].tolist())], most=6) for a in (actual, expected)
        )
        text = f"what it takes comes from {name}, which has {held} where the reference has {right}"
        return f"{text}, made at {ours.node.source}" if ours.node.source else text

    def _cause(self, part: Match) -> str:
        """The cause for a node that is wrong although its inputs are right, or "" if unknown."""
        (_, ours, _), (_, theirs, _) = self._sides(part)
        node, other = ours.node, theirs.node
        if node.op_kind != other.op_kind:
            return f"it is {node.op} where the reference has {other.op}"
        if self._depends_on_other_elements(part):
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

    def _depends_on_other_elements(self, end: Match) -> bool:
        """Whether a slice of the larger run changes when its inputs change outside their slices."""
        ours, theirs = end.ours, end.theirs
        random, changed = np.random.default_rng(0), {}
        for mine, right in zip(ours.node.inputs, theirs.node.inputs, strict=False):
            if (
                holds_floats(right)
                and (part := self._slice(mine, right))
                and self.matching.holds(part)
            ):
                whole = widened(self._reference.value(right))
                noise = np.asarray(random.normal(0, scale_of(whole), whole.shape))
                noise[part.their_view.window] = 0
                changed[right] = whole + noise
        result = numbers(self._reference.result([theirs.node], changed, theirs))
        if result is None:
            return False
        before, after = map(end.their_view.of, (self._reference.value(theirs), result))
        return compare(before, after, self.matching.tolerance(end)).excess > 1


def _layouts_behind(tensor: Tensor) -> list[Tensor]:
    """A tensor, and those that it is only another layout of, the nearest first."""
    copies = [tensor]
    while traits_of(node := copies[-1].node).layout and node.inputs:
        copies.append(node.inputs[0])
    return copies
