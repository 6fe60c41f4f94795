"""A stretch of the quantised model that does what a stretch of the reference does."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from stepper.analysis.quantisation.codes import Codes
from stepper.engine.traits import traits_of
from stepper.graph import Node, Tensor


@dataclass(eq=False)
class Step:
    """The candidate's nodes that lead to a tensor from the last ones that pair."""

    end: Tensor
    nodes: list[Node]
    inputs: list[Tensor]
    codes: Codes
    #: Whether rounding explains the difference from the reference.
    is_explained: bool = True

    @cached_property
    def weights(self) -> list[Tensor]:
        """The quantised weights that it uses."""
        behind = self.codes.weight_behind
        return [*dict.fromkeys(behind[t] for n in self.nodes for t in n.inputs if t in behind)]

    @cached_property
    def core(self) -> Node:
        """The node that it is named after: the one with the quantised weight, or else its last."""
        codes = self.codes
        quantised = (node for node in self.working if node in codes.ops)
        weighted = (n for n in self.working if not codes.weight_behind.keys().isdisjoint(n.inputs))
        return next(chain(quantised, weighted), self.working[-1])

    @cached_property
    def working(self) -> list[Node]:
        """Its nodes without the conversions and changes of layout, as far as that leaves any."""
        nodes = [node for node in self.nodes if not self.codes.is_conversion(node)]
        return [node for node in nodes if not traits_of(node).layout] or nodes or self.nodes

    @property
    def parts(self) -> list[Node]:
        """Its working nodes, without those that only put sums of codes back to scale."""
        return [n for n in self.working if n is self.core or not self.codes.rescales(n)]

    @property
    def is_conversion(self) -> bool:
        """Whether it only turns a tensor that pairs into codes, or back."""
        return len(self.nodes) == len(self.inputs) == 1 and self.codes.is_conversion(self.core)

    @property
    def takes_codes(self) -> bool:
        """Whether any of its inputs is codes."""
        return any(tensor in self.codes.written for tensor in self.inputs)

    @property
    def rounds(self) -> bool:
        """Whether anything in it is quantised."""
        codes = self.codes
        is_quantised = (node in codes.ops or node in codes.rounding_within for node in self.nodes)
        return bool(self.weights) or self.takes_codes or any(is_quantised)
