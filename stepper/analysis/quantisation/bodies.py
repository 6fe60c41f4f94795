"""Unrolls the loops and branches that have quantised nodes, so that each node can be judged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stepper.analysis.diff.bodies import Unrolled
from stepper.analysis.diff.sides import Reference, Side
from stepper.analysis.quantisation.codes import Codes
from stepper.analysis.quantisation.layers import Layer, Layers, RankedLayer, rank
from stepper.analysis.quantisation.match import Segments
from stepper.analysis.quantisation.noise import ExpectedOutputs
from stepper.analysis.report import Site
from stepper.engine.capabilities import QuantisedOp, QuantisedTensor, quantised_op
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.graph import Node, Role, Tensor

# What a fault costs the outputs is measured in so many passes, which stand for the others.
_MOST_PASSES = 8


class UnrolledModels:
    """Both models as graphs with no loop or branch: a body is copied for each pass that it ran."""

    def __init__(
        self, reference: Run, candidate: Run, outputs: Mapping[Tensor, Tensor], watch: Stop | None
    ) -> None:
        self._backend = candidate.backend
        #: One for each level of bodies within bodies, the outermost first.
        self._theirs: list[Unrolled] = []
        self._ours: list[Unrolled] = []
        ours, theirs = [*outputs], [*outputs.values()]
        while Codes(candidate, self._quantised_op).quantised_bodies:
            self._theirs.append(_unrolled(reference, theirs, watch))
            self._ours.append(_unrolled(candidate, ours, watch))
            reference, theirs = self._theirs[-1].call, self._theirs[-1].ends
            candidate, ours = self._ours[-1].call, self._ours[-1].ends
        self._reference, self._candidate = Reference(reference, watch), candidate
        self.codes = Codes(candidate, self._quantised_op)
        #: The reference's copy for the copy of each of the candidate's outputs, in their order.
        self.outputs = dict(zip(ours, theirs, strict=True))
        self._passes = _passes(self._ours, candidate) | _passes(self._theirs, reference)

    def segments(self) -> Segments:
        """A run that cuts the unrolled candidate into segments. It has yet to begin."""
        return Segments(
            self._reference, self._candidate, self.codes, self.outputs, {}, self._may_match
        )

    def _may_match(self, ours: Tensor, theirs: Tensor) -> bool:
        """False for different passes of one loop, whose values are much alike once it converges."""
        mine, other = self._passes[ours.node], self._passes[theirs.node]
        return mine == other or not (mine and other and mine[0][0] == other[0][0])

    def site_of(self, node: Node) -> Site:
        """Where in the candidate's own graph a node of the unrolled one was copied from."""
        return _original(self._ours, node)

    def their_original(self, node: Node) -> Node:
        """The node that one of the unrolled reference's was copied from."""
        return _original(self._theirs, node).node

    def faulty(
        self, layers: Layers, outputs: ExpectedOutputs, watch: Stop | None
    ) -> Iterator[RankedLayer]:
        """Each faulty node in a body, at the first pass that shows it, with all passes' cost."""
        by_node: dict[Node, list[Layer]] = {}
        for segment, layer in layers.of_segment.items():
            site = self.site_of(segment.core)
            # An output is matched even if rounding has led to another number of passes.
            is_other_iteration = not self._may_match(
                segment.end, layers.segments.matches[segment.end].theirs
            )
            if site.path and not (segment.is_explained or is_other_iteration):
                by_node.setdefault(site.node, []).append(layer)
        for passes in by_node.values():
            places = np.linspace(0, len(passes) - 1, min(len(passes), _MOST_PASSES), dtype=int)
            if ranked := rank(layers, [passes[at] for at in places], outputs, watch):
                noise = np.mean([10 ** (-each.row["output_db"] / 10) for each in ranked])
                first = min(ranked, key=lambda each: passes.index(each.layer))
                first.row["output_db"] = -10 * math.log10(noise * len(passes))
                yield first

    def _quantised_op(self, node: Node) -> QuantisedOp | None:
        original = self.site_of(node).node
        if node.role is not Role.OP or (op := quantised_op(self._backend, original)) is None:
            return None
        ends = (*original.inputs, *original.outputs), (*node.inputs, *node.outputs)
        copies: dict[Tensor | None, Tensor] = dict(zip(*ends, strict=True))

        def copied(coded: QuantisedTensor) -> QuantisedTensor:
            scale, zero_point = copies.get(coded.scale), copies.get(coded.zero_point)
            return coded._replace(codes=copies[coded.codes], scale=scale, zero_point=zero_point)

        gives = op.gives and copied(op.gives)
        return op._replace(
            takes=[*map(copied, op.takes)], gives=gives, rounds=copies.get(op.rounds)
        )


def _unrolled(call: Run, ends: Sequence[Tensor], watch: Stop | None) -> Unrolled:
    side, closure = Side(call, muted=True), call.closure
    side.run.advance(watch)
    computed = (node for node in closure.order if node.role in (Role.OP, Role.EFFECT))
    nodes = [n for n in computed if n not in closure.cut and n in side.run.root.done]
    return Unrolled(side, nodes, ends, watch, names_passes=True)


def _passes(levels: Sequence[Unrolled], call: Run) -> dict[Node, list[tuple[str, int]]]:
    """For each node, the loops and branches around it by name, and their passes."""
    paths = {node: _original(levels, node).path for node in call.closure.order}
    return {node: [(p.node.name, p.iteration) for p in path] for node, path in paths.items()}


def _original(levels: Sequence[Unrolled], node: Node) -> Site:
    site = Site((), node)
    for level in reversed(levels):
        site = level.original(site)
    return site
