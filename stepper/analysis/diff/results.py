"""What a recorded call begins with, and what leaves it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from stepper.analysis.diff.sides import Side, made_from, with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.diff.windows import Window
from stepper.analysis.tolerance import scale_of
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import GRADIENT, KIND, OWNER
from stepper.graph import Node, Role, Tensor, Value
from stepper.sources import is_users

#: The kind of a variable's own value, beside its gradient and its optimizer's state.
OWN = ""
# A view is computed after all the nodes of any graph.
_ranks = count(1 << 40)


@dataclass
class Kept:
    """A value that outlives the call: as the call found it, and as it left it if it changed it."""

    name: str = ""
    start: Tensor | None = None
    end: Tensor | None = None
    #: The optimizer that updated it, and that one's settings.
    settings: dict[str, Any] = field(default_factory=dict)


class Recorded(Side):
    """A recorded call, with its inputs, variables and results sorted out."""

    def __init__(self, call: Run) -> None:
        super().__init__(call, muted=True)
        self.graph = graph = call.closure.graph
        self.outputs = outputs_of(call)
        #: For each input and variable in the order of use, what is kept of each kind.
        self.kept: dict[Tensor, dict[str, Kept]] = {}
        of_start: dict[Tensor, Kept] = {}
        owned = defaultdict(list)
        for node in self.closure.order:
            if OWNER in node.attrs:
                owned[graph.find(node.attrs[OWNER])].append(node)
            elif node.role in (Role.PLACEHOLDER, Role.VARIABLE):
                (tensor,) = node.outputs
                of_start[tensor] = Kept(tensor.name, tensor)
                self.kept[tensor] = {OWN: of_start[tensor]}
        for owner, kinds in self.kept.items():
            for node in owned.pop(owner, ()):
                kind, (tensor,) = node.attrs[KIND], node.outputs
                kept = kinds.setdefault(kind, Kept(f"{owner.name}.{kind}"))
                if node.role is Role.OP:
                    kept.end = tensor
                else:
                    kept.start, of_start[tensor] = tensor, kept
        for node in self.closure.stateful:
            if node.updates_a_variable and (updated := of_start.get(node.inputs[0])):
                updated.end, updated.settings = node.inputs[1], dict(node.attrs)
        ends = (kept.end for kinds in self.kept.values() for kept in kinds.values())
        named = {*self.outputs, *graph.output_aliases.values(), *ends}
        #: The scalars that a backward pass starts from, one for each micro-batch.
        self.losses = [node.inputs[0] for node in self.closure.order if _seeds_gradient(node)]
        # What a loss scaler has scaled says nothing beside a run that has none.
        scaled = reach(filter(None, [graph.loss_scale]), made_from)
        #: The losses, what the program's own code read, and the unnamed tensors that it wrote to.
        self.others = [
            tensor
            for tensor in graph.targets
            if isinstance(tensor, Tensor)
            and not (tensor in named or tensor in scaled or _is_a_librarys(tensor))
        ]

    def advance(self, watch: Stop | None) -> None:
        """Run to the end. Past the forward pass, only the results are worth their memory."""

        def release(frame: Frame, node: Node) -> None:
            for tensor in self.backward.intersection(node.inputs):
                if self.closure.last_user.get(tensor) is node and tensor not in frame.given:
                    frame.handles.drop(tensor)

        self.run.advance(in_turn(release, watch))

    def with_values(self, values: Mapping[Tensor, Value]) -> Recorded:
        """The same call, run again with these stored values in place of its own."""
        other = Recorded(with_feeds(self.call, values))
        other.advance(None)
        return other

    def gradient(self, owner: Tensor) -> Tensor | None:
        """The gradient that the call gives an input or a variable."""
        return self.kept[owner].get(GRADIENT, Kept()).end

    @cached_property
    def gradient_scales(self) -> dict[str, float]:
        """For each module, the size of its largest gradient."""
        scales: dict[str, float] = defaultdict(float)
        for owner in self.kept:
            if (end := self.gradient(owner)) and (array := self.array(end)) is not None:
                scales[owner.node.module] = max(scales[owner.node.module], scale_of(array))
        return scales


def was_read(tensor: Tensor) -> bool:
    """Whether Python took its value."""
    return any(node.word == "read" for node in tensor.consumers)


def _seeds_gradient(node: Node) -> bool:
    """Whether it makes the 1 that autograd takes as the gradient of a loss."""
    return node.word == "ones_like" and any(n.forward for n in node.outputs[0].consumers)


def _is_a_librarys(tensor: Tensor) -> bool:
    """Whether only a library read a result, as an optimizer does its count of steps."""
    lines = [node.trace[-1] for node in tensor.consumers if node.word == "read" and node.trace]
    return bool(lines) and not any(is_users(line.file) for line in lines)


class View(NamedTuple):
    """How to get from one side's tensor to the elements that the other side's has."""

    window: Window = ()
    is_transposed: bool = False
    shape: tuple[int, ...] | None = None

    def of(self, value: Value) -> Value:
        """The view of an array, in numpy's form or in a framework's."""
        value = value[self.window] if self.window else value
        value = value.T if self.is_transposed else value
        return value if self.shape is None else value.reshape(self.shape)

    def label(self, name: str) -> str:
        """The view's name, such as `qkv.weight[0:8, 0:4]`."""
        slices = ", ".join(f"{each.start}:{each.stop}" for each in self.window)
        return f"{name}[{slices}]" if slices else name

    def as_tensor(self, tensor: Tensor) -> Tensor:
        """A tensor for the view. No graph has it, but a run can fetch it."""
        name, op = self.label(tensor.name), "identity" if self == View() else "view"
        node = Node(name, op, [tensor], lambda value: (self.of(value),), rank=next(_ranks))
        made = tensor.node
        node.trace, node.module, node.forward = made.trace, made.module, made.forward
        node.outputs = [replace(tensor, name=name, node=node, slot=0, shape=None, consumers=[])]
        return node.outputs[0]
