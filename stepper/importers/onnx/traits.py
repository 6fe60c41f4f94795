"""What ONNX's ops mean."""

from stepper.engine.traits import by_name

_MEANINGS = by_name(
    {
        "dequantize": "DequantizeLinear",
        "eq": "Equal",
        "full": "ConstantOfShape",
        "gather": "GatherElements GatherND",
        "ge": "GreaterOrEqual",
        "gt": "Greater",
        "le": "LessOrEqual",
        "lt": "Less",
        "mean": "ReduceMean",
        "random": "RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "sum": "ReduceSum",
    }
)


def meaning(op: str) -> str:
    """The shared word for an op type."""
    return _MEANINGS.get(op, op.lower())
