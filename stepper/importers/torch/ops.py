"""What torch's ops are and do, read from their schemas."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import fx

from stepper.engine.traits import traits_named
from stepper.importers.torch import private, traits
from stepper.importers.torch.private import HigherOrderOperator, OpOverload

FILE_OPS = frozenset(("from_file", "save", "load_tensor"))
_UNINITIALIZED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
#: An argument's position, and its name in case it is given by keyword.
ArgumentSlot: TypeAlias = tuple[int, str]
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
# These write their running statistics, although their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_TRAINING = ("training", "use_input_stats")
# These read memory by absolute position, or change only how a tensor sees it.
_LAYOUT_ONLY = ("as_strided", "resize", "resize_as", "lift_fresh", "record_stream")
# These give the buffers that they write to another size, if those are still empty.
_RESIZING = ("_fused_moving_avg_obs_fq_helper",)
# Only autograd or a checking wrapper calls these, so a wrong shape makes them overrun their memory.
_TRUSTS_SHAPES = re.compile("backward|batch_norm|weight_norm|rnn|lstm|attention|embedding_bag|ctc")


def full_name(op: Any) -> str:
    """Such as `aten.add.Tensor`, or `cond` and `getitem` for what is not an aten op."""
    return str(op) if isinstance(op, OpOverload) else bare_name(op)


def bare_name(op: Any) -> str:
    """An op's name with no namespace or overload, such as `add`."""
    return str(op.overloadpacket.__name__ if isinstance(op, OpOverload) else op.__name__)


def meaning(op: Any) -> str:
    """An op's kind in `engine.traits`, such as `matmul` for `bmm`."""
    return traits.meaning(bare_name(op))


# Exported ops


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
    """The fx nodes in an argument, which may be nested."""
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
    """Whether the node's op works in place."""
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


# Recorded ops


@dataclass(slots=True)
class OpFacts:
    """What recording and replaying need to know of one op."""

    op: Any
    kernel: Callable[..., Any]
    name: str
    argument_names: tuple[str, ...] = ()
    #: The arguments that it writes to, and those of them whose old contents it never reads.
    writes: tuple[ArgumentSlot, ...] = ()
    outs: tuple[str, ...] = ()
    #: The written arguments that may have another size afterwards.
    resizes: tuple[ArgumentSlot, ...] = ()
    #: For a norm, the `training` argument, without which it writes no running statistics.
    training: ArgumentSlot | None = None
    #: The arguments in which it can hide a NaN or an Inf that matters.
    hides: tuple[ArgumentSlot, ...] = ()
    #: Whether it is a cast, which hides them only if it gives integers or booleans.
    converts: bool = False
    #: Whether a sum of squares can overflow inside it, and leave its results finite.
    normalises: bool = False
    is_random: bool = False
    is_collective: bool = False
    #: Whether a collective's first argument is only a place for its result.
    only_receives: bool = False
    #: Whether it leaves all memory as it is, and only gives a tensor another layout.
    only_changes_layout: bool = False
    is_view: bool = False
    is_detach: bool = False
    #: Whether it leaves it to its caller to check that its tensors' shapes fit each other.
    trusts_shapes: bool = False
    is_uninitialized: bool = False
    #: Whether it hands a number or a truth value to Python.
    is_read: bool = False
    #: Whether it neither takes nor gives tensors, as the profiler's do, or only points a tensor at
    #: some memory. Such an op is not recorded.
    is_bookkeeping: bool = False

    #: Whether noting its arguments and its result is all that there is to do.
    is_simple: bool = field(init=False)

    def __post_init__(self) -> None:
        needs = (
            self.writes,
            self.hides,
            self.converts,
            self.normalises,
            self.is_random,
            self.is_collective,
            self.is_read,
        )
        self.is_simple = not any(needs)

    def outgoing(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments that a read hands to Python or a collective sends. They are results."""
        return args[self.only_receives :]

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[ArgumentSlot, ...]:
        """The arguments that this call of the op writes to."""
        return (
            self.writes if self.training is None or argument_at(self.training, args, kwargs) else ()
        )

    def written_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The values of the arguments that this call of the op writes to."""
        return [argument_at(slot, args, kwargs) for slot in self.written(args, kwargs)]


def argument_at(slot: ArgumentSlot, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The argument in a slot, or None if it was left out."""
    position, name = slot
    return args[position] if position < len(args) else kwargs.get(name)


#: By the op's id, which is quicker to hash than the op. Each entry keeps its op alive.
FACTS_BY_ID: dict[int, OpFacts] = {}


def facts_of(op: Any) -> OpFacts:
    """What recording and replaying must know of an op. It is worked out once for each."""
    if id(op) not in FACTS_BY_ID:
        FACTS_BY_ID[id(op)] = _read_schema(op)
    return FACTS_BY_ID[id(op)]


def _read_schema(op: Any) -> OpFacts:
    name = bare_name(op)
    if not isinstance(op, private.OpOverload):
        return OpFacts(op, op, name, hides=((0, ""), (1, ""), (2, "")), is_random=True)
    schema, base = private.schema_of(op), traits.plain_name(name)
    slots = {argument.name: (i, argument.name) for i, argument in enumerate(schema.arguments)}
    tensors = [a for a in schema.arguments if "Tensor" in str(a.type)]
    writes = [a.name for a in tensors if a.alias_info is not None and a.alias_info.is_write]
    gives = [str(result.type) for result in schema.returns]
    only_changes_layout = base in _LAYOUT_ONLY or torch.Tag.inplace_view in op.tags
    is_collective, training = op.namespace in _COLLECTIVES, None
    if not writes and "running_mean" in slots and not name.endswith(("backward", "functional")):
        training = next((slots[flag] for flag in _TRAINING if flag in slots), None)
        writes = list(_STATISTICS) if training or "stats" in name else []
    if is_collective and op.namespace == "c10d":
        # Their schemas mark nothing, but the first argument is always where the result goes.
        writes = [a.name for a in tensors[:1] if name != "send"]
    if op.is_view or only_changes_layout or is_collective or traits.passes_on(base):
        hides = []
    else:
        hiding = traits.HIDING_ARGUMENTS.get(base) if "rounding_mode" not in slots else None
        named = [a.name for a in tensors if not a.is_out]
        hides = named if hiding is None else [each for each in named if each in hiding]
    return OpFacts(
        op,
        private.kernel_of(op),
        name,
        tuple(slots),
        writes=() if only_changes_layout else tuple(slots[each] for each in writes),
        outs=tuple(a.name for a in tensors if a.is_out),
        resizes=tuple(
            slots[a.name] for a in tensors if a.is_out or (name in _RESIZING and a.name in writes)
        ),
        training=training,
        hides=tuple(slots[each] for each in hides),
        converts=base in ("_to_copy", "to", "copy"),
        normalises=traits_named(traits.meaning(name)).normalises,
        # An op from outside torch need not say that it draws numbers.
        is_random=torch.Tag.nondeterministic_seeded in op.tags
        or not (op.namespace in ("aten", "prims") or is_collective),
        is_collective=is_collective,
        only_receives=is_collective and bool(writes) and (len(tensors) > 1 or "recv" in name),
        only_changes_layout=only_changes_layout,
        is_view=op.is_view or name == "_unsafe_view",
        trusts_shapes=op.namespace == "aten"
        and bool(_TRUSTS_SHAPES.search(name))
        and torch.Tag.pointwise not in op.tags,
        is_detach=op is torch.ops.aten.detach.default,
        is_uninitialized=is_uninitialized(op),
        is_read=bool(gives) and not any("Tensor" in kind for kind in gives) and not is_collective,
        is_bookkeeping=op.namespace == "prim"
        or name == "set_"
        or not (tensors or any("Tensor" in k for k in gives)),
    )
