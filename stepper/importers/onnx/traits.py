"""What ONNX's ops mean."""

from stepper.engine.traits import by_name

_MEANINGS = by_name(
    {
        "batch_norm": "BatchNormalization",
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
    """The shared word for an op type."""
    return _MEANINGS.get(op, op.lower())
