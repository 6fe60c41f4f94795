"""Groups the steps into layers, so that each rounding is laid to the layer that it belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepper.analysis.quantisation.step import Step
from stepper.analysis.quantisation.steps import Steps
from stepper.graph import Node, Tensor
from stepper.values.dtypes import is_float


@dataclass(eq=False)
class Layer:
    """One op of the float model, as it was quantised. A step that is faulty counts as one too."""

    step: Step
    #: The tensor of its result, which is the step's own unless a conversion follows.
    end: Tensor
    #: The inputs that are rounded for it, and not by the layer before, each with its codes.
    rounded: dict[Tensor, Tensor] = field(default_factory=dict)


class Layers:
    """The layers of a quantised model, and how codes pass between them."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._codes = steps.codes
        working = [step for step in steps.ending_in.values() if not step.is_conversion]
        #: The steps that take each tensor of codes, as it is or as real values again.
        self.readers: dict[Tensor, list[Step]] = {}
        for step in working:
            for codes in filter(None, map(self.codes_behind, step.inputs)):
                self.readers.setdefault(codes, []).append(step)

        quantisers = [
            step
            for step in steps.ending_in.values()
            if step.is_conversion and step.end in self._codes.written
        ]
        ends = {q.inputs[0]: q.end for q in quantisers if self._rounds_a_result(q)}
        for_readers = {quantiser.end for quantiser in quantisers}.difference(ends.values())
        self.of_step: dict[Step, Layer] = {}
        for step in steps.ending_in.values():
            behind = {t: self.codes_behind(t) for t in step.inputs if not step.is_conversion}
            rounded = {t: codes for t, codes in behind.items() if codes and codes in for_readers}
            is_unread = step.end in for_readers and step.end not in self.readers
            is_quantised = step.rounds and not step.is_conversion
            if is_quantised or rounded or step.end in ends or is_unread or not step.is_explained:
                self.of_step[step] = Layer(step, ends.get(step.end, step.end), rounded)

    def codes_behind(self, tensor: Tensor) -> Tensor | None:
        """The codes that a tensor holds, or has the real values of."""
        step = self.steps.ending_in.get(tensor)
        if tensor not in self._codes.written and step is not None and step.is_conversion:
            tensor = step.inputs[0]
        return tensor if tensor in self._codes.written else None

    def only_passes_on(self, layer: Layer) -> bool:
        """Whether a layer moves values that are on its own grid already, and so adds no noise."""
        step, grid = layer.step, self.steps.grid_of(layer.end)
        if grid is None or not step.is_explained or step.weights or layer.rounded:
            return False
        moves = (self._codes.keeps_the_grid(n) or n.word == "concat" for n in step.nodes)
        others = [self.steps.grid_of(c) for c in map(self.codes_behind, step.inputs) if c]
        return all(moves) and bool(others) and all(map(grid.is_same, others))

    def their_core(self, step: Step) -> Node:
        """The reference's node that a step is named after."""
        core, nodes = step.core, self.steps.their_nodes(step)
        namesake = self.steps.reference.closure.graph.nodes.get(self._codes.float_name(core))
        word = self._codes.word(core)
        # A quantiser keeps the name of a node, also of one that changes nothing on these inputs.
        if namesake is not None and namesake.word == word and _is_beside(namesake, nodes):
            return namesake
        return next((node for node in nodes if node.word == word), nodes[0])

    def names_to_exclude(self, step: Step) -> list[str]:
        """The names by which a quantiser is told to leave a step alone."""
        backend, codes = self.steps.backend, self._codes
        quantised = (
            node
            for node in step.parts
            if node in codes.ops or any(codes.is_conversion(t.node) for t in node.inputs)
        )
        ours = [*map(codes.float_name, dict.fromkeys([step.core, *quantised]))]
        theirs = self.their_core(step).name
        # onnxruntime turns a Gemm into a MatMul, and adds to its name, before it reads the list.
        if ours[0].startswith(theirs) or type(backend) is not type(self.steps.reference.backend):
            return ours
        return [node.name for node in self.steps.their_nodes(step)] if ours[1:] else [theirs]

    def _rounds_a_result(self, quantiser: Step) -> bool:
        """Whether a conversion belongs to the step before it, and not to those that read it."""
        steps, source = self.steps, quantiser.inputs[0]
        producer = steps.ending_in.get(source)
        if producer is None or producer.is_conversion:
            return False
        if quantiser.end not in self.readers:
            return True
        takers = [node for node in source.consumers if node.word not in ("shape", "size")]
        is_undone = all(map(self._codes.is_conversion, quantiser.end.consumers))
        floats = [t for t in producer.inputs if is_float(steps.real(t).dtype)]
        is_quantised = producer.rounds or (floats and all(map(self.codes_behind, floats)))
        return len(takers) == 1 and is_undone and bool(is_quantised)


def _is_beside(node: Node, others: list[Node]) -> bool:
    return node in others or any(tensor.node in others for tensor in node.inputs)
