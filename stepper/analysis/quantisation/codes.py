"""Which of a model's tensors are quantised, and how to get from their codes to real values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.engine.backend import Backend
from stepper.engine.capabilities import Quantisation, QuantisedOp, QuantisedTensor, quantised_op
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.dtypes import Array, DType, float_info, is_float, widened

# Float ops that quantisers apply to codes as they are, besides those that only change a layout.
_KEEP_THE_GRID = frozenset(("gather", "maxpool", "pad", "relu", "resize", "slice", "split"))


class QuantGrid(NamedTuple):
    """The real values that one tensor's codes can stand for: `(code - zero_point) * scale`."""

    #: Both broadcast against the codes.
    scale: Array
    zero_point: Array
    dtype: DType

    @classmethod
    def of(cls, coded: QuantisedTensor, value_of: Callable[[Tensor], Array]) -> QuantGrid:
        """The grid of a quantised tensor, whose scale and zero point `value_of` looks up."""
        codes = value_of(coded.codes)

        def spread(tensor: Tensor | None, default: float) -> Array:
            array = np.asarray(default if tensor is None else widened(value_of(tensor)), np.float32)
            if array.size == 1:
                return array.reshape(())
            if coded.block_size:
                blocks = np.arange(codes.shape[coded.axis]) // coded.block_size
                return array.take(blocks, coded.axis)
            if array.ndim == 1:
                return array.reshape(-1, *[1] * (codes.ndim - 1 - coded.axis % codes.ndim))
            return array

        return cls(spread(coded.scale, 1), spread(coded.zero_point, 0), codes.dtype)

    @classmethod
    def spanning(cls, values: Array) -> QuantGrid:
        """The 8-bit grid over these values and 0, as dynamic quantisation makes it."""
        low, high = np.float32(values.min(initial=0)), np.float32(values.max(initial=0))
        scale = (high - low) / np.float32(255) or np.float32(1)
        return cls(np.asarray(scale), np.asarray(np.rint(-low / scale)), np.dtype(np.uint8))

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest real value."""
        least, greatest = (self.decode(np.float32(code)) for code in _code_range(self.dtype))
        return least, greatest

    def is_same(self, other: QuantGrid | None) -> bool:
        """Whether another grid has the same real values."""
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.bounds, other.bounds)
        )

    def decode(self, codes: Array | np.float32) -> Array:
        """The real values of some codes."""
        return np.asarray((codes.astype(np.float32) - self.zero_point) * self.scale)

    def encode(self, values: Array) -> Array:
        """The codes that are nearest to some real values."""
        with np.errstate(all="ignore"):
            places = widened(values) / self.scale
            places = places if is_float(self.dtype) else np.rint(places)
            places = np.clip(places + self.zero_point, *_code_range(self.dtype))
            return np.asarray(places).astype(self.dtype)

    def rounded(self, values: Array) -> Array:
        """Real values, moved to the nearest on the grid."""
        return self.decode(self.encode(values))

    def clipped(self, values: Array) -> Array:
        """Real values, brought within the grid's bounds but not rounded."""
        return np.asarray(np.clip(widened(values), *self.bounds))

    def step_power(self, values: Array) -> float:
        """The sum of the squared errors if each of these values were off by one step."""
        steps = np.broadcast_to(self.scale, values.shape).astype(np.float64)
        if is_float(self.dtype):
            info = float_info(self.dtype)
            steps = np.maximum(np.abs(values), steps * float(info.tiny)) * float(info.eps)
        return float(np.square(steps).sum())


def _code_range(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        return float(float_info(dtype).min), float(float_info(dtype).max)
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if dtype.name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def nudged(codes: Array, bits: int | None, random: np.random.Generator) -> Array:
    """Each code moved one step, up or down. `bits` is a code's size if a byte holds several."""

    def moved(codes: Array, least: float, greatest: float) -> Array:
        up = random.integers(0, 2, codes.shape, bool) & (codes < greatest) | (codes == least)
        return np.asarray(codes + up - ~up)

    if is_float(codes.dtype):
        signs = random.choice(np.array([-1, 1], np.float32), codes.shape)
        places = widened(codes) * (1 + signs * float(float_info(codes.dtype).eps))
        return np.asarray(np.clip(places, *_code_range(codes.dtype))).astype(codes.dtype)
    if bits is None or codes.dtype != np.uint8:
        return moved(widened(codes), *_code_range(codes.dtype)).astype(codes.dtype)
    most = 2**bits - 1
    fields = [moved(codes >> shift & most, 0, most) << shift for shift in range(0, 8, bits)]
    return np.asarray(np.bitwise_or.reduce(fields))


def is_quantised(call: Run) -> bool:
    """Whether any node of a call takes or gives codes."""
    return _any_quantised(call.backend, call.closure.order)


def _any_quantised(backend: Backend, nodes: Sequence[Node]) -> bool:
    inner = (each for node in nodes for body in node.bodies for each in body.all_nodes())
    return any(quantised_op(backend, node) for node in chain(nodes, inner))


class Codes:
    """Which of a call's nodes and tensors are quantised. It is false if there are none."""

    def __init__(
        self, call: Run, describe: Callable[[Node], QuantisedOp | None] | None = None
    ) -> None:
        """`describe` stands in for the backend's `quantised_op`, if the nodes are copies."""
        self._backend = backend = call.backend
        order, describe = call.closure.order, describe or partial(quantised_op, backend)
        self.ops: dict[Node, QuantisedOp] = {n: op for n in order if (op := describe(n))}
        #: The loops, branches and calls that have quantised nodes.
        self.quantised_bodies = [n for n in order if n.bodies and _any_quantised(backend, [n])]
        #: The nodes that round values which no tensor of the outermost graph holds.
        self.rounding_within = {node for node, op in self.ops.items() if op.rounds_within}
        self.rounding_within.update(self.quantised_bodies)
        #: The quantised activations, each with the scale and zero point that it was written with.
        self.written: dict[Tensor, QuantisedTensor] = {}
        #: The quantised weights, each with the scale and zero point that it is read with.
        self.weights: dict[Tensor, QuantisedTensor] = {}
        #: For a tensor that is such a weight, reshaped or dequantised: the weight as it is stored.
        self.weight_behind: dict[Tensor, Tensor] = {}
        #: Tensors with no real values of their own, such as sums of products of codes.
        self.unreadable: set[Tensor] = set()
        #: What is no activation: weights, scales, shapes, and all that is made of just those.
        self.static: set[Tensor] = set()
        taken = [(op, coded) for op in self.ops.values() for coded in op.takes]
        for _, coded in taken:
            self._trace_to_weight(coded)
        # Rows that are looked up go to a quantised op as codes. Any op may be told their scale.
        as_codes = {coded.codes for op, coded in taken if not op.is_conversion}
        for _, coded in taken:
            is_looked_up = coded.codes in self.unreadable and coded.codes.node.op_kind == "gather"
            if is_looked_up and coded.codes in as_codes and _has_one_scale(coded):
                self.unreadable.remove(coded.codes)
                self.written[coded.codes] = coded
        for node in order:
            self._classify_outputs(node)

    def __bool__(self) -> bool:
        return bool(self.ops or self.rounding_within)

    def op_kind(self, node: Node) -> str:
        """A node's op kind in `traits`. A quantised op has that of the float op it stands for."""
        return self.ops[node].op_kind if node in self.ops else node.op_kind

    def float_name(self, node: Node) -> str:
        """What a node was called before the model was quantised."""
        return Quantisation.of(self._backend).float_name(node)

    def is_conversion(self, node: Node) -> bool:
        """Whether a node only turns real values into codes, or back."""
        return node in self.ops and self.ops[node].is_conversion

    def rescales(self, node: Node) -> bool:
        """Whether a node multiplies the integer result of a quantised product by its scale."""
        return node.op_kind == "mul" and not self.unreadable.isdisjoint(node.inputs)

    def involves(self, node: Node | None) -> bool:
        """Whether a node rounds, or takes codes or a quantised weight."""
        coded = self.written.keys() | self.weight_behind.keys() | self.unreadable
        is_quantised = node in self.ops or node in self.rounding_within
        return is_quantised or (node is not None and not coded.isdisjoint(node.inputs))

    def grid(self, frame: Frame, coded: QuantisedTensor) -> QuantGrid:
        """The grid of some codes in a run."""
        return QuantGrid.of(coded, lambda t: np.asarray(self._backend.to_numpy(frame.value(t))))

    def grid_of(self, frame: Frame, tensor: Tensor) -> QuantGrid | None:
        """The grid that a tensor was written on, if it holds computed codes."""
        return self.grid(frame, self.written[tensor]) if tensor in self.written else None

    def real_value(self, frame: Frame, tensor: Tensor) -> Value:
        """A tensor's value in numpy's form, with real values in the place of codes."""
        value, grid = self._backend.to_numpy(frame.value(tensor)), self.grid_of(frame, tensor)
        return value if grid is None else grid.decode(value)

    def real(self, frame: Frame, tensor: Tensor) -> Array | None:
        """A tensor's real values, if it is an array of numbers."""
        return numbers(self.real_value(frame, tensor))

    def keeps_the_grid(self, node: Node) -> bool:
        """Whether a float op only moves or picks the elements of its first input."""
        is_plain = bool(node.inputs) and node not in self.ops and node.op_kind != "cast"
        return is_plain and (traits_of(node).layout or node.op_kind in _KEEP_THE_GRID)

    def _trace_to_weight(self, coded: QuantisedTensor) -> None:
        """If some codes are a weight, or were only moved or picked from one, note that."""
        way = [coded.codes]
        while self.keeps_the_grid(way[-1].node):
            way.append(way[-1].node.inputs[0])
        source = way[-1].node
        # A model from quantisation-aware training has float weights, and rounds them as it runs.
        if self.is_conversion(source):
            source = source.inputs[0].node
            while traits_of(source).layout and source.inputs and source not in self.ops:
                source = source.inputs[0].node
        if source.role in (Role.CONSTANT, Role.VARIABLE):
            self.weights.setdefault(way[-1], coded)
            self.weight_behind[way[-1]] = way[-1]
            self.unreadable.update(way)

    def _classify_outputs(self, node: Node) -> None:
        op, first = self.ops.get(node), next(iter(node.inputs), None)
        only_reforms = traits_of(node).layout or self.is_conversion(node)
        if node.role in (Role.CONSTANT, Role.VARIABLE) or node.op_kind in ("shape", "size"):
            self.static.update(node.outputs)
        elif first is not None and self.static.issuperset(node.inputs):
            if only_reforms or self.weight_behind.keys().isdisjoint(node.inputs):
                self.static.update(node.outputs)
            if only_reforms and first in self.weight_behind:
                self.weight_behind |= dict.fromkeys(node.outputs, self.weight_behind[first])
        if op is not None and (gives := op.gives) is not None and gives.codes not in self.weights:
            if gives.scale is None:
                self.unreadable.add(gives.codes)
            else:
                self.written[gives.codes] = gives
            # Dynamic quantisation also gives the scale and the zero point that it chose.
            self.static.update(tensor for tensor in node.outputs if tensor is not gives.codes)
        elif first in self.written and self.keeps_the_grid(node):
            written = self.written[first]
            if _has_one_scale(written):
                self.written |= {t: written._replace(codes=t) for t in node.outputs}
            else:
                self.unreadable.update(node.outputs)
        elif first in self.unreadable and op is None and traits_of(node).layout:
            self.unreadable.update(node.outputs)


def _has_one_scale(coded: QuantisedTensor) -> bool:
    return coded.scale is not None and coded.scale.shape in (None, (), (1,))
