"""ONNX's reference evaluator, for nodes that onnxruntime has no kernel for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, TypeProto, helper

from stepper.errors import UnimplementedError
from stepper.graph import Value
from stepper.importers.onnx.types import dtype_of
from stepper.values.dtypes import Array, DType, is_float, is_integer, is_text, widened

#: Takes a node's inputs, its attributes and its first output's dtype. Gives inputs that mean the
#: same, and that the reference evaluator gets right.
Mend: TypeAlias = Callable[[list[Array], Mapping[str, Any], DType | None], list[Array]]


def reference_evaluator(model: ModelProto) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """Computes a model of one node, whose outputs have their types, from its inputs in order."""
    from onnx.reference import ReferenceEvaluator

    node = model.graph.node[0]
    if node.op_type == "Attention" and onnx.__version__ == "1.19.0":
        raise UnimplementedError(
            "this onnxruntime cannot compute Attention, and onnx 1.19.0 gets grouped heads and "
            "cached keys wrong. Install onnx 1.19.1, or inject its outputs to go on."
        )
    names = [each.name for each in model.graph.input]
    types = [output.type for output in model.graph.output]
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    mend = _MENDS.get(node.op_type)
    if node.op_type == "PRelu" and model.opset_import[0].version < 7:
        mend = _align_to_channels
    elif attrs.get("broadcast") and node.op_type != "Gemm":
        # Aligned, the inputs broadcast as they do today.
        mend = _align_to_axis
        del node.attribute[:]
    evaluator = ReferenceEvaluator(model)

    def run(values: Sequence[Value]) -> Sequence[Value]:
        # Some of its ops write to their inputs.
        inputs = deepcopy(list(values))
        with warnings.catch_warnings(action="ignore"):
            inputs = mend(inputs, attrs, dtype_of(types[0])) if mend else inputs
            outputs = evaluator.run(None, dict(zip(names, inputs, strict=True)))
            return [*map(_as_onnxruntime_would, outputs, types)]

    return run


def _as_onnxruntime_would(value: Value, kind: TypeProto) -> Value:
    """The reference evaluator is loose with dtypes, and gives scalars for arrays with no axes."""
    if isinstance(value, list):
        return [_as_onnxruntime_would(item, kind) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object if is_text(array.dtype) else dtype_of(kind) or array.dtype, "C")


def _align_to_axis(inputs: list[Array], attrs: Mapping[str, Any], _: DType | None) -> list[Array]:
    """Before opset 7, `axis` says where the second input's shape begins in the first's."""
    if "axis" not in attrs or inputs[1].size == 1:
        return inputs
    first, second = inputs
    after = first.ndim - attrs["axis"] % first.ndim - second.ndim
    if after < 0:
        raise ValueError(f"{second.shape} does not fit {first.shape} from axis {attrs['axis']}")
    return [first, second.reshape(second.shape + (1,) * after)]


def _align_to_channels(
    inputs: list[Array], _: Mapping[str, Any], dtype: DType | None
) -> list[Array]:
    """Before opset 7, `PRelu` has a slope for each channel."""
    return _align_to_axis(inputs, {"axis": 1}, dtype) if inputs[1].ndim == 1 else inputs


def _saturate(inputs: list[Array], attrs: Mapping[str, Any], dtype: DType | None) -> list[Array]:
    """It quantises by way of int32, in which a huge quotient or an Inf changes its sign."""
    x, scale, *rest = inputs
    if dtype is None or not is_integer(dtype) or not is_float(x.dtype):
        return inputs
    steps, axis = np.abs(widened(scale)), attrs.get("axis", 1)
    if block := attrs.get("block_size"):
        steps = steps.take(np.arange(x.shape[axis]) // block, axis)
    elif steps.size > 1:
        steps = steps.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    # Far outside every quantised type, and far inside int32.
    limit = steps * (1 << 20)
    clipped = np.clip(widened(x), -limit, limit).reshape(x.shape)
    return [clipped, widened(scale), *rest]


_MENDS: dict[str, Mend] = {"QuantizeLinear": _saturate}
