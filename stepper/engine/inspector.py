"""The read-only half of NodeStepper: it looks up names and values, and never runs a node.

The *closure* is the set of nodes that the fetches need. A *frame* holds the values of the graph, or
of one iteration of a loop, branch or function call that the stepper is inside.
"""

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
        """The tensor or node for a name or an object, and its frame. Inner frames come first."""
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
        """The nodes in loops, branches and function calls that have this node or tensor name."""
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
        """The names of the nodes that the fetches need, in the order that they run.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> stepper.sorted_nodes()
        ['x', 'y']
        """
        return [node.name for node in self.run.closure.order]

    def closure_elements(self) -> list[str]:
        """The names of the nodes that the fetches need, and then of the tensors that they use.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> stepper.closure_elements()
        ['x', 'y', 'x:0', 'y:0']
        """
        closure = self.run.closure
        tensors = (t for node in closure.order for t in node.outputs if t in closure.tensors)
        return list(dict.fromkeys([*self.sorted_nodes(), *(tensor.name for tensor in tensors)]))

    def output_slots_in_closure(self, node: Any) -> list[int]:
        """The indices of those outputs of `node` that the fetches need.

        >>> first, second = st.split([1, 2], 2, name="halves")
        >>> st.NodeStepper(sess, second).output_slots_in_closure("halves")
        [1]
        """
        frame, found = self.locate_node(node)
        return [tensor.slot for tensor in found.outputs if tensor in frame.closure.tensors]

    def placeholders(self) -> list[str]:
        """The tensor names of the placeholders that the fetches need.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> stepper.placeholders()
        ['x:0']
        """
        return [tensor.name for tensor in self.run.closure.placeholders()]

    def is_placeholder(self, name: Any) -> bool:
        """Whether the node or tensor `name` is a placeholder.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> stepper.is_placeholder("x"), stepper.is_placeholder("y")
        (True, False)
        """
        return node_of(self.locate(name)[1]).role is Role.PLACEHOLDER

    def is_feedable(self, name: Any) -> bool:
        """Whether a value can be injected into the tensor `name`, or into an output of that node.

        >>> stepper = st.NodeStepper(sess, st.group(st.exp(1.0, name="y"), name="all"))
        >>> stepper.is_feedable("y"), stepper.is_feedable("all")
        (True, False)
        """
        element = self.locate(name)[1]
        tensors = [element] if isinstance(element, Tensor) else element.outputs
        return any(tensor.feedable for tensor in tensors)

    # Values

    def get_tensor_value(self, name: Any) -> Value:
        """A copy of the current value of the tensor `name`.

        The tensor must be computed, fed or injected already, or be a constant or a variable.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont(), stepper.get_tensor_value("a"))
        9 3
        """
        return copy_out(self.peek(name))

    def peek(self, name: Any) -> Value:
        """A read-only view of the current value of the tensor `name`, which saves a copy.

        >>> value = st.NodeStepper(sess, st.constant([1, 2], name="c")).peek("c")
        >>> print(value, value.flags.writeable)
        [1 2] False
        """
        frame, tensor = self.locate_tensor(name)
        return self.view(frame, tensor)

    def view(self, frame: Frame, tensor: Tensor) -> Value:
        """A read-only view of a tensor's value in one frame."""
        value = self.stored(frame, tensor)
        if value is None and tensor.node.role is Role.VARIABLE:
            raise uninitialized(tensor.node.name)
        return read_only(value)

    def stored(self, frame: Frame, tensor: Tensor) -> Value:
        """A tensor's value in numpy form, with no copy. None for an uninitialized variable."""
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
        """The names of the tensors that were targets of `cont` or `step`, and still have a value.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont("b"), stepper.handle_names())
        9 ['b:0']
        """
        return self._names_of_type(self.FEED_TYPE_HANDLE)

    def handle_node_names(self) -> set[str]:
        """The names of the nodes whose tensors were targets of `cont` or `step`.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont("b"), stepper.handle_node_names())
        9 {'b'}
        """
        return {tensor.node.name for frame in self.run.frames for tensor in frame.asked}

    def intermediate_tensor_names(self) -> list[str]:
        """The names of the tensors that were computed on the way to a target.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont("b"), stepper.intermediate_tensor_names())
        9 ['a/x:0', 'a/y:0', 'a:0']
        """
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
        """The `FEED_TYPE_` of each output of a node, which says where its value came from."""
        return {self._feed_type(frame, tensor) for tensor in node.outputs}

    def dirty_variables(self) -> set[str]:
        """The names of the variables that have been updated since the call began.

        >>> w = st.Variable(1, name="w")
        >>> w.initializer.run()
        >>> stepper = st.NodeStepper(sess, w.assign_add(1))
        >>> print(stepper.dirty_variables(), stepper.cont(), stepper.dirty_variables())
        set() 2 {'w:0'}
        """
        return {s.name for s in self.run.closure.states if s.is_variable and self.is_dirty(s)}

    def is_dirty(self, state: State) -> bool:
        """Whether one variable has been updated since the start."""
        return self.run.root.is_updated(state)

    def overrides(self) -> list[tuple[FramePath, Tensor]]:
        """Every injected tensor, with the path of the frame that the injection belongs to."""
        by_path = self.run.context.overrides
        return [(path, tensor) for path, tensors in by_path.items() for tensor in tensors]

    def override_names(self) -> list[str]:
        """The names of the injected tensors. In a loop, earlier iterations are left out.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> stepper.override_tensor("a", 5)
        >>> stepper.override_names()
        ['a:0']
        """
        return [tensor.name for frame in self.run.frames for tensor in frame.overrides]


def sole_used_output(frame: Frame, element: Element) -> Element:
    """A node's output, if the fetches need exactly one. Otherwise the node or tensor itself."""
    if isinstance(element, Tensor):
        return element
    outputs = [tensor for tensor in element.outputs if tensor in frame.closure.tensors]
    return outputs[0] if len(outputs) == 1 else element
