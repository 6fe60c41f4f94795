"""Patches torch to tell the thread's `Observer` what a dispatch mode cannot see.

That is whatever is not an op: a call of a module, a backward pass, an optimizer's step, `tolist`.

`PATCHES`, at the end, lists them. Each hook takes the observer, the original function, and then the
arguments of the program's call.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepper.importers.torch import private
from stepper.importers.torch.monitor.observer import Observer, this_thread
from stepper.importers.torch.tape.tape import TapeMode
from stepper.internal_errors import forward, guard
from stepper.patches import Patch, patched, replaced
from stepper.sources import belongs_to

_lock = threading.Lock()
_users = 0
_undo = ExitStack()


@contextmanager
def hooked() -> Iterator[None]:
    """Keep the hooks in place for a `with` block. Any number of these may overlap."""
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Give this thread another observer for a `with` block, and suspend the one that it has."""
    outer = this_thread.observer
    was_on = outer is not None and outer.mode.is_on
    with hooked(), ExitStack() as undo:
        if outer is not None:
            outer.mode.switch(False)
            undo.callback(outer.mode.switch, was_on)
        undo.enter_context(replaced(this_thread, "observer", observer))
        undo.callback(observer.mode.switch, False)
        observer.mode.switch(observer.tape is not None)
        yield


def through_observer(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its calls become `hook(observer, original, *args, **kwargs)`.

    In a thread with no observer, and under torch's compiler, the original is called directly.
    """

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        observer = None if torch.compiler.is_compiling() else this_thread.observer
        if observer is None:
            return original(*args, **kwargs)
        with guard:
            return hook(observer, forwarded, *args, **kwargs)

    forwarded = partial(forward, original)
    return wrapper


def observed(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a hook into the decorator that a `Patch` takes. See `through_observer`."""
    return partial(through_observer, hook=hook)


def _module_call(module_call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Module.__call__`, so that the observer runs each module.

    torch's global module hooks will not do: they see no keyword arguments, and turn fast paths off.
    """
    forwarded = partial(forward, module_call)

    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        observer = None if torch.compiler.is_compiling() else this_thread.observer
        if observer is None or observer.ignores_modules:
            return module_call(module, *args, **kwargs)
        with guard:
            return observer.call_module(forwarded, module, args, kwargs)

    return call_module


def _backward(observer: Observer, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    def backward() -> None:
        original(tensors, *args, **kwargs)
        observer.after_backward(tensors)

    return observer.differentiate(backward, tensors)


def _grad(observer: Observer, original: Any, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    def backward() -> Any:
        gradients = original(outputs, *args, **kwargs)
        observer.on_gradients(gradients)
        return gradients

    return observer.differentiate(backward, outputs)


def _new_optimizer(
    observer: Observer, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    observer.on_new_optimizer(optimizer)


def _schedule(
    observer: Observer, original: Any, scheduler: Any, /, *args: Any, **kwargs: Any
) -> Any:
    observer.before_schedule(scheduler)
    return original(scheduler, *args, **kwargs)


def _compile(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make what the program compiles run eagerly, since the tape cannot see ops in compiled code.

    What torch compiles for its own use, as in `torch.cond`, is still compiled.
    """
    caller = sys._getframe(2).f_code
    if not belongs_to(caller.co_filename, "torch") or caller is torch.nn.Module.compile.__code__:
        observer.on_compile()
        _run_eagerly()
        return original(*args, **kwargs)
    return torch.compiler.set_stance("default")(original(*args, **kwargs))


def _matrix_rank(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Write `matrix_rank`'s `out` argument, which torch fails to do under a dispatch mode."""
    out = kwargs.pop("out", None)
    rank = original(*args, **kwargs)
    return rank if out is None else out.resize_(rank.shape).copy_(rank)


def _pad_packed(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the lengths of `pad_packed_sequence` in a new tensor, so that a replay has them.

    torch fills its own tensor through a pointer, which the tape cannot see.
    """
    padded, lengths = original(*args, **kwargs)
    with observer.internal_ops():
        numbers = lengths.tolist()
    return padded, torch.tensor(numbers, dtype=lengths.dtype, device=lengths.device)


def _higher_order_op(
    observer: Observer, original: Any, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Give an op such as `cond` a rule for `TapeMode`. torch 2.8 calls only modes that have one."""
    if TapeMode not in op.python_key_table:
        rule = op.py_impl(TapeMode)
        rule(lambda mode, /, *args, **kwargs: mode.__torch_dispatch__(op, (), args, kwargs))
    return original(op, *args, **kwargs)


def _run_eagerly() -> None:
    _undo.enter_context(torch.compiler.set_stance("force_eager"))


def _read(
    method: str, observer: Observer, original: Any, tensor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    observer.on_read(tensor, method.strip("_"), sys._getframe(2))
    with observer.without_read_hooks():
        return original(tensor, *args, **kwargs)


def _scale(observer: Observer, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    scaled = original(scaler, *args, **kwargs)
    if scaler.is_enabled() and (scale := private.scale_of(scaler)) is not None:
        observer.on_scale(scale)
    return scaled


def _scaled_step(
    observer: Observer, original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    def has_skipped() -> bool:
        return any(flag.item() for flag in private.overflow_flags(scaler))

    step = partial(original, scaler, optimizer, *args, **kwargs)
    return observer.step_scaled(step, has_skipped, optimizer) if scaler.is_enabled() else step()


def _rescale(observer: Observer, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    observer.before_rescale()
    return original(scaler, *args, **kwargs)


def _leave_inference_mode(observer: Observer, original: Any, /, *args: Any) -> None:
    """Keep the dispatch modes working after `inference_mode` exits.

    The exit restores torch's dispatch flags, and so disables a mode that was pushed within the
    block. Pushing a mode on an empty stack sets the flag again.
    """
    original(*args)
    modes = [private.pop_mode(None) for _ in range(private.mode_count())]
    private.push_mode(observer.mode)
    private.pop_mode(None)
    for mode in reversed(modes):
        private.push_mode(mode)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if this_thread.observer is not None:
        # `args` begins with the optimizer itself.
        has_closure = len(args) > 1 or bool(kwargs)
        with guard:
            this_thread.observer.before_step(optimizer, has_closure)


def _after_step(optimizer: Optimizer, *call: Any) -> None:
    if this_thread.observer is not None:
        with guard:
            this_thread.observer.after_step(optimizer)


_READS = ("tolist", "numpy", "__repr__", "__dlpack__", "__reduce_ex__")
_SCHEDULE = Patch(LRScheduler, "step", observed(_schedule), "undo a change of the learning rate")

PATCHES = [
    Patch(torch.nn.Module, "__call__", _module_call, "find where inference ends, and name ops"),
    Patch(
        torch.autograd, "backward", observed(_backward), "find the losses, and measure gradients"
    ),
    Patch(torch.autograd, "grad", observed(_grad), "find the losses and their gradients"),
    Patch(Optimizer, "add_param_group", observed(_new_optimizer), "learn that the program trains"),
    _SCHEDULE,
    Patch(GradScaler, "scale", observed(_scale), "find the loss scale"),
    Patch(GradScaler, "step", observed(_scaled_step), "learn whether a step is skipped"),
    Patch(GradScaler, "update", observed(_rescale), "end a step that was skipped"),
    *(
        Patch(torch.Tensor, name, observed(partial(_read, name)), "find what Python reads")
        for name in _READS
    ),
    Patch(torch, "compile", observed(_compile), "run compiled code eagerly"),
    Patch(torch.inference_mode, "__exit__", observed(_leave_inference_mode), "go on recording"),
    Patch(torch.linalg, "matrix_rank", observed(_matrix_rank), "have it write its `out`"),
    Patch(*private.PAD_PACKED, observed(_pad_packed), "record the lengths that it returns"),
]
if not hasattr(private.TorchDispatchMode, "supports_higher_order_operators"):
    PATCHES.append(
        Patch(private.HigherOrderOperator, "dispatch", observed(_higher_order_op), "record `cond`")
    )


def _install() -> None:
    # A scheduler with a `step` of its own need not call the one that it overrides.
    schedulers = (each for each in LRScheduler.__subclasses__() if "step" in vars(each))
    _undo.enter_context(patched([*PATCHES, *(_SCHEDULE._replace(owner=s) for s in schedulers)]))
    _undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    if private.COMPILER in sys.modules:
        _run_eagerly()
