"""The backend of native graphs, and the base of every framework's."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from threading import RLock
from typing import IO, Any

from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, State, Tensor, Value, node_of
from stepper.values import arrays
from stepper.values.conversion import convert_for
from stepper.values.dtypes import Array


class NumpyBackend(Backend):
    """Values are numpy's arrays, and variables are kept in a dict."""

    #: The type of a string tensor's elements.
    text: type[str | bytes] = bytes
    can_uninitialize = True
    saved_as = "native"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.example_feeds = {}
        self.updating = RLock()
        self._states: dict[State, Value] = {}

    def resolve(self, key: Any) -> Element:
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
        return feed_dict.items()

    def check_steppable(self, closure: Closure) -> None:
        return

    def effect_inputs(self, node: Node, arguments: Sequence[Value]) -> Sequence[Value]:
        return [*map(self.to_numpy, arguments)]

    def to_numpy(self, value: Value) -> Value:
        return value

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        return convert_for(
            tensor, value, next(arrays.arrays_in(self.to_numpy(like)), None), self.text
        )

    def with_elements(self, value: Value, array: Array) -> Value:
        return array

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        shape = () if isinstance(value, int | float) else getattr(value, "shape", None)
        return None if shape is None else tuple(shape)

    def device_of(self, value: Value) -> str:
        return "cpu:0"

    def all_finite(self, value: Value) -> bool:
        return arrays.all_finite(value)

    def largest_difference(self, first: Value, second: Value) -> float:
        return arrays.largest_difference(first, second)

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        kernel = node.wide_kernel()
        assert kernel is not None
        return kernel(*(known.get(i, arrays.in_float64(v)) for i, v in enumerate(arguments)))

    def spill(self, value: Value, file: IO[bytes]) -> None:
        pickle.dump(value, file, protocol=5)

    def unspill(self, file: IO[bytes]) -> Value:
        return pickle.load(file)

    def home(self, state: State) -> Hashable:
        return id(self), state

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        return [self._states.get(state) for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        self._states.update(values)
