"""Measures each module's outputs and gradients so far, and flags the unhealthy ones.

The run stays where it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from stepper.analysis.modules.flow import DataFlow, boundaries
from stepper.analysis.modules.tree import Module, with_inner_nodes
from stepper.analysis.statistics import Extent, extent
from stepper.engine.frame import Frame
from stepper.engine.occurrences import revisit
from stepper.engine.run import Run
from stepper.graph import Node, Tensor
from stepper.values.arrays import arrays_in, is_opaque
from stepper.values.dtypes import is_float

#: A gradient has vanished if it is under this share of the call's largest, or of 1 if that is less,
_VANISHED_SHARE = 1e-6
#: and under this size whatever the others are.
_VANISHED_SIZE = 1e-12


class ModuleFault(Enum):
    """What can be wrong with a module, the worst first."""

    NAN_OUTPUT = "NaN in outputs"
    INF_OUTPUT = "Inf in outputs"
    NAN_GRADIENT = "NaN in gradients"
    INF_GRADIENT = "Inf in gradients"
    DEAD = "dead"
    NO_GRADIENT = "no gradient"
    ZERO_GRADIENT = "zero gradient"
    TINY_GRADIENT = "tiny gradient"


@dataclass
class ModuleHealth:
    """What is known of one module, with all that is inside it."""

    #: None where nothing has been computed.
    seconds: float | None = None
    outputs: Extent | None = None
    gradients: Extent | None = None
    #: Whether some of its outputs or gradients are still to come, or cannot be looked into.
    is_unfinished: bool = False
    is_opaque: bool = False
    faults: list[ModuleFault] = field(default_factory=list)
    #: The innermost modules with each fault, which may be this one, in the order that they run.
    places: dict[ModuleFault, list[Module]] = field(default_factory=dict)


class ModuleOverview:
    """A summary of each module of a call, as far as the call has run."""

    def __init__(self, run: Run, flow: DataFlow) -> None:
        self.flow = flow
        self._boundaries = boundaries(flow)
        self._wanted = {t for b in self._boundaries.values() for t in (*b.outputs, *b.gradients)}
        self._seconds: dict[Node, float] = defaultdict(float)
        self._floats: dict[Tensor, Extent] = {}
        self._integers: dict[Tensor, Extent] = {}
        self._opaque: set[Tensor] = set()
        self._owners = {weight: module for module in flow.tree.walk() for weight in module.weights}
        #: For each tensor that is all zeros because some weights are, those weights' modules.
        self._zeroed_by: dict[Tensor, set[Module]] = {}
        self._pending = self._measure_all(run)
        self._without_gradient = set() if self._pending else flow.weights_without_gradient()
        whole = self._extent(self._boundaries[flow.tree].of_weights)
        #: A gradient with no element as large as this has vanished.
        self.least_gradient = max(
            _VANISHED_SHARE * min(whole.largest if whole else 0, 1), _VANISHED_SIZE
        )
        self.summaries: dict[Module, ModuleHealth] = {}
        for module in reversed([*flow.tree.walk()]):
            self.summaries[module] = self._summary(module)

    def seconds_of(self, nodes: Iterable[Node]) -> float | None:
        """The time that these nodes took, or None if none of them has computed anything."""
        ran = [node for node in nodes if node in self._seconds]
        return sum(self._seconds[n] for n in ran) if any(map(self.flow.computes, ran)) else None

    def _measure_all(self, run: Run) -> set[Node]:
        """Measure the nodes that have run, and return those that are still to."""
        opened = {node for node in self.flow.nodes if _has_other_modules(node)}

        def visit(frame: Frame, node: Node) -> None:
            # The time of a loop is that of the nodes in it, so only one of the two may count.
            if node not in opened and all(place.node in opened for place in frame.path):
                self._seconds[node] += frame.done[node]
            for tensor in node.outputs:
                if tensor not in frame.overrides:
                    self._measure(frame, tensor)
                    self._follow_zeros(frame, tensor)

        revisit(run, visit, opened.__contains__)
        pending: list[Node] = []
        for frame in run.frames:
            pending += (n for n in frame.pending() if not {*n.outputs} <= frame.overrides.keys())
            for tensor in frame.overrides:
                self._measure(frame, tensor)
        return {*with_inner_nodes(pending)}

    def _measure(self, frame: Frame, tensor: Tensor) -> None:
        if tensor in self._wanted and frame.has_value(tensor):
            value = frame.context.backend.to_numpy(frame.value(tensor))
            if is_opaque(value):
                self._opaque.add(tensor)
                return
            has_floats = any(is_float(array.dtype) for array in arrays_in(value))
            known = self._floats if has_floats else self._integers
            known[tensor] = known.get(tensor, Extent()) + extent(value)

    def _follow_zeros(self, frame: Frame, tensor: Tensor) -> None:
        modules = {module for t in tensor.node.inputs for module in self._zeroed_by.get(t, ())}
        modules |= {self._owners[tensor]} if tensor in self._owners else set()
        if modules and frame.has_value(tensor):
            value = frame.context.backend.to_numpy(frame.value(tensor))
            if not any(array.any() for array in arrays_in(value)):
                self._zeroed_by[tensor] = modules

    def _is_behind_zero_init(self, gradients: list[Tensor]) -> bool:
        """Whether gradients are 0 only until a layer that starts at 0, as in LoRA, has learnt."""

        def learns(module: Module) -> bool:
            found = self._extent(self._boundaries[module].of_weights)
            return found is not None and not found.is_all_zero

        return all(any(map(learns, self._zeroed_by.get(t, ()))) for t in gradients)

    def _extent(self, tensors: list[Tensor]) -> Extent | None:
        """The range of these tensors' values. Integers count only if there are no floats."""
        for known in (self._floats, self._integers):
            found = sum((known[t] for t in dict.fromkeys(tensors) if t in known), Extent())
            if found.finite or found.nans or found.infs:
                return found
        return None

    def _is_pending(self, tensors: list[Tensor]) -> bool:
        return any(tensor.node in self._pending for tensor in tensors)

    def _summary(self, module: Module) -> ModuleHealth:
        boundary = self._boundaries[module]
        leaving = [*boundary.outputs, *boundary.gradients]
        children = [self.summaries[child] for child in module.children.values()]
        summary = ModuleHealth(
            self.seconds_of(module.all_nodes()),
            self._extent(self._activations(boundary.outputs) or boundary.outputs),
            self._extent(boundary.gradients),
            is_unfinished=self._is_pending(leaving) or any(c.is_unfinished for c in children),
            is_opaque=not self._opaque.isdisjoint(leaving),
        )
        summary.faults = self._faults(module, summary.outputs, summary.gradients)
        for fault in ModuleFault:
            inside = [place for child in children for place in child.places.get(fault, ())]
            if inside or fault in summary.faults:
                summary.places[fault] = inside or [module]
        return summary

    def _activations(self, tensors: list[Tensor]) -> list[Tensor]:
        return [*filter(self.flow.is_activation, tensors)]

    def _faults(
        self, module: Module, outputs: Extent | None, gradients: Extent | None
    ) -> list[ModuleFault]:
        boundary = self._boundaries[module]
        activations = self._activations(boundary.outputs)
        # Nothing is dead, and nothing has vanished, while more of it is still to come.
        are_all_in = not self._is_pending(boundary.gradients)
        is_stuck = (
            gradients is not None
            and gradients.is_all_zero
            and not self._is_behind_zero_init(boundary.gradients)
        )
        found = {
            ModuleFault.NAN_OUTPUT: outputs and outputs.nans,
            ModuleFault.INF_OUTPUT: outputs
            and outputs.infs
            and not self._is_mask(boundary.outputs),
            ModuleFault.NAN_GRADIENT: gradients and gradients.nans,
            ModuleFault.INF_GRADIENT: gradients and gradients.infs,
            # One zero may be a loss that is met, and a layer that starts at zero still learns.
            ModuleFault.DEAD: outputs
            and outputs.is_all_zero
            and outputs.elements > 1
            and not self._floats.keys().isdisjoint(activations)
            and not self._is_pending(activations)
            and (gradients is None or is_stuck),
            ModuleFault.NO_GRADIENT: not self._without_gradient.isdisjoint(module.weights),
            ModuleFault.ZERO_GRADIENT: are_all_in and is_stuck,
            ModuleFault.TINY_GRADIENT: are_all_in
            and boundary.of_weights
            and gradients
            and gradients.finite == gradients.elements
            and 0 < gradients.largest < self.least_gradient,
        }
        return [fault for fault, is_there in found.items() if is_there]

    def _is_mask(self, outputs: list[Tensor]) -> bool:
        """Whether outputs look like a mask: they have no +Inf, and depend on no weight."""
        found = self._extent(outputs)
        has_weights = bool(self._activations(outputs)) or not self.flow.has_weights
        return not (has_weights or found is None or found.positive_infs)


def _has_other_modules(node: Node) -> bool:
    inner = (each for body in node.bodies for each in body.all_nodes())
    return any(each.module not in ("", node.module) for each in inner)
