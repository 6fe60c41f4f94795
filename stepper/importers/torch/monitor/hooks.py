"""Has torch tell this thread's recorder of what is no op: module calls, steps, backward, reads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepper.importers.torch import private
from stepper.importers.torch.monitor.observer import Observer, this_thread
from stepper.internal_errors import forward, guard
from stepper.patches import replaced
from stepper.sources import belongs_to

_READS = ("tolist", "numpy", "__repr__", "__dlpack__", "__reduce_ex__")

_lock = threading.Lock()
_users = 0
_undo = ExitStack()


@contextmanager
def hooked() -> Iterator[None]:
    """Keep the hooks in place for a `with` block. Any number of these may overlap."""
    global _users
    with _lock:
        if not _users:
            _install(_undo)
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
    """Have a recorder take this thread's ops, in the place of any that has them now."""
    outer = this_thread.observer
    was_on = outer is not None and outer.is_on
    with hooked(), ExitStack() as undo:
        if outer is not None:
            outer.switch(False)
            undo.callback(outer.switch, was_on)
        undo.enter_context(replaced(this_thread, "observer", observer))
        undo.callback(observer.switch, False)
        observer.switch(observer.tape is not None)
        yield


def through_observer(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """While this thread has a recorder, `hook(recorder, original, ...)` takes a function's call."""

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        observer = None if torch.compiler.is_compiling() else this_thread.observer
        if observer is None:
            return original(*args, **kwargs)
        with guard:
            return hook(observer, forwarded, *args, **kwargs)

    forwarded = partial(forward, original)
    return wrapper


def _install(undo: ExitStack) -> None:
    def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        undo.enter_context(replaced(owner, name, through_observer(getattr(owner, name), hook)))

    module_call = torch.nn.Module.__call__
    forwarded = partial(forward, module_call)

    # torch's global hooks see no keyword arguments, and turn its fast paths off.
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        observer = None if torch.compiler.is_compiling() else this_thread.observer
        if observer is None or observer.ignores_modules:
            return module_call(module, *args, **kwargs)
        with guard:
            return observer.call_module(forwarded, module, args, kwargs)

    undo.enter_context(replaced(torch.nn.Module, "__call__", call_module))
    around(torch.autograd, "backward", _backward)
    around(torch.autograd, "grad", _grad)
    for method in _READS:
        around(torch.Tensor, method, partial(_read, method))
    around(torch.amp.GradScaler, "scale", _scale)
    around(torch.amp.GradScaler, "step", _scaled_step)
    around(torch.amp.GradScaler, "update", _rescale)
    around(torch.inference_mode, "__exit__", _leave_inference_mode)
    around(torch.optim.Optimizer, "add_param_group", _new_optimizer)
    for scheduler in (LRScheduler, *LRScheduler.__subclasses__()):
        if "step" in vars(scheduler):
            around(scheduler, "step", _schedule)
    around(torch, "compile", _compile)
    around(torch.linalg, "matrix_rank", _matrix_rank)
    around(*private.PAD_PACKED, _pad_packed)
    if not hasattr(private.TorchDispatchMode, "supports_higher_order_operators"):
        around(private.HigherOrderOperator, "dispatch", _higher_order_op)
    if private.COMPILER in sys.modules:
        _run_eagerly()
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)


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
    """A compiled function's ops would go unseen, so only torch's own needs for one are met."""
    caller = sys._getframe(2).f_code
    if not belongs_to(caller.co_filename, "torch") or caller is torch.nn.Module.compile.__code__:
        observer.on_compile()
        _run_eagerly()
        return original(*args, **kwargs)
    return torch.compiler.set_stance("default")(original(*args, **kwargs))


def _matrix_rank(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under any dispatch mode, torch leaves this function's `out` unwritten."""
    out = kwargs.pop("out", None)
    rank = original(*args, **kwargs)
    return rank if out is None else out.resize_(rank.shape).copy_(rank)


def _pad_packed(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch fills in the lengths through a pointer, which is no op. So they are made again."""
    padded, lengths = original(*args, **kwargs)
    with observer.internal_ops():
        numbers = lengths.tolist()
    return padded, torch.tensor(numbers, dtype=lengths.dtype, device=lengths.device)


def _higher_order_op(
    observer: Observer, original: Any, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """torch 2.8 hands an op such as `cond` only to the modes that the op has a rule for."""
    if type(observer) not in op.python_key_table:
        rule = op.py_impl(type(observer))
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
    original(*args)
    # torch has put back whether the thread had modes on entry, and recording may have switched.
    modes = [private.pop_mode(None) for _ in range(private.mode_count())]
    private.push_mode(observer)
    private.pop_mode(None)
    for mode in reversed(modes):
        private.push_mode(mode)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if this_thread.observer is not None:
        with guard:
            this_thread.observer.before_step(optimizer, len(args) > 1 or bool(kwargs))


def _after_step(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    if this_thread.observer is not None:
        with guard:
            this_thread.observer.after_step(optimizer)
