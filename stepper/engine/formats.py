"""The formats seam: what a framework opens, and what it can do with the model as it was given."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from stepper.engine.quantised import QuantisedOp
from stepper.errors import StepperError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import DType

B_co = TypeVar("B_co", covariant=True)


class Formats(Protocol[B_co]):
    """An importer's `formats` module. Each function returns a backend.

    Any keyword arguments that they add are the options of `st.load`.
    """

    def load(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> B_co:
        """Open one of the framework's own objects, and what it is called with."""

    def load_file(self, path: Path) -> B_co:
        """Open a file or a folder, running none of its code but a SavedModel's initializers."""


class Recorded(NamedTuple, Generic[B_co]):
    """A recording, and the error that ended it if that was not an op's."""

    backend: B_co
    error: BaseException | None


class Recorder(Protocol[B_co]):
    """The `recording.functions` module of an importer whose framework is eager."""

    def can_record(self, thing: Any) -> bool:
        """Whether this is something to call. A model that has a graph already is opened instead."""

    def record(
        self, function: Any, args: Any, kwargs: Mapping[str, Any] | None, undo: bool
    ) -> Recorded[B_co]:
        """Call a function once, for real. With `undo`, then put back all that it changed."""


class Conversion(NamedTuple):
    """What a format allows when a model's float32 nodes are given a narrower dtype."""

    #: The nodes that have no narrow form, and the inputs that are float32 even in a narrow node.
    fixed: set[Node]
    fixed_inputs: set[tuple[Node, int]]
    #: What a converter's block list calls each node of the file; empty for one that has no name.
    names: dict[Node, str]
    #: For an input of a loop, branch or call: the inputs of its bodies that are that very tensor.
    captures: dict[tuple[Node, int], list[Tensor]]


class MixedPrecision(NamedTuple):
    """A model in which the float32 tensors of some nodes have a narrower dtype."""

    dtype: DType
    #: The tensors that are float32 in the original.
    floats: Container[Tensor]
    #: The nodes and the weights that get the dtype.
    narrow: frozenset[Node]
    names: Mapping[Node, str]


class Original(Protocol):
    """The part of a backend that uses the framework's own model. Each method is optional."""

    #: What a report calls `run_whole`, and whether there is a `run_cut`.
    whole_run_name: str = "the whole optimised run"
    runs_cuts: bool = False
    #: How the name of a file from `save_mixed` ends, or None if the format cannot write one.
    mixed_suffix: str | None = None

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        """The graph's outputs from the framework's own optimised run, changing no variable."""
        raise StepperError("This graph has no whole run of its own to compare with.")

    def run_cut(
        self, nodes: Sequence[Node], feeds: Mapping[Tensor, Value], outputs: Mapping[Tensor, Value]
    ) -> Sequence[Value]:
        """As `run_whole`, for a model of just these nodes and their weights.

        `outputs` has each one's stepped value, which shows its type.
        """
        raise StepperError("This graph cannot be run in parts.")

    def run_by(self, runner: Any) -> Self:
        """The same model, with its whole runs and cuts left to another runtime."""
        raise StepperError("Only an ONNX model can be given to another runtime.")

    def weight_files(self) -> Sequence[str]:
        """The other files that the model's file names, by their paths from its folder."""
        return ()

    def feeds_in(self, folder: Path) -> dict[Tensor, Value]:
        """The inputs, in numpy form, from a folder of the framework's own test data."""
        raise StepperError(f"{folder} is ONNX's test data, which only an ONNX model takes.")

    def inner_values(self, node: Node, arguments: Sequence[Value]) -> list[tuple[str, Value]]:
        """What a fused node's parts give, in order and in numpy form, each with its op's word."""
        return []

    def conversion(self, dtype: DType, floats: Container[Tensor]) -> Conversion:
        """What stands in the way of giving the float32 tensors `floats` this dtype."""
        return Conversion(set(), set(), {}, {})

    def save_mixed(self, mixed: MixedPrecision, path: Path, weights: Path) -> Self:
        """Write the model in mixed precision, with its inputs and outputs as they are, and open it.

        `weights` is a new file in the same folder, for a model that is too large for one.
        """
        raise StepperError("This kind of model cannot be written in mixed precision.")

    def quantised_op(self, node: Node) -> QuantisedOp | None:
        """What a node does to real values, if it takes or gives quantised codes."""
        return None

    def float_name(self, node: Node) -> str:
        """What a node was called before the model was quantised."""
        return node.name
