"""A tape that has ended, ready to be read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import torch

from stepper.importers.torch.recording.events import Entry
from stepper.importers.torch.recording.places import lines_of
from stepper.importers.torch.recording.refusals import Refusal
from stepper.importers.torch.recording.tape import Tape, is_cause
from stepper.sources import SourceLine


@dataclass
class Recording:
    """A tape that has ended, with all else that its graph is made from."""

    tape: Tape
    names: Names
    #: The error that the call ended with. If an op raised it, the graph ends at that op.
    error: BaseException | None = None
    #: Whether the program ended here, before the call could.
    is_cut_short: bool = False
    #: Whether a loss scaler skipped the step, or may yet.
    is_scaled: bool = False
    #: The ops of the call before, whose gradients this one may hold, by autograd's numbers.
    earlier_ops: Mapping[int, Entry] = field(default_factory=dict)
    #: Memory that holds what came of an earlier skipped step, such as its gradients' norm. Its NaNs
    #: are the scaler's doing. Building a graph adds to this.
    excused: WeakSet[Any] = field(default_factory=WeakSet)
    #: What the graph ends with, if the error was no op's.
    refusal: Refusal | None = None
    #: Whether the graph must not share memory with the program.
    is_private: bool = False
    #: Whether the graph stands for a model, to be run on other inputs and with new random numbers.
    is_live: bool = False
    #: Whether only the marked outputs are the graph's, and not its losses and what was read too.
    has_own_outputs: bool = False
    #: The source lines and the module of an op, from its `place`.
    locate: Callable[[Any], tuple[Sequence[SourceLine], str | None]] = lambda at: (
        lines_of(at),
        None,
    )

    def events(self) -> list[Any]:
        """The events up to the op that ended the call, with None for a failure that was caught."""
        events: list[Any] = []
        for event in self.tape.events:
            event = Entry(*event) if type(event) is tuple else event
            has_failed = isinstance(event, Entry) and event.error is not None
            is_last = has_failed and is_cause(event.error, self.error)
            events.append(None if has_failed and not is_last else event)
            if is_last:
                break
        return events


class Named(NamedTuple):
    """One of the program's tensors that outlives the call."""

    name: str
    tensor: torch.Tensor
    kind: Literal["parameter", "buffer", "state", "gradient"]
    module: str = ""
    #: The tensor that has taken its place by the end of the call, if another has.
    successor: torch.Tensor | None = None
    #: For a gradient or an optimizer's state, the attributes that say whose it is.
    attrs: Mapping[str, Any] = {}


@dataclass
class Names:
    """What the graph of a call is to call things."""

    #: The path of each module, by its id.
    modules: dict[int, str] = field(default_factory=dict)
    tensors: list[Named] = field(default_factory=list)
    #: What the user's code calls other tensors, by their ids.
    locals: dict[int, str] = field(default_factory=dict)
    #: The optimizer and its settings, by the name of each parameter that it has stepped.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
