"""All that stepper uses of torch that is not public. A test pins each name."""

from __future__ import annotations

import importlib
import sys
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch._ops import HigherOrderOperator as HigherOrderOperator, OpOverload as OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C = torch._C
pytree: Any = _pytree

#: An op's arguments and results.
schema_of = attrgetter("_schema")
#: What an overload forwards its arguments to. Recording calls it for every op that a program runs.
kernel_of = attrgetter("_op")
metadata_check = torch.ops.aten._assert_tensor_metadata.default

#: Whether a tensor stands for zeros without having memory, as some gradients do.
is_zero_tensor = methodcaller("_is_zerotensor")

# Autocast
without_autocast = _C._DisableAutocast
is_autocasting = _C._is_any_autocast_enabled
#: torch 2.8 does not list them.
_DEVICES_OF_2_8 = "cpu cuda hpu ipu maia mps mtia privateuseone xla xpu"
autocast_devices = getattr(_C, "_autocast_supported_devices", _DEVICES_OF_2_8.split)

# The dispatch modes of this thread
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack
mode_count = _C._len_torch_dispatch_stack
mode_at = _C._get_dispatch_stack_at
without_modes = _C._DisableTorchDispatch
no_dispatch_override = _C._disabled_torch_dispatch_impl
#: Whether a transform of `torch.func`, such as `vmap` or `grad`, is running.
is_transforming = _C._are_functorch_transforms_active
without_transforms = pyfunctorch.temporarily_clear_interpreter_stack
is_tracing = _C._is_tracing

# Autograd numbers each op just before it runs, and gives its gradient's node the same number.
next_sequence_number = _C._autograd._get_sequence_nr
#: The `grad_fn` that autograd is running in this thread. It is None outside a backward pass.
running_grad_fn = _C._current_autograd_node
sequence_number_of = methodcaller("_sequence_nr")
set_grad_enabled = _C._set_grad_enabled
#: Whether forward-mode autograd is on. `no_grad` leaves it on, and a custom `Function` does not.
is_forward_ad_enabled = _C._is_fwd_grad_enabled
#: The sequence number of every `AccumulateGrad`, the node that adds to a leaf's `.grad`.
ACCUMULATION = 2**64 - 1
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__

#: A module's own tensors and children, without the walk that its public methods make.
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
own_modules = attrgetter("_modules")
#: The method through which every call of a module goes.
MODULE_CALL = "_call_impl"
CHECKPOINT_GENERATOR = "torch.utils.checkpoint._checkpoint_without_reentrant_generator"
#: What `pad_packed_sequence` calls, as its owner and its name.
PAD_PACKED = torch._VF, "_pad_packed_sequence"
COMPILER = "torch._dynamo"
#: The modules whose functions an exported program calls to set a mode.
MODE_MODULES = {"torch._functorch.predispatch", "torch.amp.autocast_mode"}


def has_other_step_hooks(optimizer: Any) -> bool:
    """Whether an optimizer's step calls any hook but the one pair that stepper registers."""
    module = sys.modules["torch.optim.optimizer"]
    shared = len(module._global_optimizer_pre_hooks) + len(module._global_optimizer_post_hooks)
    return bool(
        shared > 2 or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that the ops really run on, where `vmap` or `grad` has wrapped one."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def norms_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The norm of each tensor, found in one call."""
    return list(torch._foreach_norm(tensors)) if tensors else []


def decomposed(op: OpOverload, *args: Any) -> Any:
    """Call an op by way of the ops that it is written in."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args)


def has_kernel(op: OpOverload, device_type: str = "") -> bool:
    """Whether the dispatcher can run an op, or can on this kind of device. TorchScript has more."""
    name = op.name()
    return _C._dispatch_has_kernel(name) and (
        not device_type
        or _C._dispatch_has_computed_kernel_for_dispatch_key(name, device_type.upper())
    )


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A COO tensor's indices and values, just as they are."""
    return [tensor._indices(), tensor._values()]


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose elements read as the negatives of those in memory."""
    return torch._neg_view(tensor)


def scale_of(scaler: Any) -> torch.Tensor | None:
    """The tensor that a `GradScaler` multiplies the loss by."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def overflow_flags(scaler: Any) -> list[torch.Tensor]:
    """What a `GradScaler` has found since its last update: a flag for each optimizer and device."""
    states = scaler._per_optimizer_states.values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]


def shared_store() -> Any:
    """The key-value store that all the ranks of a distributed program share."""
    return torch.distributed.distributed_c10d._get_default_store()


def node_at_line(module: torch.fx.GraphModule, line: int) -> int | None:
    """The position of the node that a line of a graph's generated code stands for."""
    first_line = module.code.count("\n", 0, module.code.index("def ")) + 1
    return (module._lineno_map or {}).get(line - first_line)


def size_bounds(size: torch.SymInt) -> Any:
    """The `lower` and `upper` bounds that a program was exported for."""
    ranges = importlib.import_module("torch.utils._sympy.value_ranges")
    return ranges.bound_sympy(size.node.expr, size.node.shape_env.var_to_range)


def restore_bounds(exported: torch.export.ExportedProgram) -> None:
    """torch 2.8 reads a file as if each number that depends on the data were at least 2."""
    examples = [node.meta.get("val") for node in exported.graph.nodes]
    sizes = getattr(torch._guards.detect_fake_mode(examples), "shape_env", None)
    for symbol, bounds in exported.range_constraints.items():
        if sizes is not None and symbol.name.startswith(("u", "zuf")):
            sizes.var_to_range[symbol] = bounds


class Serde:
    """The parts of torch's reader of `.pt2` files. They are slow to import, so this waits."""

    def __init__(self) -> None:
        from torch._export.serde import schema, serialize
        from torch.export.pt2_archive import _package

        self.schema: Any = schema
        self.serialize: Any = serialize
        self.archive_reader: Any = _package.PT2ArchiveReader
        self.to_dataclass: Any = serialize._dict_to_dataclass
        self.size_ops = serialize._SYM_OPS
        #: These read the tensors of a file from torch 2.9 or later. torch 2.8 has None for each.
        self.load_weights: Any = getattr(_package, "_load_state_dict", None)
        self.load_constants: Any = getattr(_package, "_load_constants", None)
        self.load_index: Any = getattr(_package, "_load_payload_config", None)
