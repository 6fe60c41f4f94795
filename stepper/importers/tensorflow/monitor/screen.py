"""Picks the tensors of a function in which a NaN or an Inf could be lost without a trace.

Most ops pass one on, or drop it as `tf.where` does, and then it cannot matter. So it is enough to
look at a call's results, and at what goes into the other ops, such as a divisor or a comparison.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np
import tensorflow as tf

from stepper.closure import reach
from stepper.engine.traits import traits_named
from stepper.importers.tensorflow.functions import CALLS, CASES, IFS, LOOPS
from stepper.importers.tensorflow.monitor.definitions import FunctionEditor, NodeDef, Ref, inputs_of
from stepper.importers.tensorflow.traits import meaning

#: A sum shows cheaply that all is `finite`, or that there is `no_nan`. Where it could overflow,
#: `each_finite` takes its place. A tensor is `moderate` if even its sum of squares is finite.
#: Logits have a `choice` if no row is all -inf. Of a cast to an integer it is asked if all `fits`.
Test: TypeAlias = Literal["finite", "each_finite", "no_nan", "moderate", "choice", "fits"]


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Every element of the first input comes out again.
_REARRANGES = _ops(
    "Identity StopGradient PreventGradient Snapshot EnsureShape Reshape Transpose Squeeze "
    "ExpandDims BroadcastTo Tile ReverseV2 Neg"
)
# Each element that comes out went in.
_MOVES = _REARRANGES | _ops(
    "Select SelectV2 Fill ConcatV2 Pack Unpack Split SplitV Slice StridedSlice GatherV2 GatherNd "
    "Pad PadV2 MirrorPad MatrixBandPart"
)
_ADDS = _ops("Add AddV2 AddN Sub BiasAdd")
_PRODUCTS = _ops("MatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv3D DepthwiseConv2dNative")
# A NaN or an Inf anywhere in an input shows in the output.
_SHOWS = _REARRANGES | _ADDS | _ops("Mul Sum Mean Square SquaredDifference Abs Sqrt ConcatV2 Pack")
# One in an input either shows in an output or in a variable, or has no effect at all. That also
# holds for the ops whose traits say so for every framework.
_PASSES = (_SHOWS | _MOVES | _PRODUCTS | CALLS | LOOPS) | _ops(
    "IdentityN Einsum Prod L2Loss Log Log1p Floor Ceil Round Rint MulNoNan Xlogy "
    "BiasAddGrad TanhGrad SigmoidGrad RsqrtGrad ReciprocalGrad StridedSliceGrad "
    "AvgPool AvgPool3D AvgPoolGrad AvgPool3DGrad Conv2DBackpropInput Conv2DBackpropFilter "
    "Conv3DBackpropInputV2 Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropInput "
    "DepthwiseConv2dNativeBackpropFilter SpaceToBatchND BatchToSpaceND DepthToSpace SpaceToDepth "
    "ResizeNearestNeighbor ResizeNearestNeighborGrad ResizeBilinear ResizeBilinearGrad "
    "UnsortedSegmentSum SegmentSum ScatterNd TensorScatterAdd TensorScatterUpdate DynamicStitch "
    "Shape ShapeN Size Rank ZerosLike OnesLike TensorListGetItem "
    "AssignVariableOp AssignAddVariableOp AssignSubVariableOp ResourceScatterAdd "
    "ResourceScatterSub ResourceScatterUpdate"
)
# The same, for just the input in this place.
_PASSES_ONE = {
    **dict.fromkeys(_ops("RealDiv Div DivNoNan ReluGrad Relu6Grad LeakyReluGrad EluGrad"), 0),
    **dict.fromkeys(_ops("SeluGrad SoftplusGrad FusedBatchNormGradV3"), 0),
    "SqrtGrad": 1,
    "MaxPoolGrad": 2,
}
_PACKS = _ops(
    "OptionalFromValue TensorListSetItem TensorListPushBack TensorListFromTensor "
    "TensorListScatterV2 TensorListScatterIntoExistingList"
)
_GUARDS = _ops("IsFinite IsNan IsInf")
# What a mask of -inf is meant for.
_TAKES_MASKS = _ops(
    "Softmax LogSoftmax Exp Max Min Maximum Minimum ArgMax ArgMin TopKV2 Multinomial "
    "StatelessMultinomial SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"
)
# These have a finite output if all that goes into them is, and that is looked at.
_BOUNDED = _ops(
    "Relu Relu6 Elu Softplus Tanh Sigmoid Erf Erfc MaxPool RandomUniform StatelessRandomUniformV2"
)
_SOURCES = _ops("Const ReadVariableOp ResourceGather")
# A sum of constants this large, of either sign, may overflow. That of a mere -1e9 cannot.
_HUGE = 1e30


class ScreenPlan:
    """Which tensors of one function to test, and how. `tests` has the answer."""

    def __init__(
        self, function: FunctionEditor, *, outermost: bool, sees_packed: bool, sees_guards: bool
    ) -> None:
        """Only the `outermost` function's results are the call's, and so are tested.

        `sees_packed` also tests what goes into lists and optionals, for a call that returns those.
        `sees_guards` also tests what goes into `IsFinite`, for a step that is skipped unless its
        gradients are finite.
        """
        self._function, self._outermost = function, outermost
        self._passes = _PASSES | IFS | CASES
        self._passes |= (set() if sees_packed else _PACKS) | (set() if sees_guards else _GUARDS)
        self.tests: set[tuple[Ref, Test]] = set()
        for node in function.nodes.values():
            for ref in self._hidden_by(node):
                self._watch_input(node, ref)
        for ref in filter(function.is_float, function.results if outermost else ()):
            self._watch_masked(ref)
        self._drop_needless()

    def _hidden_by(self, node: NodeDef) -> list[Ref]:
        function, inputs = self._function, inputs_of(node)
        if node.op in IFS:
            # A condition may be a number.
            inputs = inputs[:1]
        elif node.op in self._passes or _propagates(node) or self._is_float_cast(node):
            return []
        elif node.op in _PASSES_ONE:
            del inputs[_PASSES_ONE[node.op]]
        return [*filter(function.is_float, inputs)]

    def _is_float_cast(self, node: NodeDef) -> bool:
        return node.op == "Cast" and all(
            tf.as_dtype(node.attr[side].type).is_floating for side in ("SrcT", "DstT")
        )

    def _watch_input(self, node: NodeDef, ref: Ref) -> None:
        if node.op.endswith("Multinomial"):
            self.tests.add((ref, "choice"))
        elif node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type).is_integer:
            self.tests.add((f"{node.name}:y:0", "fits"))
        elif node.op.startswith("FusedBatchNormV") and ref == node.input[0] and _trains(node):
            self.tests.add((ref, "moderate"))
        if node.op in _TAKES_MASKS:
            self._watch_masked(ref)
        elif node.op == "RealDiv" and (root := self._made_by(ref, "Sqrt")) is not None:
            # TensorFlow would multiply by an Rsqrt. A NaN that the root makes is passed on.
            self._watch(root.input[0])
        else:
            self._watch(ref)

    def _made_by(self, ref: Ref, *ops: str) -> NodeDef | None:
        node = self._function.producer(ref)
        return node if node is not None and node.op in ops else None

    def _factors(self, ref: Ref) -> list[Ref]:
        """The operands of a float32 product plus a bias. If they are moderate, it is finite."""
        added = self._made_by(ref, "BiasAdd", "AddV2")
        first, *bias = [ref] if added is None else inputs_of(added)
        product = self._made_by(first, *_PRODUCTS)
        is_wide = self._function.dtypes[ref] in (tf.float32, tf.bfloat16)
        return [*inputs_of(product), *bias] if product is not None and is_wide else []

    def _watch(self, ref: Ref) -> None:
        """Test a tensor, by way of earlier ones where its own test would keep ops from fusing."""
        while (earlier := self._same_health(ref)) is not None:
            ref = earlier
        node = self._function.producer(ref)
        if factors := self._factors(ref):
            self.tests.update((factor, "moderate") for factor in factors)
        elif node is not None and node.op == "Const":
            if np.isnan(_constant(node)).any():
                self.tests.add((ref, "no_nan"))
        elif node is None or node.op not in _BOUNDED:
            self.tests.add((ref, "each_finite" if self._may_be_huge(node) else "finite"))

    def _same_health(self, ref: Ref) -> Ref | None:
        """The tensor that this one only rearranges, or scales by a constant of at most 1."""
        if (node := self._made_by(ref, *_REARRANGES)) is not None:
            return inputs_of(node)[0]
        if (node := self._made_by(ref, "Mul")) is not None:
            for scale, other in itertools.permutations(inputs_of(node)):
                if (const := self._made_by(scale, "Const")) is not None and (
                    _constant(const) <= 1
                ).all():
                    return other
        return None

    def _watch_masked(self, ref: Ref) -> None:
        """An Inf that was written or fed is no fault here, so look at what it was added to."""
        parts = reach([ref], self._parts)
        if not any(self._may_be_mask(part) for part in parts):
            self._watch(ref)
            return
        self.tests.add((ref, "no_nan"))
        for part in parts:
            if not (self._parts(part) or self._is_source(part)):
                self._watch(part)

    def _parts(self, ref: Ref) -> list[Ref]:
        node = self._function.producer(ref)
        if node is None:
            return []
        inputs = [*filter(self._function.is_float, inputs_of(node))]
        is_safe_cast = self._is_float_cast(node) and (
            self._function.dtypes[inputs[0]].size <= self._function.dtypes[ref].size
        )
        return inputs if node.op in _MOVES | _ADDS - {"BiasAdd"} or is_safe_cast else []

    def _is_source(self, ref: Ref) -> bool:
        node = self._function.producer(ref)
        return self._outermost if node is None else node.op in _SOURCES

    def _may_be_mask(self, ref: Ref) -> bool:
        node = self._function.producer(ref)
        if node is not None and node.op == "Const":
            return _is_huge(node)
        return self._is_source(ref) or self._may_be_huge(node)

    def _may_be_huge(self, node: NodeDef | None) -> bool:
        """Whether it is like `(1 - mask) * float32.min`."""
        inputs = map(self._function.producer, inputs_of(node) if node is not None else ())
        return any(each is not None and each.op == "Const" and _is_huge(each) for each in inputs)

    def _drop_needless(self) -> None:
        """A tensor needs no test if that of a later one would fail with it."""

        def shown_by(ref: Ref) -> Iterable[Ref]:
            node = self._function.producer(ref)
            return inputs_of(node) if node is not None and node.op in _SHOWS else ()

        tested = [ref for ref, test in self.tests if test not in ("no_nan", "choice", "fits")]
        shown = reach((earlier for ref in tested for earlier in shown_by(ref)), shown_by)
        shown |= {ref for ref, test in self.tests if test == "moderate"}
        self.tests = {(r, test) for r, test in self.tests if r not in shown or test == "moderate"}


def _propagates(node: NodeDef) -> bool:
    return traits_named(meaning(node.op)).propagates


def _trains(batch_norm: NodeDef) -> bool:
    return "is_training" not in batch_norm.attr or bool(batch_norm.attr["is_training"].b)


def _constant(node: NodeDef) -> np.ndarray:
    proto = node.attr["value"].tensor
    is_real = tf.as_dtype(proto.dtype).is_floating or tf.as_dtype(proto.dtype).is_complex
    if not (is_real and tf.TensorShape(proto.tensor_shape).num_elements()):
        return np.zeros(0)
    return np.asarray(np.abs(tf.make_ndarray(proto)), np.float64)


def _is_huge(constant: NodeDef) -> bool:
    return bool((_constant(constant) > _HUGE).any())
