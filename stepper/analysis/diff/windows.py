"""Pairs two runs that work on other shapes: each tensor of the smaller is a window of the larger's.

One sample lies so in a padded batch, and a step with a cache in a pass over the whole sequence.
The smaller run takes the candidate's place in the pairing, whichever of the two it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple, TypeAlias

import numpy as np

from stepper.analysis.diff.judge import gap_of
from stepper.analysis.diff.layouts import (
    Window,
    distance,
    fits_in,
    numbers,
    shape_of,
    window_at,
    windows_with,
    with_masks_of,
)
from stepper.analysis.diff.match import Matching, _Found
from stepper.analysis.diff.search import FaultSearch, Guess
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

#: Where the smaller run lies in the larger. For an axis's size in each, the offset.
Placement: TypeAlias = dict[tuple[int, int], int]

_MOST_COUNTERPARTS = 32
_MOST_OFFSETS = 256


def computes(node: Node) -> bool:
    """Whether a node makes new values, and does not just move or pick them."""
    traits = traits_of(node)
    return node.role is Role.OP and not (traits.layout or traits.selects or traits.joins)


def holds_floats(tensor: Tensor) -> bool:
    """Whether a tensor is declared to."""
    return tensor.dtype is not None and is_float(tensor.dtype)


def count_parts(smaller: Closure, larger: Closure) -> int:
    """How many kinds of result one run has only in a shape that fits within the other's."""
    ours, theirs = (
        {(n.word, shape_of(t)) for n in c.order if computes(n) and not n.forward for t in n.outputs}
        for c in (smaller, larger)
    )
    return sum(any(w == word and fits_in(own, s) for w, s in theirs) for word, own in ours - theirs)


class WindowMatching(Matching):
    """A pairing in which a tensor may also be a window of what the same op gave the reference."""

    def __init__(
        self, larger: Reference, smaller: Run, outputs: Mapping[Tensor, Tensor], limits: Limits
    ) -> None:
        super().__init__(larger, smaller, {}, outputs, limits)
        #: For each tensor that is a part of its pair, all the placements that give its values.
        self.parts: dict[Tensor, list[Placement]] = {}
        self._by_word: dict[tuple[str, int], list[Tensor]] = {}
        for tensor in larger.sizes:
            if tensor not in larger.backward:
                self._by_word.setdefault((tensor.node.word, tensor.slot), []).append(tensor)

    def has_parts(self) -> bool:
        """Whether the runs do compute the same on other shapes, or are at least given such."""
        theirs = {t.name: t.shape for t in self.reference.closure.placeholders()}
        is_given = any(theirs.get(t.name, t.shape) != t.shape for t in self.closure.placeholders())
        return is_given or any(computes(tensor.node) for tensor in self.parts)

    def counterparts(self, ours: Tensor) -> list[Tensor]:
        """The tensors of the same op that this one can be or lie in, the likeliest first."""
        node, shape, position = ours.node, shape_of(ours), self.reference.closure.position
        earlier = (self.pairs.get(t) for t in self._latest_paired(ours))
        after = max((position[t.node] for t in earlier if t is not None), default=-1)

        def can_hold(theirs: Tensor) -> bool:
            # A result that is smaller although its inputs are not comes of other weights.
            inputs = ([*map(shape_of, data_inputs(n))] for n in (node, theirs.node))
            is_explained = shape == shape_of(theirs) or next(inputs) != next(inputs)
            return is_explained or not (computes(node) and node.inputs)

        def doubt(theirs: Tensor) -> tuple[bool, bool, bool]:
            other = theirs.node
            return other.module != node.module, position[other] <= after, other.trace != node.trace

        alike = self._by_word.get((node.word, ours.slot), ())
        fitting = sorted((t for t in alike if fits_in(shape, shape_of(t))), key=doubt)
        fitting = [t for t in fitting if t.node.module == node.module] or fitting
        return [*islice(filter(can_hold, fitting), _MOST_COUNTERPARTS)]

    def _latest_paired(self, ours: Tensor) -> list[Tensor]:
        """The nearest tensors that pair on the way back along each node's first float."""
        while inputs := [*filter(holds_floats, data_inputs(ours.node))]:
            if (ours := inputs[0]) in self.pairs:
                return [ours]
        return []

    def windows(self, ours: Tensor, array: Array) -> Iterator[tuple[Tensor, list[Window]]]:
        """The counterparts that hold these values, each with the places where it does."""
        for theirs in self.counterparts(ours):
            whole = self.reference.array(theirs)
            tolerance = self.tolerance(theirs, ours)
            if whole is not None and (found := [*windows_with(array, whole, tolerance)]):
                yield theirs, found

    def _by_value(self, ours: Tensor) -> _Found | None:
        if ours in self.backward or (array := self.array(ours)) is None:
            return None
        if (match := super()._by_value(ours)) or not holds_floats(ours):
            return match
        for theirs, windows in self.windows(ours, array):
            self.parts[ours] = [_placement(window, theirs) for window in windows]
            part = self.reference.value(theirs)[windows[0]]
            return _Found(
                theirs, part, True, compare_arrays(part, array, self.tolerance(theirs, ours)).excess
            )
        return None

    def placement(self, ours: Tensor) -> Placement:
        """Where the data that a tensor is computed from lies.

        Positions pair too, in the wrong place if they are wrong. So what comes from an input and
        comes first decides. Other steps of the sequence come in through a cache, and have no say:
        of what is joined, only the last piece counts.
        """

        def sources(tensor: Tensor) -> list[Tensor]:
            floats = [*filter(holds_floats, tensor.node.inputs)]
            return floats[-1:] if _is_cache(tensor) and tensor is not ours else floats

        parts = self.in_order(reach([ours], sources) & self.parts.keys())
        parts.sort(key=lambda tensor: self.pairs[tensor] not in self._from_inputs)
        placed: Placement = {}

        def votes(option: Placement) -> tuple[int, list[int]]:
            agreeing = (any(_is_consistent(option, o) for o in self.parts[t]) for t in parts)
            return sum(agreeing), [*option.values()]

        for tensor in parts:
            options = [option for option in self.parts[tensor] if _is_consistent(option, placed)]
            if options and not options[0].keys() <= placed.keys():
                placed |= max(options, key=votes)
        return placed

    def first_misplaced(self, ours: Tensor, placement: Placement) -> Tensor | None:
        """The first tensor on the way to this one that has the values of another position.

        So has attention whose causal mask lets a step with a cache see only the first token.
        """

        def is_misplaced(tensor: Tensor) -> bool:
            options = self.parts.get(tensor)
            return options is not None and not any(_is_consistent(o, placement) for o in options)

        def sources(tensor: Tensor) -> list[Tensor]:
            inputs = () if _is_cache(tensor) else filter(holds_floats, tensor.node.inputs)
            wrong = (t for t in inputs if t in self.unpaired or is_misplaced(t))
            return [tensor for tensor in wrong if tensor not in self.tables]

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
    return traits_of(tensor.node).joins or tensor.node.word == "scatter"


def _placement(window: Window, whole: Tensor) -> Placement:
    axes = (
        (each.stop - each.start, size, each.start)
        for each, size in zip(window, shape_of(whole), strict=True)
    )
    return {(own, size): offset for own, size, offset in axes if own != size}


def _is_consistent(first: Placement, second: Placement) -> bool:
    return all(second.get(sizes, offset) == offset for sizes, offset in first.items())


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
            matching = WindowMatching(Reference(candidate, watch), reference.call, ends, limits)
        else:
            matching = WindowMatching(reference, candidate, outputs, limits)
        matching.advance(watch)
        report = (
            WindowSearch(matching, watch, is_swapped).report() if matching.has_parts() else None
        )
        if report is not None:
            return report
    return None


class Part(NamedTuple):
    """That a tensor of the smaller run should have the values of a window of the larger's."""

    guess: Guess
    window: Window


class WindowSearch(FaultSearch):
    """The search in the smaller run, which is the reference if the two are swapped."""

    matching: WindowMatching

    def __init__(self, matching: WindowMatching, watch: Stop | None, is_swapped: bool) -> None:
        super().__init__(matching, watch)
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
            if p.guess.ours.node.inputs and p.guess.ours not in self.matching.tables
        )
        blamed = next(layers, end)
        (_, ours, actual), (_, theirs, expected) = self._sides(blamed)
        cause = self._cause(blamed) if blamed is trail[-1] else self._origin(trail[-1])
        report = Report.parting(ours.node, theirs.node, cause, ours)
        tolerance = self.matching.tolerance(blamed.guess.theirs, blamed.guess.ours)
        report.local_gap = gap_of(ours.name, expected, actual, tolerance)
        report.compared = Compared(report.local_gap, expected, actual)
        origin = self._sides(trail[-1])[0][1]
        report.differing_inputs = [origin.name] * (origin.node.role is Role.PLACEHOLDER)
        report.paired, report.unpaired = len(self.matching.pairs), len(self.matching.unpaired)
        return report

    def _sides(self, part: Part) -> list[tuple[Side, Tensor, Array]]:
        """The real candidate and then the real reference, each with its tensor and those values."""
        ours, theirs, expected = part.guess
        smaller, larger = (
            (self.matching, ours, self.matching.value(ours)),
            (self._reference, theirs, expected),
        )
        return [larger, smaller] if self._is_swapped else [smaller, larger]

    # The first wrong tensor

    def _first_part(self) -> Part | None:
        matching = self.matching
        wrong = [
            t for t in matching.outputs if t in matching.unpaired and not matching.is_backward(t)
        ]
        lost = behind(wrong, matching.unpaired)
        suspects = [
            t
            for t in matching.in_order(lost - matching.tables)
            if computes(t.node) and holds_floats(t)
        ]
        unproved: list[Part] = []
        for ours in suspects[:_MOST_SUSPECTS]:
            self._placement = matching.placement(ours)
            later = matching.in_order(ahead([ours], lost))[1 : _TRIAL_LENGTH + 1]
            for theirs in matching.counterparts(ours)[:_GUESSES]:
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
                    self.matching.placement(part.guess.ours),
                )
                if self._takes_in_the_rest(part):
                    return part
                self._placement = placement
        return proved

    def _pairs_again(self, guess: Guess, ours: Tensor, value: Value) -> bool:
        matching = self.matching
        if (theirs := matching.outputs.get(ours)) is not None:
            return self._agrees(Guess(ours, theirs, self._reference.value(theirs)), value)
        array = numbers(value)
        if array is None or not (
            ours in matching.unpaired and computes(ours.node) and holds_floats(ours)
        ):
            return False
        # A single number, such as a row's mean, can be met by chance.
        return array.size > _FEW_ELEMENTS and any(matching.windows(ours, array))

    def _part(self, ours: Tensor, theirs: Tensor) -> Part | None:
        """The window of a tensor that a smaller one should be. Of several, the nearest."""
        actual, whole = self.matching.array(ours), self._reference.array(theirs)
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
        return self._agrees(part.guess, self.matching.value(part.guess.ours))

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
        result = self.matching.result(self.matching.closure.sorted(nodes), replaced, ours)
        if self._agrees(end.guess, result):
            return wrong[0]
        # A linear layer flattens the positions, so the way back through it has no windows.
        first = self.matching.first_misplaced(ours, self._placement)
        return (
            self._part(first, self.matching.pairs[first]) if first and first is not ours else None
        )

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
        before, tolerance = self._reference.value(theirs), self.matching.tolerance(theirs, ours)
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
