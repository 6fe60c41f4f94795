"""What `graph.json` says of TensorFlow's kernels, and which ops a saved call may name."""

from __future__ import annotations

import re
from typing import Literal

import tensorflow as tf

from stepper.importers.tensorflow import kinds
from stepper.importers.tensorflow.kinds import Operation
from stepper.saving.folder import Record
from stepper.saving.graph_file import Index

_ON_VARIABLES = re.compile(
    r"(Resource)?(Assign|Apply|SparseApply|Scatter|Gather|StridedSliceAssign|CountUpTo)\w*"
    r"|VariableShape|DisableCopyOnRead|Rng\w*Skip|Stateful\w*(Uniform|Normal|Binomial)\w*"
)
# Marked stateless, but they end the process, or reach a file that they are given the name of.
_NOT_JUST_COMPUTING = re.compile(r"Abort|GenerateVocabRemapping|(De|En)codeProto\w*|_.*|Debug.*")


class KernelRecord(Record):
    """What computes a node.

    An `op` runs, and a `frame` is a loop, branch or call. `stored.npz` has the results of a
    `constant`, of a `stored` op by its inputs, and of an `effect` by its pass and their digest.
    """

    kind: Literal[
        "op",
        "frame",
        "forward",
        "is_initialized",
        "composite",
        "handle",
        "constant",
        "stored",
        "effect",
    ]
    #: An op's `NodeDef`, and the number of each input's `DataType`.
    definition: bytes = b""
    input_types: tuple[Index, ...] = ()
    #: For an op on resource variables, their `DataType`s by their places among its inputs.
    variable_types: dict[Index, Index] = {}  # noqa: RUF012
    entry: str = ""
    #: For an effect, whether what it gives is the same whatever it takes.
    fires_once: bool = False
    #: The fields of a `Naming` and of a `Reading` around it.
    handles: dict[Index, str] = {}  # noqa: RUF012
    sources: dict[Index, tuple[Index, str]] = {}  # noqa: RUF012
    count: Index | None = None
    takes_unset: bool = False


def is_known(op: Operation) -> bool:
    """Whether an op is one of TensorFlow's own that only computes, perhaps on a variable."""
    if any("func" in attr.type for attr in op.op_def.attr) or not hasattr(tf.raw_ops, op.type):
        return False
    if kinds.uses_resources(op):
        return bool(_ON_VARIABLES.fullmatch(op.type))
    return not (kinds.is_effect(op) or _NOT_JUST_COMPUTING.fullmatch(op.type))
