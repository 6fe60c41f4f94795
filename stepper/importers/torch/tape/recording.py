"""A finished tape, with what else its graph needs: the names of things, and how the call ended."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import torch

from stepper.importers.torch.tape.events import Ref, TapeEntry, lines_of
from stepper.importers.torch.tape.tape import Tape, is_cause
from stepper.importers.torch.tensors import plain_parts
from stepper.sources import SourceLine, belongs_to, is_plumbing

_ARGUMENT_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
# `x[5]` is checked in C++ with no frame of its own, so only the wording shows that it is torch's.
_BAD_INDEX = re.compile("out of bounds for dimension|indices for tensor of|index of a 0-dim tensor")


class NamedTensor(NamedTuple):
    """A parameter, buffer, gradient or optimizer state of the program's, with its name."""

    name: str
    tensor: torch.Tensor
    kind: Literal["parameter", "buffer", "state", "gradient"]
    module: str = ""
    #: What the module holds under this name after the call, as `self.mean = ...` may replace it.
    successor: torch.Tensor | None = None
    #: For a gradient or an optimizer's state: the parameter's name, and the key, such as `exp_avg`.
    owner: str = ""
    key: str = ""


@dataclass
class ProgramNames:
    """What the program calls its modules and tensors. The graph's nodes get these names."""

    #: The path of each module, by its id.
    modules: dict[int, str] = field(default_factory=dict)
    tensors: list[NamedTensor] = field(default_factory=list)
    #: What the user's code calls other tensors, by their ids.
    locals: dict[int, str] = field(default_factory=dict)
    #: The optimizer's name and its settings, by the name of each parameter that it has stepped.
    settings: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)


class RejectedCall(NamedTuple):
    """A call of a torch function that raised while checking its arguments, before any op ran.

    `cross_entropy` of two batches of different lengths is one. The graph ends with a node for it.
    """

    error: Exception
    #: Its full name, such as `torch.nn.functional.cross_entropy`.
    function: str
    inputs: list[Ref]
    trace: tuple[SourceLine, ...]
    module: torch.nn.Module | None


def rejected_call_in(error: BaseException | None, tape: Tape) -> RejectedCall | None:
    """The call that torch rejected, if it raised this error outside any op.

    That is the innermost public function of torch's in the traceback that was given tensors.
    """
    if not isinstance(error, _ARGUMENT_ERRORS) or tape.has_failed_with(error):
        return None
    stack = traceback.walk_tb(error.__traceback__)
    frames = [(frame, line) for frame, line in stack if not is_plumbing(frame.f_code.co_filename)]
    trace = tuple(SourceLine(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
    owners = (frame.f_locals.get("self") for frame, _ in reversed(frames))
    module = next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)
    for frame, _ in reversed(frames):
        if not belongs_to(frame.f_code.co_filename, "torch"):
            break
        names, rest, _, values = inspect.getargvalues(frame)
        given = [*map(values.get, names), *values.get(rest or "", ())]
        tensors = [part for value in given for part in plain_parts(value)]
        if tensors and not frame.f_code.co_name.startswith("_"):
            function = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
            return RejectedCall(error, function, [*map(tape.ref, tensors)], trace, module)
    if isinstance(error, IndexError) and _BAD_INDEX.search(str(error)):
        return RejectedCall(error, "torch.Tensor.index", [], trace, module)
    return None


def _locate(stack: Any) -> tuple[Sequence[SourceLine], None]:
    return lines_of(stack), None


@dataclass
class TapeRecording:
    """A tape that has ended, with all else that its graph is made from."""

    tape: Tape
    names: ProgramNames
    #: The error that the call ended with. If an op raised it, the graph ends at that op.
    error: BaseException | None = None
    #: Whether the program ended here, before the call could.
    is_cut_short: bool = False
    #: Whether a loss scaler skipped the step, or may yet.
    is_scaled: bool = False
    #: The ops of the call before, by autograd's sequence numbers. Their gradients may be here.
    earlier_ops: Mapping[int, TapeEntry] = field(default_factory=dict)
    #: Memory that holds what came of an earlier skipped step, such as its gradients' norm. Its NaNs
    #: are the scaler's doing. Building a graph adds to this.
    scaler_overflows: WeakSet[Any] = field(default_factory=WeakSet)
    #: What the graph ends with, if the error was no op's.
    rejected_call: RejectedCall | None = None
    #: Whether the graph must not share memory with the program.
    copies_memory: bool = False
    #: Whether the graph stands for a model, to be run on other inputs and with new random numbers.
    is_model_graph: bool = False
    #: Whether the graph's outputs are just what a function returned, as with `st.record`. In a
    #: watched program, the losses are outputs too.
    has_own_outputs: bool = False
    #: From an op's `place`, its source lines and, if the place says so, its module's path.
    locate: Callable[[Any], tuple[Sequence[SourceLine], str | None]] = _locate

    def events(self) -> list[Any]:
        """The tape's events, up to the op whose error ended the call if there is one.

        An op whose error the program caught becomes None, so that positions stay as on the tape.
        """
        events: list[Any] = []
        for event in self.tape.events:
            event = TapeEntry(*event) if type(event) is tuple else event
            has_failed = isinstance(event, TapeEntry) and event.error is not None
            is_last = has_failed and is_cause(event.error, self.error)
            events.append(None if has_failed and not is_last else event)
            if is_last:
                break
        return events
