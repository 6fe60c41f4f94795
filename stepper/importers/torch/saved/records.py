"""What `graph.json` says of torch's tensors and kernels."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from stepper.saving.folder import Record
from stepper.saving.graph_file import GraphFile, Index


class Tagged(Record, tag=str.lower, tag_field="kind"):
    """One of several kinds of record, which its field `kind` tells apart."""


class Dense(Tagged):
    """Where a tensor's elements lie in memory, on which an op's rounding can depend."""

    dtype: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index
    device: str
    is_conjugate: bool = False
    is_negated: bool = False
    #: For a value that is neither an input nor a variable, its entry in `stored.npz`.
    entry: str | None = None


class Sparse(Tagged):
    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
    shape: tuple[Index, ...]
    #: Its indices, and then its values.
    parts: tuple[Dense, ...]
    is_coalesced: bool = False


class Plain(Tagged):
    """One of Python's own values."""

    value: Any


ValueRecord: TypeAlias = Dense | Sparse | Plain


class Draw(Record):
    """A random op's generator. With no `state`, the node has that among its `updates`."""

    device: str
    is_default: bool
    state: Dense | None = None


class Given(Tagged):
    """Results that do not depend on the node's inputs."""

    results: list[ValueRecord]


class Stored(Tagged):
    """The arguments and the results of each time that an op ran."""

    cases: list[tuple[list[ValueRecord], list[ValueRecord]]]


class Dropout(Tagged):
    """Dropout with the mask that it drew."""

    mask: Dense
    scale: float


class Fails(Tagged):
    reason: str
    #: Whether only a replay fails, and the program's op did not.
    cannot_replay: bool = False


class Op(Tagged):
    """One of torch's ops. A tensor among its arguments is `{"input": null}`."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: Of a recorded op: the results that are the node's outputs, before those that it wrote to.
    kept: list[Index] | None = None
    has_grad_enabled: bool = False
    garbage: Dense | None = None
    #: Of an exported one: whether it gives a sequence of outputs.
    several: bool = False
    draw: Draw | None = None
    #: What stands in for it where its device is missing.
    elsewhere: Given | Stored | Dropout | Fails | None = None


class Rule(Tagged):
    """A loop or a branch. A body among its arguments is `{"body": N}`."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class View(Tagged):
    wanted: Dense
    pieces: list[Dense]


class Read(Tagged):
    op: Op | None
    recorded: ValueRecord
    refuses: bool


class Zero(Tagged):
    stale: Dense


class Simple(Tagged):
    does: Literal["identity", "replace_variable", "copy_to_variable"]


Kernel: TypeAlias = Op | Rule | View | Read | Zero | Simple | Given | Stored | Dropout | Fails


class File(GraphFile[Kernel, ValueRecord]):
    """`graph.json`, with how each entry of `inputs.npz` and `variables.npz` lies in memory."""

    inputs: dict[str, ValueRecord]
    variables: dict[str, ValueRecord]
