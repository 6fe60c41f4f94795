"""What TensorFlow's ops mean, and what they do besides computing.

TensorFlow's one `is_stateful` flag does not tell a print from a random draw or an update.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tensorflow as tf

from stepper.engine.traits import by_name
from stepper.graph import Kernel, Node, Tensor

Operation: TypeAlias = Any

PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}
REFERENCE_VARIABLES = {"Variable", "VariableV2"}
VARIABLES = {"VarHandleOp", *REFERENCE_VARIABLES}
#: Each output is the input in the same place, whatever it holds.
FORWARDING = {"Identity", "IdentityN", "RefIdentity", "StopGradient", "Snapshot", "NoOp"}
ASSIGNMENTS = {"AssignVariableOp", "Assign"}
INITIALIZATION_TESTS = {"VarIsInitializedOp", "IsVariableInitialized"}
#: Any other op that takes a variable itself updates it.
VARIABLE_READS = {
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "DisableCopyOnRead",
    "RefIdentity",
    *INITIALIZATION_TESTS,
}
V1_CONTROL_FLOW = {
    prefix + name
    for prefix in ("", "Ref")
    for name in ("Switch", "Merge", "Enter", "Exit", "NextIteration")
}

_RESOURCE = tf.resource.as_datatype_enum
# Marked stateful only so that TensorFlow neither prunes nor folds them.
_PURE = {
    "Assert",
    "CheckNumerics",
    "CheckNumericsV2",
    "DeepCopy",
    "DeviceIndex",
    "Empty",
    "GuaranteeConst",
    "IsTensorFloat32Enabled",
    "StatelessRandomGetAlg",
}
# Marked stateless, though they look outside the graph.
_IMPURE = {"ReadFile", "MatchingFiles", "ImmutableConst", "PyFuncStateless"}
_LOOKS_ONLY = re.compile(r"LookupTable(Find|Size|Export)|Queue(Size|IsClosed)|.*ToStringHandle")
_WRITES_FILES = re.compile(r"WriteFile|Save|MergeV2Checkpoints")
_USES_VARIABLE = re.compile(
    r"\w+VariableOp|Var|DisableCopyOnRead|Rng|Stateful(Uniform|Standard|Truncated|Random)"
    r"|Resource(Apply|SparseApply|Scatter|Gather|StridedSliceAssign|CountUpTo)"
)
_MAKES_DATASET = re.compile(r"(?!Reduce|Save|Register|InitializeTable)\w+Dataset(V\d)?")

_USE_V2 = "Call tf.compat.v1.enable_control_flow_v2() before building the graph."
_REFUSALS = {
    "|".join(V1_CONTROL_FLOW): (
        "it is TensorFlow 1's Switch and Merge control flow, in which a node runs any number of "
        f"times. {_USE_V2} To freeze a graph, pass lower_control_flow=False."
    ),
    r"TensorArray\w*|Stack(Push|Pop|Close)?(V2)?": (
        f"its storage lasts for one call of TensorFlow's own executor. {_USE_V2}"
    ),
    "(Destroy)?TemporaryVariable": (
        "its storage lasts for one call of TensorFlow's own executor. Use tf.add_n or a variable."
    ),
    "RefSelect": "which variable it hands on is known only as it runs. Choose between values.",
    "DestroyResourceOp": "what it destroys could not be put back. Run it in a call of its own.",
    r"Inplace\w+": "it overwrites its input. Use tf.tensor_scatter_nd_update or its like.",
    "MutexLock|ConsumeMutexLock": (
        "a stopped run would hold the lock for good. Step the code outside its CriticalSection."
    ),
    r"Send|Recv|Collective\w+|Nccl\w+|(In|Out)feed\w+|CrossReplicaSum|AllToAll|\w*TPU\w*": (
        "it waits for other devices. Step one replica, with no distribution strategy."
    ),
    "For|MapDefun|SymbolicGradient|BatchFunction|RemoteCall": (
        "it calls a function in a way that only TensorFlow's own executor can. "
        "Use tf.while_loop or tf.function."
    ),
}
_REFUSED = {re.compile(pattern): reason for pattern, reason in _REFUSALS.items()}


@dataclass(eq=False, repr=False, slots=True)
class TfNode(Node):
    """A node with what only TensorFlow's need."""

    #: For an effect that uses up or adds to outside state: it keeps its first results for the
    #: whole run, whatever becomes of its inputs.
    fires_once: bool = False
    #: Why a closure that holds this node cannot be stepped rightly. Where that depends on which
    #: tensors the closure uses, a function of them that gives the reason, or "".
    refusal: str | Callable[[Container[Tensor]], str] = ""
    #: The op with float64 in the place of its float types, if it only computes.
    in_float64: Kernel | None = None
    #: Its op, and the dtypes of the resource variables among that one's inputs, for saving it.
    definition: Operation = None
    variable_types: Mapping[int, Any] = field(default_factory=dict)

    def wide_kernel(self) -> Kernel | None:
        return self.in_float64 or self.compute


def is_fired_once(node: Node) -> bool:
    """Whether a node keeps its first results for the whole run."""
    return isinstance(node, TfNode) and node.fires_once


def first_refusal(nodes: Iterable[Node], used: Container[Tensor]) -> str:
    """Why these nodes cannot be stepped when these tensors are used, or nothing."""
    refusals = (node.refusal for node in nodes if isinstance(node, TfNode))
    return next(filter(None, (r(used) if callable(r) else r for r in refusals)), "")


class Refused(Exception):
    """Why an op cannot be stepped rightly, and the way round."""


def refusal(node: Node, reason: object) -> str:
    """The message for a node that cannot be stepped."""
    return f'Cannot step "{node.name}" ({node.op}): {reason}'


def check_steppable(op: Operation) -> None:
    """Raise `Refused` if ops of this type can never be stepped."""
    for pattern, reason in _REFUSED.items():
        if pattern.fullmatch(op.type):
            raise Refused(reason)


def has_attr(op: Operation, name: str) -> bool:
    """Whether the op's definition has an attribute of this name."""
    return any(attr.name == name for attr in op.op_def.attr)


def is_opaque(tensor: Any) -> bool:
    """Whether a tensor is a handle or a variant, which numpy cannot hold."""
    return tensor.dtype.base_dtype in (tf.resource, tf.variant)


def is_handle_argument(argument: Any) -> bool:
    """Whether an op's definition asks for a resource or a reference here, and not for a value."""
    return bool(argument.type == _RESOURCE or argument.is_ref)


def is_random(op: Operation) -> bool:
    """Whether an op draws from a random stream of its own."""
    return has_attr(op, "seed2")


def is_seeded(op: Operation) -> bool:
    """Whether a random op gives the same numbers in every process."""
    return is_random(op) and bool(op.get_attr("seed") or op.get_attr("seed2"))


def makes_handle(op: Operation) -> bool:
    """Whether the op only names a queue, table, iterator or the like, or describes a dataset."""
    return _makes_handle(op.type, op.op_def)


def _makes_handle(op_type: str, op_def: Any) -> bool:
    # An anonymous resource is a new one each time, so making it is an effect.
    return makes_dataset(op_type) or (
        not op_type.startswith("Anonymous") and any(map(is_handle_argument, op_def.output_arg))
    )


def makes_dataset(op_type: str) -> bool:
    """Whether ops of this type only describe a dataset."""
    return bool(_MAKES_DATASET.fullmatch(op_type))


def must_be_logged(op_type: str, op_def: Any) -> bool:
    """Whether a replay could not work out again what an op gave, or would repeat what it did."""
    if op_type in _PURE or _USES_VARIABLE.match(op_type) or _makes_handle(op_type, op_def):
        return False
    return bool(op_def.is_stateful) or op_type in _IMPURE


def uses_resources(op: Operation) -> bool:
    """Whether the op makes or touches something that lives in a session or the eager context."""
    arguments = (*op.op_def.input_arg, *op.op_def.output_arg)
    return (
        any(map(is_handle_argument, arguments))
        or has_attr(op, "container")
        or "Dataset" in op.type
        or "Session" in op.type
    )


def is_effect(op: Operation) -> bool:
    """For an op that uses no variable, whether it cannot be undone or repeated."""
    if op.type in _PURE or makes_handle(op):
        return False
    return op.op_def.is_stateful or op.type in _IMPURE or is_random(op) or uses_resources(op)


def fires_once(op: Operation) -> bool:
    """Whether an effect takes from or adds to something, so that new inputs must not repeat it."""
    changes = uses_resources(op) and not _LOOKS_ONLY.match(op.type)
    return changes or bool(_WRITES_FILES.match(op.type))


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
    """The name under which `engine.traits` knows an op type."""
    return _MEANINGS.get(op, "slope" if op.endswith("Grad") else op.lower())
