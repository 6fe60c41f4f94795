"""The records in `graph.json` of torch's tensors and kernels, and the ops that they may name.

They differ from other frameworks' records because each value also has its strides and device.
"""

from __future__ import annotations

import math
import operator
import re
from functools import cache
from typing import Any, Literal, TypeAlias

import torch

from stepper.importers.torch import ops, private
from stepper.saving.folder import Record
from stepper.saving.graph_file import GraphFile, Index

_NAME = re.compile(r"(aten|prims)\.(\w+)\.(\w+)")
# These reach a file, the terminal or a setting, run a backward pass, or take on trust where a
# tensor's elements lie.
_NOT_JUST_COMPUTING = re.compile(
    "|".join([*ops.FILE_OPS, "_print|_cufft.*|_backward|set_?|set_data|_reshape_alias.*|.*_unsafe"])
)
# The same ops, but these check their bounds.
_CHECKED = {"aten._reshape_alias.default": "aten.as_strided.default"}
_OPERATORS = "add sub mul truediv floordiv mod neg pos abs eq ne lt le gt ge and_ or_ not_ getitem"
_SIZES = "sym_max sym_min sym_float sym_int sym_not sym_ite sym_sum _sym_sqrt"
#: What exported programs do to sizes and numbers. A power or a shift could take for ever.
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(torch, name) for name in _SIZES.split()},
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc)},
}


class Tagged(Record, tag=lambda name: name.removesuffix("Record").lower(), tag_field="kind"):
    """A record whose field `kind` has its class's name, so that it can be read from a union."""


class Dense(Tagged):
    """A dense tensor's layout in memory, on which an op's rounding can depend."""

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
    """A sparse tensor, as the dense tensors that it is made of."""

    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
    shape: tuple[Index, ...]
    #: Its indices, and then its values.
    parts: tuple[Dense, ...]
    is_coalesced: bool = False


class Plain(Tagged):
    """A Python value such as a number, as `to_literal` writes it."""

    value: Any


ValueRecord: TypeAlias = Dense | Sparse | Plain


class Draw(Record):
    """The generator of a random op. With no `state` here, the node's `updates` hold that."""

    device: str
    is_default: bool
    state: Dense | None = None


class Given(Tagged):
    """Fixed results, whatever the inputs: a constant's, or what a collective received."""

    results: list[ValueRecord]


class Stored(Tagged):
    """The arguments and the results of each call of an op that cannot run from a folder."""

    cases: list[tuple[list[ValueRecord], list[ValueRecord]]]


class Dropout(Tagged):
    """Dropout with the mask that it drew."""

    mask: Dense
    scale: float


class Fails(Tagged):
    """An op that raises an error, with that error's message."""

    reason: str
    #: Whether only a replay fails, and the program's op did not.
    cannot_replay: bool = False


class OpRecord(Tagged):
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
    #: What takes its place where its device is missing.
    elsewhere: Given | Stored | Dropout | Fails | None = None


class Rule(Tagged):
    """A loop or a branch. A body among its arguments is `{"body": N}`."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class View(Tagged):
    """A tensor that is read from a storage into which the node's inputs were written in turn."""

    wanted: Dense
    pieces: list[Dense]


class ReadRecord(Tagged):
    """A value that Python read, as by `.item()`. A replay checks that it is still the same."""

    op: OpRecord | None
    recorded: ValueRecord
    refuses: bool


class Zero(Tagged):
    """Sets to zero the `stale` elements of a tensor, which the call never wrote."""

    stale: Dense


class Simple(Tagged):
    """A kernel with no settings, by the name of its function in `kernels`."""

    does: Literal["identity", "replace_variable", "copy_to_variable"]


TorchRecord: TypeAlias = (
    OpRecord | Rule | View | ReadRecord | Zero | Simple | Given | Stored | Dropout | Fails
)


class TorchGraphFile(GraphFile[TorchRecord, ValueRecord]):
    """`graph.json`, with how each entry of `inputs.npz` and `variables.npz` lies in memory."""

    inputs: dict[str, ValueRecord]
    variables: dict[str, ValueRecord]


@cache
def op_named(name: str) -> Any:
    """The op of a name such as `aten.add.Tensor`, or None if a folder may not run it."""
    if (match := _NAME.fullmatch(name)) is None:
        return _ARITHMETIC.get(name)
    namespace, bare, overload = match.groups()
    op: Any = getattr(getattr(getattr(torch.ops, namespace), bare, None), overload, None)
    is_known = isinstance(op, private.OpOverload) and not _NOT_JUST_COMPUTING.fullmatch(bare)
    return op if is_known and private.has_kernel(op) else None


def op_name(op: Any) -> str | None:
    """The name under which an op is saved, or None if `op_named` would refuse it."""
    name = str(op) if isinstance(op, private.OpOverload) else getattr(op, "__name__", "")
    return name if op_named(name) is op else _CHECKED.get(name)
