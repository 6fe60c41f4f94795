"""The dispatch mode that puts one thread's ops on a tape, and what Python does around them."""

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
from stepper.importers.torch.ops import FACTS_BY_ID, OpFacts, facts_of
from stepper.importers.torch.structures import named_tensors
from stepper.importers.torch.tape.numpy_reads import follow
from stepper.importers.torch.tape.tape import Tape
from stepper.importers.torch.tensors import plain_parts
from stepper.internal_errors import forward, guard, is_for_the_program, is_from_a_signal
from stepper.patches import replaced
from stepper.sources import positional_names


class _ThisThread(threading.local):
    """Which recorder has a thread's ops. A new thread has none until it is first asked."""

    observer: Observer | None
    #: Gives a thread of a watched program its recorder.
    adopt: Callable[[], Observer | None] = staticmethod(lambda: None)

    def __getattr__(self, name: str) -> Observer | None:
        if private.running_gradient() is not None:
            # One of autograd's own threads, which has the modes of the thread that it works for.
            modes = map(private.mode_at, range(private.mode_count()))
            return next((mode for mode in modes if isinstance(mode, Observer)), None)
        return type(self).adopt()


this_thread = _ThisThread()


@dataclasses.dataclass
class CallObjects:
    """The program's objects that took part in a call. They give its tensors their names."""

    #: By their ids.
    modules: dict[int, Module] = dataclasses.field(default_factory=dict)
    outermost: dict[int, Module] = dataclasses.field(default_factory=dict)
    optimizers: dict[int, Optimizer] = dataclasses.field(default_factory=dict)
    #: The ids of the modules within an outermost one, where that was asked.
    members: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    #: The names of the arguments that are to get a gradient, by their ids.
    leaf_arguments: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Each optimizer's groups of parameters with their settings, as its step found them.
    groups: dict[int, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    #: By their parameters' ids, the gradients that a step took. The program may drop them after it.
    gradients: dict[int, torch.Tensor | None] = dataclasses.field(default_factory=dict)
    #: Whether a loss scaler has scaled a loss, and has not taken a step since.
    is_scaled: bool = False
    #: By their ids, the dicts of buffers and of optimizer state, each with what it first held.
    bindings: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def note_bindings(self, *mappings: Any) -> None:
        """Note what these dicts hold, as a step may put new tensors in them."""
        for mapping in mappings:
            if id(mapping) not in self.bindings and isinstance(mapping, dict):
                self.bindings[id(mapping)] = mapping, dict(mapping)

    def took_part(self, value: Any) -> bool:
        """Whether it is a module or an optimizer of the call, whose tensors are its variables."""
        if isinstance(value, Module):
            return any(id(module) in self.modules for module in value.modules())
        return id(value) in self.optimizers

    def continued(self) -> CallObjects:
        """The scene that the next call starts with, if it is recorded on the same tape."""
        return CallObjects(self.modules, optimizers=self.optimizers)

    def variables(self) -> list[tuple[torch.Tensor, bool]]:
        """Each parameter, buffer and piece of optimizer state, and whether it must be finite."""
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
    """Every call pays for several of these, which a generator would make twice as slow."""

    __slots__ = ("_had_grad_enabled", "_recorder", "_without_modes")

    def __enter__(self) -> None:
        self._recorder, this_thread.observer = this_thread.observer, None
        self._had_grad_enabled = torch.is_grad_enabled()
        self._without_modes = private.without_modes()
        self._without_modes.__enter__()
        private.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        private.set_grad_enabled(self._had_grad_enabled)
        self._without_modes.__exit__(*error)
        this_thread.observer = self._recorder


class Observer(private.TorchDispatchMode):
    """Records while it has a tape. The hooks call its other methods, where calls can be cut."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = tape
        self.objects = CallObjects()
        #: The modules that are being called, innermost last.
        self.calling: list[Module] = []
        self.is_on = False
        #: Whether the calls of modules are of no interest for now.
        self.ignores_modules = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that torch would add costs more than recording does.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # torch.cond and its like must be compiled to be differentiable. Their ops then come here.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self.tape
        # Only a tracer's modes lie beneath this one, and their tensors have no values.
        if tape is None or private.mode_count():
            return op(*args, **kwargs)
        if types and any(
            kind.__torch_dispatch__ is not private.no_dispatch_override for kind in types
        ):
            # The subclass comes first, and the ops that it runs on plain tensors come back here.
            return NotImplemented
        with guard:
            facts = FACTS_BY_ID.get(id(op)) or facts_of(op)
            if facts.is_bookkeeping or (facts.is_detach and tape.passes_over_detach(args[0])):
                return forward(facts.kernel, *args, **kwargs)
            try:
                result = tape.run(facts, args, kwargs, self.calling[-1] if self.calling else None)
            except Exception as error:
                if is_from_a_signal(error) or not is_for_the_program(error):
                    raise
                return self.on_failure(error, facts, args, kwargs)
            if len(tape.events) > tape.max_events or tape.held_bytes > tape.max_bytes:
                self.on_long_tape()
            return result

    # Switching

    def switch(self, on: bool) -> None:
        """Join this thread's dispatch modes or, unless another has come on top, leave them."""
        count = private.mode_count()
        if on and not self.is_on:
            private.push_mode(self)
            self.is_on = True
        elif not on and self.is_on and count and private.mode_at(count - 1) is self:
            private.pop_mode(None)
            self.is_on = False

    def internal_ops(self) -> AbstractContextManager[None]:
        """Keep stepper's own use of torch off the tape."""
        return _InternalOps()

    def without_read_hooks(self) -> AbstractContextManager[None]:
        """Keep from this recorder the reads that one read makes on its way."""
        return replaced(this_thread, "observer", None)

    @contextmanager
    def without_recording(self) -> Iterator[None]:
        """Keep a stretch of the program itself off the tape. What it makes is taken as given."""
        with self.without_read_hooks(), replaced(self, "tape", None):
            yield

    # What the hooks report

    def discard_setup(self) -> None:
        """A call is about to begin, so all since the last one has only been setting up."""

    def run_as_one_call(self, call: Callable[[], Any]) -> Any:
        """Run something that ends a call, and within which no call ends."""
        return call()

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        """Make a module's call."""
        if not self.calling and private.running_gradient() is None:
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
        """Whether a module has no state and no place in the model, so its ops are its caller's."""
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
        """Note the names under which a function takes its tensors. The call proper has begun."""
        if (tape := self.tape) is None:
            return
        if tape.begins is None:
            tape.begins = len(tape.events)
        with private.without_modes():
            for name, value in [*zip(names, args, strict=True), *kwargs.items()]:
                for label, tensor in named_tensors(name, value):
                    tape.mark("argument", tensor, label)
                    if tensor.requires_grad and tensor.is_leaf:
                        self.objects.leaf_arguments.setdefault(id(tensor), label)

    def differentiate(self, backward: Callable[[], Any], losses: Any) -> Any:
        """Make a backward pass from these losses."""
        if self.tape is not None and private.running_gradient() is None:
            with self.internal_ops():
                for _, loss in named_tensors("", losses):
                    self.tape.mark("loss" if loss.numel() == 1 else "differentiated", loss)
        return backward()

    def after_backward(self, losses: Any) -> None:
        """A backward pass from these losses has added to the weights' gradients."""

    def on_compile(self) -> None:
        """The program has asked for `torch.compile`, and is going to run eagerly."""

    def on_read(self, tensor: torch.Tensor, method: str, caller: FrameType) -> None:
        """Python is about to take a tensor's values, by a way that is no op."""
        if (tape := self.tape) is not None and not private.is_transforming():
            with self.internal_ops():
                known = len(tape.nans_read)
                tape.mark("read", tensor, method, tape.locate(caller))
                if len(tape.nans_read) > known:
                    follow(tape.nans_read, caller, lambda: self.tape is tape and self.is_on)

    def on_gradients(self, gradients: Any) -> None:
        """A backward pass has returned these, rather than adding them to the weights' own."""
        if (tape := self.tape) is not None and private.running_gradient() is None:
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
        """The program has made an optimizer."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """An optimizer is about to take its step."""
        self.objects.optimizers[id(optimizer)] = optimizer
        if self.tape is None:
            return
        self.objects.groups[id(optimizer)] = groups = [*map(dict, optimizer.param_groups)]
        if self.tape.is_verified:
            self.objects.gradients |= {id(p): p.grad for group in groups for p in group["params"]}

    def after_step(self, optimizer: Optimizer) -> None:
        """An optimizer has taken its step."""
        if self.tape is not None:
            self.tape.stepped = len(self.tape.events)

    def before_schedule(self, scheduler: Any) -> None:
        """A scheduler is about to set the learning rate."""

    def step_scaled(
        self, step: Callable[[], Any], has_skipped: Callable[[], bool], optimizer: Optimizer
    ) -> Any:
        """Have a loss scaler take an optimizer's step, or skip it."""
        result = step()
        with self.internal_ops():
            self.objects.is_scaled &= has_skipped()
        return result

    def before_rescale(self) -> None:
        """A loss scaler is about to update its scale."""

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """An op has failed. Returns the result that the program is to get instead, or raises."""
        raise error

    def on_long_tape(self) -> None:
        """The tape has passed its limits."""


@lru_cache(maxsize=256)
def _forward_names(kind: Any, count: int) -> list[str]:
    return positional_names(getattr(kind, "forward", None), count + 1)[1:]
