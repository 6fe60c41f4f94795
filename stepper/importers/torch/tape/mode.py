"""The dispatch mode through which a thread's ops reach a tape."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch.nn import Module

from stepper.importers.torch import private
from stepper.importers.torch.ops import FACTS_BY_ID, OpFacts, facts_of
from stepper.importers.torch.tape.tape import Tape
from stepper.internal_errors import forward, guard, is_for_the_program, is_from_a_signal


class TapeListener(Protocol):
    """The owner of a `TapeMode`, which decides what to do when recording cannot simply go on."""

    def on_failure(self, error: Exception, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """An op has raised. Raise the error, or return a result for the program in its place."""

    def on_long_tape(self) -> None:
        """The tape has passed its `max_events` or its `max_bytes`."""


class TapeMode(private.TorchDispatchMode):
    """Records every op of one thread, while it is switched on and has a tape.

    Even a mode that does nothing makes small ops twice as slow, so its owner switches it off
    whenever nothing is to be recorded.
    """

    supports_higher_order_operators = True

    def __init__(self, listener: TapeListener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape: Tape | None = None
        #: The modules whose `forward` is running, innermost last. An op belongs to the last.
        self.calling: list[Module] = []
        #: Whether it is on the thread's stack of dispatch modes.
        self.is_on = False
        # Weak, so that a tape's memory is freed with its owner and not by the cycle collector.
        self._listener = weakref.ref(listener)

    @property
    def listener(self) -> Any:
        """The `TapeListener`, or None if that is gone."""
        return self._listener()

    def switch(self, on: bool) -> None:
        """Push this mode on the thread's stack, or pop it unless another mode is on top of it."""
        count = private.mode_count()
        if on and not self.is_on:
            private.push_mode(self)
            self.is_on = True
        elif not on and self.is_on and count and private.mode_at(count - 1) is self:
            private.pop_mode(None)
            self.is_on = False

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
            if facts.is_bookkeeping or (facts.is_detach and tape.can_omit_detach(args[0])):
                return forward(facts.kernel, *args, **kwargs)
            try:
                result = tape.run(facts, args, kwargs, self.calling[-1] if self.calling else None)
            except Exception as error:
                if is_from_a_signal(error) or not is_for_the_program(error):
                    raise
                return self.listener.on_failure(error, facts, args, kwargs)
            if len(tape.events) > tape.max_events or tape.held_bytes > tape.max_bytes:
                self.listener.on_long_tape()
            return result
