"""What ONNX's ops mean, and where the quantised ones have their codes, scales and zero points."""

from __future__ import annotations

import re
from typing import NamedTuple

from onnx import NodeProto

from stepper.engine.capabilities import QuantisedOp, QuantisedTensor
from stepper.engine.traits import by_name
from stepper.graph import Node, Tensor

_MEANINGS = by_name(
    {
        "batch_norm": "BatchNormalization",
        "categorical": "Multinomial",
        "dequantize": "DequantizeLinear",
        "eq": "Equal",
        "full": "ConstantOfShape",
        "gather": "GatherElements",
        "gather_nd": "GatherND",
        "ge": "GreaterOrEqual",
        "group_norm": "GroupNormalization",
        "gt": "Greater",
        "instance_norm": "InstanceNormalization",
        "label_loss": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        "layer_norm": "LayerNormalization",
        "le": "LessOrEqual",
        "leaky_relu": "LeakyRelu",
        "lt": "Less",
        "mean": "ReduceMean",
        "random_normal": "RandomNormal RandomNormalLike",
        "random_uniform": "RandomUniform RandomUniformLike",
        "reshape": "Flatten",
        "scatter": "ScatterElements",
        "scatter_nd": "ScatterND",
        "sum": "ReduceSum",
    }
)


def meaning(op: str) -> str:
    """The shared op kind for an op type."""
    return _MEANINGS.get(op, op.lower())


class _InputPositions(NamedTuple):
    """The positions of some codes and of what goes with them, among an op's inputs."""

    codes: int
    scale: int | None = None
    zero_point: int | None = None
    axis: int = -1


class _QuantisedSignature(NamedTuple):
    """The float op that a quantised one stands for, and which of its inputs are what."""

    float_op: str
    takes: list[_InputPositions]
    #: The position of the output's scale, which its zero point follows.
    gives: int | None = None


_FIRST, _SECOND = _InputPositions(0, 1, 2), _InputPositions(3, 4, 5)
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_QUANTISED_OPS = {
    **{f"QLinear{op}": _QuantisedSignature(op, [_FIRST], 3) for op in _UNARY},
    **{
        f"QLinear{op}": _QuantisedSignature(op, [_FIRST, _SECOND], 6)
        for op in ("Add", "MatMul", "Mul")
    },
    "QLinearConv": _QuantisedSignature(
        "Conv", [_FIRST, _InputPositions(3, 4, 5, axis=0), _InputPositions(8)], 6
    ),
    "QLinearWhere": _QuantisedSignature(
        "Where", [_InputPositions(1, 2, 3), _InputPositions(4, 5, 6)], 7
    ),
    "QGemm": _QuantisedSignature("Gemm", [_FIRST, _SECOND, _InputPositions(6)], 7),
    "ConvInteger": _QuantisedSignature(
        "Conv", [_InputPositions(0, None, 2), _InputPositions(1, None, 3, axis=0)]
    ),
    "MatMulInteger": _QuantisedSignature(
        "MatMul", [_InputPositions(0, None, 2), _InputPositions(1, None, 3)]
    ),
    "MatMulIntegerToFloat": _QuantisedSignature(
        "MatMul", [_InputPositions(0, 2, 4), _InputPositions(1, 3, 5)]
    ),
    "DynamicQuantizeMatMul": _QuantisedSignature("MatMul", [_InputPositions(1, 2, 3)]),
    "DynamicQuantizeLSTM": _QuantisedSignature("LSTM", [_InputPositions(1), _InputPositions(2)]),
    "QAttention": _QuantisedSignature(
        "Attention", [_InputPositions(0, 3, 6), _InputPositions(1, 4, 7)]
    ),
    "QEmbedLayerNormalization": _QuantisedSignature(
        "EmbedLayerNormalization", [_InputPositions(at, at + 6, at + 11) for at in range(2, 7)]
    ),
}
# The float op and the position of the codes, for ops that may pack several into a byte.
_PACKED = {
    "GatherBlockQuantized": ("Gather", 0),
    "MatMulBnb4": ("MatMul", 1),
    "MatMulNBits": ("MatMul", 1),
}
# What onnxruntime's quantisers add to the name of a node that they replace.
_ADDED_TO_NAMES = re.compile(r"(_quant|(_matmul)?_Q\d|_Bnb4)$")


def quantised_op(node: Node, proto: NodeProto) -> QuantisedOp | None:
    """What a node does to real values, if it takes or gives codes."""
    if proto.domain not in ("", "com.microsoft") or not node.outputs:
        return None
    op, attrs, output = node.op, node.attrs, node.outputs[0]
    # A node's own inputs leave out the optional ones that are empty.
    present = (position for position, name in enumerate(proto.input) if name)
    inputs: dict[int | None, Tensor] = dict(zip(present, node.inputs, strict=False))

    if op in ("QuantizeLinear", "DequantizeLinear") and 0 in inputs:
        grid = inputs.get(1), inputs.get(2), attrs.get("axis", 1), attrs.get("block_size", 0)
        if op == "QuantizeLinear":
            return QuantisedOp("quantize", gives=QuantisedTensor(output, *grid))
        return QuantisedOp("dequantize", [QuantisedTensor(inputs[0], *grid)])
    if op == "DynamicQuantizeLinear" and len(node.outputs) == 3:
        return QuantisedOp(
            "quantize", gives=QuantisedTensor(output, node.outputs[1], node.outputs[2])
        )
    if op in _PACKED and _PACKED[op][1] in inputs:
        float_op, position = _PACKED[op]
        packed = QuantisedTensor(inputs[position], bits=attrs.get("bits", 4))
        return QuantisedOp(meaning(float_op), [packed])

    form = _QUANTISED_OPS.get(op)
    if op == "QLinearConcat":
        form = _QuantisedSignature(
            "Concat", [_InputPositions(i, i + 1, i + 2) for i in range(2, len(proto.input), 3)], 0
        )
    if form is None:
        return None
    is_transposed = attrs.get("transB")
    takes = [
        QuantisedTensor(
            inputs[codes], inputs.get(scale), inputs.get(zero), 0 if is_transposed else axis
        )
        for codes, scale, zero, axis in form.takes
        if codes in inputs
    ]
    gives = QuantisedTensor(output) if op in ("ConvInteger", "MatMulInteger") else None
    if form.gives is not None and form.gives in inputs:
        gives = QuantisedTensor(output, inputs[form.gives], inputs.get(form.gives + 1))
    rounds = inputs.get(0) if op.startswith("DynamicQuantize") else None
    rounds_within = form.float_op == "LSTM"
    return QuantisedOp(meaning(form.float_op), takes, gives, rounds, rounds_within)


def float_name(node: Node) -> str:
    """What a node was called before onnxruntime quantised it."""
    return _ADDED_TO_NAMES.sub("", node.name)
