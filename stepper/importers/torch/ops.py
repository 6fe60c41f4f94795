"""What an fx node's op is and does, read from its schema."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from stepper.importers.torch import private, traits
from stepper.importers.torch.private import HigherOrderOperator, OpOverload

FILE_OPS = frozenset(("from_file", "save", "load_tensor"))
_UNINITIALIZED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)


def full_name(op: Any) -> str:
    """Such as `aten.add.Tensor`, or `cond` and `getitem` for what is not an aten op."""
    return str(op) if isinstance(op, OpOverload) else bare_name(op)


def bare_name(op: Any) -> str:
    return str(op.overloadpacket.__name__ if isinstance(op, OpOverload) else op.__name__)


def meaning(op: Any) -> str:
    return traits.meaning(bare_name(op))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that the node gives, under the names in its op's schema."""
    if isinstance(node.target, OpOverload):
        names = [argument.name for argument in private.schema_of(node.target).arguments]
    else:
        names = [f"arg{position}" for position in range(len(node.args))]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def plain(value: Any) -> Any:
    """An argument that is no tensor as a plain Python value."""
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if value is None or isinstance(value, int | float | complex | str):
        return value
    return str(value).removeprefix("torch.")


def attributes(node: fx.Node) -> dict[str, Any]:
    """The arguments that no other node computes."""
    arguments = named_arguments(node).items()
    return {name: plain(value) for name, value in arguments if not nodes_in(value)}


def nodes_in(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(argument, found.append)
    return found


def _settings(node: fx.Node, op: OpOverload) -> dict[str, Any]:
    """As `named_arguments`, with the defaults too."""
    return {a.name: a.default_value for a in private.schema_of(op).arguments} | named_arguments(
        node
    )


def is_arithmetic(op: Any) -> bool:
    """Whether this is one of the Python functions that graphs apply to sizes and numbers."""
    module = getattr(op, "__module__", None)
    if module == "torch":
        return bool(op.__name__.lstrip("_").startswith("sym_"))
    return op is round or module in (operator.add.__module__, "math")


def is_detach_in_place(op: Any) -> bool:
    """`torch.tensor([...])` is traced with one. With autograd off it alters nothing."""
    return op is torch.ops.aten.detach_.default


def alters_arguments(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or is_detach_in_place(op):
        return False
    settings = _settings(node, op)
    # The norms update their running statistics without saying so in their schemas.
    training = settings.get("training", settings.get("use_input_stats", "stats" in bare_name(op)))
    if training and settings.get("running_mean") is not None:
        return not bare_name(op).endswith("_functional")
    return bool(private.schema_of(op).is_mutable)


def is_random(node: fx.Node) -> bool:
    """Whether the node may draw numbers. An op from outside torch need not say that it does."""
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator) and bare_name(op).startswith("auto_functional")
    if op.namespace not in ("aten", "prims"):
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    settings = _settings(node, op)
    rate = "p" if "dropout" in bare_name(op) else "dropout_p"
    switches = (settings.get(name) for name in ("train", "training", "dropout", rate))
    return not any(switch == 0 for switch in switches)


def is_uninitialized(op: Any) -> bool:
    return bare_name(op) in _UNINITIALIZED


def is_assertion(op: Any) -> bool:
    return any(word in bare_name(op) for word in ("assert", "constrain", "check"))
