"""What TensorFlow's ops mean."""

from stepper.engine.traits import by_name

_MEANINGS = by_name(
    {
        "add": "AddN AddV2",
        "batch_norm": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
        "categorical": "Multinomial StatelessMultinomial",
        "clip": "ClipByValue",
        "conv": "Conv2D Conv3D",
        "cross_entropy": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
        "div": "RealDiv",
        "eq": "Equal",
        "gather": "GatherV2 ResourceGather",
        "gather_nd": "GatherNd ResourceGatherNd",
        "ge": "GreaterEqual",
        "gt": "Greater",
        "identity": "PreventGradient ReadVariableOp Snapshot StopGradient",
        "le": "LessEqual",
        "leaky_relu": "LeakyRelu",
        "lt": "Less",
        "matmul": "BatchMatMul BatchMatMulV2 BatchMatMulV3",
        "max": "Maximum",
        "min": "Minimum",
        "ne": "NotEqual",
        # TensorFlow's op of this name lists indices, and selects nothing.
        "nonzero": "Where",
        "print": "Print PrintV2",
        "python": "EagerPyFunc PyFunc PyFuncStateless",
        "random_normal": "RandomStandardNormal",
        "random_uniform": "RandomUniform",
        "scatter_nd": "TensorScatterAdd TensorScatterSub TensorScatterUpdate",
        "slice": "StridedSlice",
        "stack": "Pack",
        "store": "LookupTableImportV2 LookupTableInsertV2 QueueEnqueueManyV2 QueueEnqueueV2",
        "summary": "WriteHistogramSummary WriteScalarSummary WriteSummary",
        "table_lookup": "LookupTableFind LookupTableFindV2",
        "unsqueeze": "ExpandDims",
        "where": "Select SelectV2",
    }
)


def meaning(op: str) -> str:
    """The shared word for an op type."""
    return _MEANINGS.get(op, "slope" if op.endswith("Grad") else op.lower())
