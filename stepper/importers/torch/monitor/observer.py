"""The observer: what torch's hooks report to, in one thread.

The dispatch mode sees only ops. The hooks tell an observer the rest: which module is running, which
tensor is a loss, and when an optimizer steps. `Observer` notes those on the tape, which is enough
to record one function. `Monitor` extends it to watch a whole program.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any, cast

import torch
from torch.nn import Module
from torch.optim import Optimizer

from stepper.importers.torch import private
from stepper.importers.torch.ops import OpFacts
from stepper.importers.torch.structures import ReturnValue, named_tensors
from stepper.importers.torch.tape.events import ref_of
from stepper.importers.torch.tape.numpy_reads import watch_numpy
from stepper.importers.torch.tape.tape import Tape, TapeMode
from stepper.importers.torch.tensors import plain_parts
from stepper.patches import replaced
from stepper.sources import positional_names


class _ThisThread(threading.local):
    """Holds each thread's observer. It is None while stepper's own code runs."""

    observer: Observer | None
    #: Makes the observer of a thread that has none yet. The host sets it while it watches.
    adopt: Callable[[], Observer | None] = staticmethod(lambda: None)

    def __getattr__(self, name: str) -> Observer | None:
        """Find the `observer` of a thread that has never had one set."""
        if private.running_grad_fn() is not None:
            # One of autograd's own threads, which has the modes of the thread that it works for.
            modes = map(private.mode_at, range(private.mode_count()))
            return next((mode.listener for mode in modes if isinstance(mode, TapeMode)), None)
        return type(self).adopt()


this_thread = _ThisThread()


@dataclasses.dataclass
class CallObjects:
    """The modules and optimizers that took part in one call. Its tensors are named after them."""

    #: By their ids: the modules that were called, those that no other called, and the optimizers
    #: that stepped.
    modules: dict[int, Module] = dataclasses.field(default_factory=dict)
    outermost: dict[int, Module] = dataclasses.field(default_factory=dict)
    optimizers: dict[int, Optimizer] = dataclasses.field(default_factory=dict)
    #: A cache: by an outermost module's id, the ids of all its submodules.
    members: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    #: The names of the model's arguments that are leaves and require grad, by their ids.
    leaf_arguments: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Each optimizer's groups of parameters with their settings, as its step found them.
    groups: dict[int, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    #: By their parameters' ids, the gradients that a step took. The program may drop them after it.
    gradients: dict[int, torch.Tensor | None] = dataclasses.field(default_factory=dict)
    #: Whether a `GradScaler` has scaled a loss, and has since skipped its step or not yet taken it.
    is_scaled: bool = False
    #: For a rollback: each `module._buffers` and each dict of optimizer state, by its id, with a
    #: shallow copy from before the step. `self.mean = ...` changes such a dict, and is not an op.
    bindings: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def note_bindings(self, *mappings: Any) -> None:
        """Copy each of these dicts when it is first seen, as a step may replace its items."""
        for mapping in mappings:
            if id(mapping) not in self.bindings and isinstance(mapping, dict):
                self.bindings[id(mapping)] = mapping, dict(mapping)

    def took_part(self, value: Any) -> bool:
        """Whether a value is an optimizer of this call, or a module that it ran any part of."""
        if isinstance(value, Module):
            return any(id(module) in self.modules for module in value.modules())
        return id(value) in self.optimizers

    def continued(self) -> CallObjects:
        """The objects that the next call starts with, if it is recorded on the same tape."""
        return CallObjects(self.modules, optimizers=self.optimizers)

    def variables(self) -> list[tuple[torch.Tensor, bool]]:
        """Each parameter, buffer and piece of optimizer state, and whether it is a parameter.

        A parameter must be finite. The others may hold a mask or memory that is not yet filled.
        """
        weights: list[Any] = []
        others: list[Any] = []
        for module in self.modules.values():
            weights += private.own_parameters(module).values()
            others += private.own_buffers(module).values()
        for optimizer in self.optimizers.values():
            for state in optimizer.state.values():
                others += state.values() if isinstance(state, (dict, Mapping)) else ()
        found = [(t, True) for t in weights if t is not None]
        return found + [(t, False) for t in others if isinstance(t, torch.Tensor)]


class _InternalOps:
    """See `Observer.internal_ops`. It is a class, since a generator would be twice as slow."""

    __slots__ = ("_had_grad_enabled", "_observer", "_without_modes")

    def __enter__(self) -> None:
        self._observer, this_thread.observer = this_thread.observer, None
        self._had_grad_enabled = torch.is_grad_enabled()
        self._without_modes = private.without_modes()
        self._without_modes.__enter__()
        private.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        private.set_grad_enabled(self._had_grad_enabled)
        self._without_modes.__exit__(*error)
        this_thread.observer = self._observer


class Observer:
    """Takes one thread's hooks, and notes on the tape what they say about tensors and modules.

    A method that is given a function must call it: that is the program's own call. A method with no
    body is there for subclasses.
    """

    def __init__(self, tape: Tape | None) -> None:
        self.mode = TapeMode(self)
        self.mode.tape = tape
        self.objects = CallObjects()
        #: The modules whose `forward` is running, innermost last.
        self.calling = self.mode.calling
        #: While this is set, the hook on `Module.__call__` passes calls straight on, to save time.
        self.ignores_modules = False

    @property
    def tape(self) -> Tape | None:
        """The tape that the thread's ops go on, or None if they are not being recorded."""
        return self.mode.tape

    # Keeping things off the tape

    def internal_ops(self) -> AbstractContextManager[None]:
        """A block for stepper's own use of torch, with no recording, no hooks and no autograd."""
        return _InternalOps()

    def without_read_hooks(self) -> AbstractContextManager[None]:
        """A block in which no hook fires, so that `repr(x)` is not noted again as `x.tolist()`."""
        return replaced(this_thread, "observer", None)

    @contextmanager
    def without_recording(self) -> Iterator[None]:
        """A block whose ops are the program's but are not recorded, as when Keras makes weights.

        To the tape, the tensors that it makes come from outside.
        """
        with self.without_read_hooks(), replaced(self.mode, "tape", None):
            yield

    # What the hooks report

    def discard_setup(self) -> None:
        """A library such as Keras is about to begin a step. The ops so far are no part of it."""

    def run_as_one_call(self, call: Callable[[], Any]) -> Any:
        """Run a library's step, such as Keras's. A call ends after it, and never within it."""
        return call()

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        """Run `call(module, *args, **kwargs)`, and attribute the ops inside it to that module."""
        if not self.calling and private.running_grad_fn() is None:
            self.on_outermost(module, args, kwargs)
        elif self.calling and self._is_helper(module):
            return call(module, *args, **kwargs)
        self.calling.append(module)
        self.objects.modules[id(module)] = module
        try:
            return call(module, *args, **kwargs)
        finally:
            self.calling.pop()

    def _is_helper(self, module: Module) -> bool:
        """Whether a module is a throwaway, such as an `nn.Softmax()` made inside a `forward`.

        It has no state and no path in the model, so its ops count as its caller's.
        """
        if (
            id(module) in self.objects.modules
            or private.own_parameters(module)
            or module in private.own_modules(self.calling[-1]).values()
        ):
            return False
        if private.own_buffers(module) or private.own_modules(module):
            return False
        root, members = self.calling[0], self.objects.members
        if id(root) not in members:
            members[id(root)] = set(map(id, root.modules()))
        return id(module) not in members[id(root)]

    def on_outermost(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A module that no other has called is about to run."""
        self.objects.outermost[id(module)] = module
        if self.tape is not None:
            self.name_arguments(_forward_names(cast(Any, type(module)), len(args)), args, kwargs)

    def name_arguments(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Mark a function's tensor arguments with their names. This ends the tape's setup."""
        if (tape := self.tape) is None:
            return
        if tape.setup_end is None:
            tape.setup_end = len(tape.events)
        with private.without_modes():
            for name, value in [*zip(names, args, strict=True), *kwargs.items()]:
                for label, tensor in named_tensors(name, value):
                    tape.mark("argument", tensor, label)
                    if tensor.requires_grad and tensor.is_leaf:
                        self.objects.leaf_arguments.setdefault(id(tensor), label)

    def mark_returned(self, returned: ReturnValue, *, computed_only: bool) -> None:
        """Mark the tensors that a call returned as its results.

        With `computed_only`, leave out the attributes that no op of the call gave, such as the
        data set that a returned object refers to.
        """
        if (tape := self.tape) is None:
            return
        with self.internal_ops():
            for _, tensor in returned.outputs:
                tape.mark("output", tensor)
            computed = tape.computed_storages() if computed_only and returned.attributes else None
            for path, tensor in returned.attributes.items():
                if computed is None or ref_of(tensor)[0] in computed:
                    tape.mark("attribute", tensor, path)
        tape.opaque += returned.opaque

    def differentiate(self, backward: Callable[[], Any], losses: Any) -> Any:
        """Run `backward`, the program's call of `backward()` or `autograd.grad()` on `losses`.

        First they are marked on the tape: as `loss` if a scalar, and otherwise as `differentiated`.
        """
        if self.tape is not None and private.running_grad_fn() is None:
            with self.internal_ops():
                for _, loss in named_tensors("", losses):
                    self.tape.mark("loss" if loss.numel() == 1 else "differentiated", loss)
        return backward()

    def after_backward(self, losses: Any) -> None:
        """A backward pass from these losses has added to the weights' gradients."""

    def on_compile(self) -> None:
        """The program has asked for `torch.compile`, and is going to run eagerly."""

    def on_read(self, tensor: torch.Tensor, method: str, caller: FrameType) -> None:
        """Python is about to read a tensor by a method that runs no op, such as `tolist`.

        If the tensor has NaNs, watch whether they go to a function such as `np.nanmean`.
        """
        if (tape := self.tape) is not None and not private.is_transforming():
            with self.internal_ops():
                known = len(tape.nans_read)
                tape.mark("read", tensor, method, tape.locate(caller))
                if len(tape.nans_read) > known:
                    watch_numpy(
                        tape.nans_read, caller, lambda: self.tape is tape and self.mode.is_on
                    )

    def on_gradients(self, gradients: Any) -> None:
        """`torch.autograd.grad` has returned these gradients."""
        if (tape := self.tape) is not None and private.running_grad_fn() is None:
            with self.internal_ops(), private.without_transforms():
                for _, gradient in named_tensors("", gradients):
                    for part in filter(tape.made, plain_parts(private.unwrapped(gradient))):
                        tape.mark("gradient", part)

    def on_scale(self, scale: torch.Tensor) -> None:
        """A loss scaler has multiplied a loss by this."""
        if self.tape is not None:
            self.objects.is_scaled = True
            self.tape.mark("scale", scale)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """The program has made an optimizer, or has added a group of parameters to one."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """An optimizer is about to take its step."""
        self.objects.optimizers[id(optimizer)] = optimizer
        if self.tape is None:
            return
        self.objects.groups[id(optimizer)] = groups = [*map(dict, optimizer.param_groups)]
        if self.tape.keeps_fingerprints:
            self.objects.gradients |= {id(p): p.grad for group in groups for p in group["params"]}

    def after_step(self, optimizer: Optimizer) -> None:
        """An optimizer has taken its step."""
        if self.tape is not None:
            self.tape.gradients_used_at = len(self.tape.events)

    def before_schedule(self, scheduler: Any) -> None:
        """A scheduler is about to set the learning rate."""

    def step_scaled(
        self, step: Callable[[], Any], has_skipped: Callable[[], bool], optimizer: Optimizer
    ) -> Any:
        """Run `step`, in which a loss scaler steps the optimizer or, on an overflow, skips it."""
        result = step()
        with self.internal_ops():
            self.objects.is_scaled &= has_skipped()
        return result

    def before_rescale(self) -> None:
        """A loss scaler is about to update its scale."""

    # What the dispatch mode reports

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """An op has raised. Raise the error, or return a result for the program in its place."""
        raise error

    def on_long_tape(self) -> None:
        """The tape has passed its `max_events` or its `max_bytes`."""


@lru_cache(maxsize=256)
def _forward_names(kind: Any, count: int) -> list[str]:
    """The names of the first `count` positional arguments of a module class's `forward`."""
    return positional_names(getattr(kind, "forward", None), count + 1)[1:]
