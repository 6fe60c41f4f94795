"""The backend seam: a framework's values and variables, as the engine and the analyses use them.

The methods here work on numpy's arrays, which is all that a native graph needs. An importer
subclasses `Backend`, overrides what differs, and adds those `capabilities` that its models have.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from threading import RLock
from typing import IO, Any

from stepper.closure import Closure
from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, State, Tensor, Value, node_of
from stepper.values import arrays
from stepper.values.conversion import convert_for
from stepper.values.dtypes import Array


class Values:
    """How to convert, inspect and spill stored values, which are the framework's own tensors."""

    #: The type of a string tensor's elements.
    text: type[str | bytes] = bytes

    def to_numpy(self, value: Value) -> Value:
        """A stored value in its numpy form, sharing memory where it can."""
        return value

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        """A private copy of the user's value that is fit to be `tensor`'s, or a `StepperError`.

        `like` is the value that it replaces, if there is one.
        """
        return convert_for(
            tensor, value, next(arrays.arrays_in(self.to_numpy(like)), None), self.text
        )

    def with_elements(self, value: Value, array: Array) -> Value:
        """A stored value like this one, on its device and in its layout, with other elements."""
        return array

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        """A stored value's shape, or None if it is no array."""
        shape = () if isinstance(value, int | float) else getattr(value, "shape", None)
        return None if shape is None else tuple(shape)

    def device_of(self, value: Value) -> str:
        """Where a stored value is, such as `cpu:0` or `cuda:1`."""
        return "cpu:0"

    def all_finite(self, value: Value) -> bool:
        """Whether a stored value holds no NaN and no Inf, found on the value's own device."""
        return arrays.all_finite(value)

    def largest_difference(self, first: Value, second: Value) -> float:
        """The largest gap between two stored values' elements, found on their own device.

        NaN equals NaN. Values of unlike shapes, and unequal integers, are infinitely apart.
        """
        return arrays.largest_difference(first, second)

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        """A node's results in numpy form, computed in float64. It may raise if that cannot be.

        `known` has float64 arrays to take in the place of some of the arguments.
        """
        kernel = node.wide_kernel()
        assert kernel is not None
        return kernel(*(known.get(i, arrays.in_float64(v)) for i, v in enumerate(arguments)))

    def spill(self, value: Value, file: IO[bytes]) -> None:
        """Write a value to a private file, keeping its device and its layout in memory."""
        pickle.dump(value, file, protocol=5)

    def unspill(self, file: IO[bytes]) -> Value:
        """Read back what `spill` wrote. It is never given any other file."""
        return pickle.load(file)


class Variables:
    """Where a model's variables and random streams are kept. Here that is a dict."""

    #: Whether `write` takes None. If not, a variable is initialized only by a run that will not
    #: be undone.
    can_uninitialize = True

    def __init__(self) -> None:
        #: Held by a thread that is changing the variables.
        self.updating = RLock()
        self._states: dict[State, Value] = {}

    def home(self, state: State) -> Hashable:
        """Where a variable lives: equal for any two backends' states that share its storage."""
        return id(self), state

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        """Each state's value, or None if it has none yet. A later `write` must not alter it."""
        return [self._states.get(state) for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        """Store these values, or None to make a state uninitialized again.

        After Ctrl-C it is called again with the same values.
        """
        self._states.update(values)


class Backend(Values, Variables):
    """One open model: its graph, whose nodes carry their kernels, and its values and variables."""

    #: The importer whose `saved` module writes and reads its calls.
    saved_as = "native"

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        #: Feeds that came with the model, in the framework's form. The user's own replace them.
        self.example_feeds: dict[Tensor, Value] = {}

    def resolve(self, key: Any) -> Element:
        """The tensor or node that a fetch or a feed's key stands for."""
        if isinstance(key, str):
            return self.graph.get(key)
        element = key.as_element() if hasattr(key, "as_element") else key
        if not isinstance(element, Tensor | Node):
            raise StepperError(f"{key!r:.60} is not a name, tensor, node or variable.")
        node = node_of(element)
        if self.graph.nodes.get(node.name) is not node:
            raise StepperError(f"{element.name} belongs to another graph.")
        return element

    def expand_feeds(self, feed_dict: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """Keys and values for single tensors, where a framework's key can stand for several."""
        return feed_dict.items()

    def check_steppable(self, closure: Closure) -> None:
        """Raise a `StepperError` if stepping these nodes would not do what the framework does."""

    def effect_inputs(self, node: Node, arguments: Sequence[Value]) -> Sequence[Value]:
        """The inputs, in numpy form, that must change for a node with side effects to run again."""
        return [*map(self.to_numpy, arguments)]
