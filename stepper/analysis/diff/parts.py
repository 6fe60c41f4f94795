"""Pairs two runs that work on other shapes: each tensor of the smaller is a window of the larger's.

One sample lies so in a padded batch, and a step with a cache in a pass over the whole sequence.
The smaller run takes the candidate's place in the pairing, whichever of the two it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import TypeAlias

from stepper.analysis.diff.alignment import data_inputs
from stepper.analysis.diff.pairing import Match, Pairing
from stepper.analysis.diff.reference import Reference
from stepper.analysis.diff.sides import made_from
from stepper.analysis.diff.windows import Window, fits_in, shape_of, window_at, windows_with
from stepper.analysis.tolerance import Limits, compare_arrays
from stepper.closure import Closure, reach
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor
from stepper.values.dtypes import Array, is_float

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


class PartPairing(Pairing):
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

    def _by_value(self, ours: Tensor) -> Match | None:
        if ours in self.backward or (array := self.array(ours)) is None:
            return None
        if (match := super()._by_value(ours)) or not holds_floats(ours):
            return match
        for theirs, windows in self.windows(ours, array):
            self.parts[ours] = [_placement(window, theirs) for window in windows]
            part = self.reference.value(theirs)[windows[0]]
            return Match(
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
