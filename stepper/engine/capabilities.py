"""What only some backends can do. Each capability is a class that such a backend also inherits.

An analysis that can do without one tests for it with `isinstance`. One that cannot calls `of`:

    outputs = WholeRun.of(backend).run_whole(feeds)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import DType


class Capability:
    """Something that a backend may be able to do with the model as the user gave it."""

    #: What the user is told when a command needs it, and the model's backend lacks it.
    if_missing: ClassVar[str]

    @classmethod
    def of(cls, backend: Backend) -> Self:
        """The backend, if it has this capability. Otherwise it raises a `StepperError`."""
        if not isinstance(backend, cls):
            raise StepperError(cls.if_missing)
        return backend


class WholeRun(Capability, ABC):
    """The framework can run the whole model with its optimisations, to compare with stepping."""

    if_missing = "This graph has no whole run of its own to compare with."
    #: What a report calls that run.
    whole_run_name = "the whole optimised run"

    @abstractmethod
    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        """The graph's outputs from the framework's own optimised run, changing no variable."""


class Cuts(WholeRun):
    """Any set of nodes can be cut out as a model of its own, for this runtime or another to run."""

    if_missing = "Only an ONNX model can be given to another runtime."

    @abstractmethod
    def run_cut(
        self, nodes: Sequence[Node], feeds: Mapping[Tensor, Value], outputs: Mapping[Tensor, Value]
    ) -> Sequence[Value]:
        """As `run_whole`, for a model of just these nodes and their weights.

        `outputs` has each one's stepped value, which shows its type.
        """

    @abstractmethod
    def with_runtime(self, runner: Any) -> Backend:
        """The same model, with its whole runs and cuts left to another runtime."""


class FusedOps(ABC):
    """The framework can break a fused op, such as attention, into the simple ops that define it."""

    @abstractmethod
    def inner_values(self, node: Node, arguments: Sequence[Value]) -> list[tuple[str, Value]]:
        """The results of those simple ops, in order and in numpy form, each with its op's kind."""


class SideFiles(ABC):
    """The model's format has files beside the model's own: external weights, and test data."""

    @abstractmethod
    def weight_files(self) -> Sequence[str]:
        """The files of weights that the model's file names, by their paths from its folder."""

    @abstractmethod
    def read_test_data(self, folder: Path) -> dict[Tensor, Value]:
        """The inputs, in numpy form, from a folder of the framework's own test data."""


# Mixed precision


class ConversionRules(NamedTuple):
    """What a format allows when a model's float32 nodes are given a narrower dtype."""

    #: The nodes that have no narrow form, and the inputs that are float32 even in a narrow node.
    fixed: set[Node]
    fixed_inputs: set[tuple[Node, int]]
    #: What a converter's block list calls each node of the file; empty for one that has no name.
    names: dict[Node, str]
    #: For an input of a loop, branch or call: the inputs of its bodies that are that very tensor.
    captures: dict[tuple[Node, int], list[Tensor]]


class MixedModel(NamedTuple):
    """A model in which the float32 tensors of some nodes have a narrower dtype."""

    dtype: DType
    #: The tensors that are float32 in the original.
    floats: Container[Tensor]
    #: The nodes and the weights that get the dtype.
    narrow: frozenset[Node]
    names: Mapping[Node, str]


class MixedPrecision(Capability, ABC):
    """The model can be written to a file with some of its nodes in float16 or bfloat16."""

    if_missing = "Only an ONNX model can be written in mixed precision."
    #: How the name of that file ends.
    mixed_suffix: str

    @abstractmethod
    def conversion_rules(self, dtype: DType, floats: Container[Tensor]) -> ConversionRules:
        """What stands in the way of giving the float32 tensors `floats` this dtype."""

    @abstractmethod
    def save_mixed(self, mixed: MixedModel, path: Path, weights: Path) -> Backend:
        """Write the model in mixed precision, with its inputs and outputs as they are, and open it.

        `weights` is a new file in the same folder, for a model that is too large for one.
        """


# Quantisation. A code is what a quantised tensor stores in place of a real value, such as an int8.


class QuantisedTensor(NamedTuple):
    """A tensor of codes, whose real values are `(codes - zero_point) * scale`."""

    codes: Tensor
    #: None if the node is not told the scale, or if the codes are packed.
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    #: The axis that several scales lie along, and how many elements share one in a block.
    axis: int = 1
    block_size: int = 0
    #: The bits of each code, if several are packed into a byte.
    bits: int | None = None


class QuantisedOp(NamedTuple):
    """Which of a node's inputs and outputs are quantised, and what it does to their real values."""

    #: `quantize`, `dequantize`, or the kind in `traits` of the float op that it stands for.
    op_kind: str
    takes: Sequence[QuantisedTensor] = ()
    #: Its output, if that is codes. Sums of products of codes have no scale.
    gives: QuantisedTensor | None = None
    #: A float input that it rounds by itself, to 8 bits over the input's own range.
    rounds: Tensor | None = None
    #: Whether it also rounds values that never leave it.
    rounds_within: bool = False

    @property
    def is_conversion(self) -> bool:
        """Whether it only turns real values into codes, or back."""
        return self.op_kind in ("quantize", "dequantize")


class Quantisation(Capability, ABC):
    """The model's format has quantised ops, and the backend can describe them."""

    if_missing = "Only an ONNX model can be compared as a quantised one."

    @abstractmethod
    def quantised_op(self, node: Node) -> QuantisedOp | None:
        """What a node does to real values, if it takes or gives codes."""

    @abstractmethod
    def float_name(self, node: Node) -> str:
        """What a node was called before the model was quantised."""


def quantised_op(backend: Backend, node: Node) -> QuantisedOp | None:
    """What a node of any backend does to real values, if it takes or gives codes."""
    return backend.quantised_op(node) if isinstance(backend, Quantisation) else None
