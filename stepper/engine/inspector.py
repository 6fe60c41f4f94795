"""The looking half of NodeStepper: names, the closure, and values. Nothing here moves a run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import NotComputedError, StepperError, suggestion, uninitialized
from stepper.graph import Element, FramePath, Node, Role, State, Tensor, Value, node_of, only_tensor
from stepper.values.arrays import copy_out, read_only


class Position(NamedTuple):
    """A node, and the frame that it is in."""

    frame: Frame
    node: Node


class Inspector:
    """Answers questions about a run that is stopped."""

    FEED_TYPE_CLIENT = "client"
    FEED_TYPE_HANDLE = "handle"
    FEED_TYPE_OVERRIDE = "override"
    FEED_TYPE_DUMPED_INTERMEDIATE = "dumped_intermediate"

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def frame(self) -> Frame:
        """The innermost open frame."""
        return self.run.frames[-1]

    @property
    def at_end(self) -> bool:
        """Whether nothing is left to run."""
        return next(self.run.root.pending(), None) is None

    # Names

    def locate(self, key: Any) -> tuple[Frame, Element]:
        """What a name or an object stands for, looking from the innermost frame outward."""
        found = self._find(key)
        if found is not None:
            return found
        name = key if isinstance(key, str) else self.run.backend.resolve(key).name
        if self._body_nodes_named(name):
            raise StepperError(f"{name} is inside a body that is not open. Try: cont {name}")
        known = (node.name for frame in self.run.frames for node in frame.closure.order)
        raise StepperError(
            f"{name} is not in the transitive closure of this stepper instance."
            + suggestion(name, {*known, *self.closure_elements()})
        )

    def knows(self, name: str) -> bool:
        """Whether this is the name of a node or a tensor in an open frame."""
        return self._find(name) is not None

    def _find(self, key: Any) -> tuple[Frame, Element] | None:
        if not isinstance(key, str | Tensor | Node):
            key = self.run.backend.resolve(key)
        for frame in reversed(self.run.frames):
            graph, closure = frame.closure.graph, frame.closure
            named = (graph.find(key), graph.nodes.get(key)) if isinstance(key, str) else (key,)
            for element in named:
                if element is None or node_of(element) not in closure.position:
                    continue
                if isinstance(element, Node) or element in closure.fed:
                    return frame, element
                if element.node not in closure.cut:
                    return frame, element
        return None

    def _body_nodes_named(self, name: str) -> set[Node]:
        bodies = [body for node in self.run.closure.order for body in node.bodies]
        found = (graph.find(name) for body in bodies for graph in body.with_bodies())
        return {node_of(element) for element in found if element is not None}

    def locate_tensor(self, key: Any) -> tuple[Frame, Tensor]:
        """As `locate`, but a node stands for its one output."""
        frame, element = self.locate(key)
        return frame, only_tensor(sole_used_output(frame, element))

    def locate_node(self, key: Any) -> Position:
        """As `locate`, but a name that is both a node's and a tensor's gives the node."""
        frame, element = self.locate(key)
        namesake = frame.closure.graph.nodes.get(key) if isinstance(key, str) else None
        if namesake is not None and namesake in frame.closure.position:
            return Position(frame, namesake)
        return Position(frame, node_of(element))

    # The closure

    def sorted_nodes(self) -> list[str]:
        """The names of the closure's nodes, in the order that they run."""
        return [node.name for node in self.run.closure.order]

    def closure_elements(self) -> list[str]:
        """The names of the closure's nodes, and then of its tensors."""
        closure = self.run.closure
        tensors = (t for node in closure.order for t in node.outputs if t in closure.tensors)
        return list(dict.fromkeys([*self.sorted_nodes(), *(tensor.name for tensor in tensors)]))

    def output_slots_in_closure(self, node: Any) -> list[int]:
        """The numbers of those of a node's outputs that the closure uses."""
        frame, found = self.locate_node(node)
        return [tensor.slot for tensor in found.outputs if tensor in frame.closure.tensors]

    def placeholders(self) -> list[str]:
        """The names of the placeholders' tensors in the closure."""
        return [tensor.name for tensor in self.run.closure.placeholders()]

    def is_placeholder(self, name: Any) -> bool:
        """Whether a node, or a tensor's node, is a placeholder."""
        return node_of(self.locate(name)[1]).role is Role.PLACEHOLDER

    def is_feedable(self, name: Any) -> bool:
        """Whether a tensor, or any output of a node, can take an injection."""
        element = self.locate(name)[1]
        tensors = [element] if isinstance(element, Tensor) else element.outputs
        return any(tensor.feedable for tensor in tensors)

    # Values

    def get_tensor_value(self, name: Any) -> Value:
        """An override, a feed, a stored value, a constant, or a variable's current value."""
        return copy_out(self.peek(name))

    def peek(self, name: Any) -> Value:
        """As `get_tensor_value`, but a read-only view instead of a copy."""
        frame, tensor = self.locate_tensor(name)
        return self.view(frame, tensor)

    def view(self, frame: Frame, tensor: Tensor) -> Value:
        """A read-only view of a tensor's value in one frame."""
        value = self.stored(frame, tensor)
        if value is None and tensor.node.role is Role.VARIABLE:
            raise uninitialized(tensor.node.name)
        return read_only(value)

    def stored(self, frame: Frame, tensor: Tensor) -> Value:
        """The stored value itself, in numpy form; None for a variable that has none."""
        node, root = tensor.node, self.run.root
        if node.role is Role.VARIABLE and tensor not in frame.given:
            return self.run.backend.to_numpy(root.state(node.reads[0]))
        if not frame.has_value(tensor):
            error = NotComputedError(
                f'This stepper instance does not have access to the value of tensor "{tensor.name}"'
            )
            error.tensor = tensor
            raise error
        with np.errstate(all="ignore"):
            return self.run.backend.to_numpy(frame.value(tensor))

    def computed(self) -> Iterator[tuple[Frame, Tensor]]:
        """The outputs of the nodes that have run, in the order that they did."""
        for frame in self.run.frames:
            for node in frame.done:
                yield from ((frame, t) for t in node.outputs if frame.has_value(t))

    def handle_names(self) -> list[str]:
        """The tensors that were targets of `cont` or `step`, and still have a value."""
        return self._names_of_type(self.FEED_TYPE_HANDLE)

    def handle_node_names(self) -> set[str]:
        """The nodes of the tensors in `handle_names`."""
        return {tensor.node.name for frame in self.run.frames for tensor in frame.asked}

    def intermediate_tensor_names(self) -> list[str]:
        """The tensors that were computed on the way to a target."""
        return self._names_of_type(self.FEED_TYPE_DUMPED_INTERMEDIATE)

    def _names_of_type(self, kind: str) -> list[str]:
        return [t.name for frame, t in self.computed() if self._feed_type(frame, t) == kind]

    def _feed_type(self, frame: Frame, tensor: Tensor) -> str | None:
        if tensor in frame.overrides:
            return self.FEED_TYPE_OVERRIDE
        if tensor in frame.feeds:
            return self.FEED_TYPE_CLIENT
        if tensor in frame.asked:
            return self.FEED_TYPE_HANDLE
        stored = tensor in frame.closure.tensors and tensor.node.role is not Role.VARIABLE
        return self.FEED_TYPE_DUMPED_INTERMEDIATE if stored and tensor.node in frame.done else None

    def feed_types(self, frame: Frame, node: Node) -> set[str | None]:
        """How each output of a node has its value, in the words of `last_feed_types`."""
        return {self._feed_type(frame, tensor) for tensor in node.outputs}

    def dirty_variables(self) -> set[str]:
        """The names of the variables that have been updated since the start."""
        return {s.name for s in self.run.closure.states if s.is_variable and self.is_dirty(s)}

    def is_dirty(self, state: State) -> bool:
        """Whether one variable has been updated since the start."""
        return self.run.root.is_updated(state)

    def overrides(self) -> list[tuple[FramePath, Tensor]]:
        """Every injection, with the pass that it belongs to."""
        by_path = self.run.context.overrides
        return [(path, tensor) for path, tensors in by_path.items() for tensor in tensors]

    def override_names(self) -> list[str]:
        """The injections in the open frames."""
        return [tensor.name for frame in self.run.frames for tensor in frame.overrides]


def sole_used_output(frame: Frame, element: Element) -> Element:
    """A node with just one output in the closure stands for that tensor."""
    if isinstance(element, Tensor):
        return element
    outputs = [tensor for tensor in element.outputs if tensor in frame.closure.tensors]
    return outputs[0] if len(outputs) == 1 else element
