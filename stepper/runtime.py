"""What the engine needs from a framework, besides the kernels that its nodes carry."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, State, Tensor, Value, node_of
from stepper.values import (
    DType,
    RaggedTensorValue,
    SparseTensorValue,
    arrays_in,
    check_shape,
    convert,
)


class Runtime:
    """A graph, and where its variables live. This one serves native graphs.

    An importer returns a subclass that overrides what is particular to its framework.
    """

    #: The type of a string tensor's elements.
    text: type[str | bytes] = bytes
    #: Whether `write` takes None. If not, a variable is initialized only by a run that stands.
    can_uninitialize = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        #: Feeds that came with the model, in the framework's form. The user's own replace them.
        self.example_feeds: dict[Tensor, Value] = {}
        self._states: dict[State, Value] = {}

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

    def expose(self, value: Value) -> Value:
        """A stored value in its numpy form, sharing memory where it can."""
        return value

    def admit(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        """The user's value as a private copy that is fit to be `tensor`'s, or a `StepperError`.

        `like` is the value that it replaces, if there is one.
        """
        replaced = None if like is None else next(arrays_in(self.expose(like)), None)
        dtype = replaced.dtype if tensor.dtype is None and replaced is not None else tensor.dtype
        shape = tensor.shape if tensor.declared else None
        if tensor.form == "sparse":
            sparse = self._admit_sparse(value, tensor, dtype)
            check_shape(tuple(sparse.dense_shape.tolist()), shape)
            return sparse
        if tensor.form == "ragged":
            return self._admit_ragged(value, dtype)
        array = convert(value, dtype, self.text)
        # A file's declarations can be stale, so the shape that the tensor really has always fits.
        if replaced is None or array.shape != replaced.shape:
            check_shape(array.shape, shape)
        return array

    def _admit_sparse(self, value: Any, tensor: Tensor, dtype: DType | None) -> SparseTensorValue:
        if not isinstance(value, tuple | list) or len(value) not in (2, 3):
            raise StepperError("a sparse value is (indices, values) or (indices, values, shape)")
        int64 = np.dtype(np.int64)
        indices, values = convert(value[0], int64), convert(value[1], dtype, self.text)
        if len(value) == 3:
            shape = convert(value[2], int64)
        elif tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape):
            shape = convert(tensor.shape, int64)
        else:
            raise StepperError("its shape is not declared, so give (indices, values, shape)")
        if not indices.size:
            indices = indices.reshape(0, shape.size)
        if values.ndim != 1 or indices.shape != (values.size, shape.size):
            raise StepperError(f"indices {indices.shape} do not match values {values.shape}")
        if ((indices < 0) | (indices >= shape)).any():
            raise StepperError(f"an index lies outside the shape {tuple(shape.tolist())}")
        return SparseTensorValue(indices, values, shape)

    def _admit_ragged(self, value: Any, dtype: DType | None) -> RaggedTensorValue:
        if not isinstance(value, RaggedTensorValue):
            raise StepperError("a ragged tensor takes a RaggedTensorValue")
        splits = convert(value.row_splits, np.dtype(np.int64))
        if isinstance(value.values, RaggedTensorValue):
            return RaggedTensorValue(self._admit_ragged(value.values, dtype), splits)
        return RaggedTensorValue(convert(value.values, dtype, self.text), splits)

    def spill(self, value: Value, file: IO[bytes]) -> None:
        """Write a value to a private file, keeping its device and its layout in memory."""
        pickle.dump(value, file, protocol=5)

    def unspill(self, file: IO[bytes]) -> Value:
        """Read back what `spill` wrote. It is never given any other file."""
        return pickle.load(file)

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        """Each state's value, or None if it has none yet. A later `write` must not alter it."""
        return [self._states.get(state) for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        """Store these values, or None to make a state uninitialized again."""
        self._states.update(values)

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        """The graph's outputs from the framework's own optimised run, changing no variable."""
        raise StepperError("This graph has no whole run of its own to compare with.")

    def inner_values(self, node: Node, arguments: Sequence[Value]) -> list[tuple[str, Value]]:
        """What a fused node's parts give, in order and in numpy form, each with its op's word."""
        return []

    def save_part(
        self,
        nodes: Sequence[Node],
        inputs: Mapping[Tensor, Value],
        outputs: Mapping[Tensor, Value],
        folder: Path,
    ) -> Path | None:
        """Write just these nodes as a new model file in `folder`, if the format allows it.

        `inputs` has every value that comes from other nodes, except constants and weights.
        """
        return None
