"""Where the quantised ops of ONNX and onnxruntime have their codes, scales and zero points."""

from __future__ import annotations

import re
from typing import NamedTuple

from onnx import NodeProto

from stepper.engine.capabilities import QuantisedOp, QuantisedTensor
from stepper.graph import Node, Tensor
from stepper.importers.onnx.traits import meaning


class _Takes(NamedTuple):
    """The positions of some codes and of what goes with them, among an op's inputs."""

    codes: int
    scale: int | None = None
    zero_point: int | None = None
    axis: int = -1


class _Form(NamedTuple):
    float_op: str
    takes: list[_Takes]
    #: The position of the output's scale, which its zero point follows.
    gives: int | None = None


_FIRST, _SECOND = _Takes(0, 1, 2), _Takes(3, 4, 5)
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_QUANTISED_OPS = {
    **{f"QLinear{op}": _Form(op, [_FIRST], 3) for op in _UNARY},
    **{f"QLinear{op}": _Form(op, [_FIRST, _SECOND], 6) for op in ("Add", "MatMul", "Mul")},
    "QLinearConv": _Form("Conv", [_FIRST, _Takes(3, 4, 5, axis=0), _Takes(8)], 6),
    "QLinearWhere": _Form("Where", [_Takes(1, 2, 3), _Takes(4, 5, 6)], 7),
    "QGemm": _Form("Gemm", [_FIRST, _SECOND, _Takes(6)], 7),
    "ConvInteger": _Form("Conv", [_Takes(0, None, 2), _Takes(1, None, 3, axis=0)]),
    "MatMulInteger": _Form("MatMul", [_Takes(0, None, 2), _Takes(1, None, 3)]),
    "MatMulIntegerToFloat": _Form("MatMul", [_Takes(0, 2, 4), _Takes(1, 3, 5)]),
    "DynamicQuantizeMatMul": _Form("MatMul", [_Takes(1, 2, 3)]),
    "DynamicQuantizeLSTM": _Form("LSTM", [_Takes(1), _Takes(2)]),
    "QAttention": _Form("Attention", [_Takes(0, 3, 6), _Takes(1, 4, 7)]),
    "QEmbedLayerNormalization": _Form(
        "EmbedLayerNormalization", [_Takes(at, at + 6, at + 11) for at in range(2, 7)]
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
        form = _Form("Concat", [_Takes(i, i + 1, i + 2) for i in range(2, len(proto.input), 3)], 0)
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
