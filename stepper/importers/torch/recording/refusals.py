"""An error that torch raises on checking a function's tensors, before it runs any op on them."""

from __future__ import annotations

import inspect
import re
import traceback
from typing import NamedTuple

import torch

from stepper.importers.torch.recording.events import Ref
from stepper.importers.torch.recording.tape import Tape
from stepper.importers.torch.tensors import plain_parts
from stepper.sources import SourceLine, belongs_to, is_plumbing

_COMPLAINTS = (RuntimeError, ValueError, IndexError, AssertionError)
# `x[5]` is checked in C++ with no frame of its own, so only the wording shows that it is torch's.
_BAD_INDEX = re.compile("out of bounds for dimension|indices for tensor of|index of a 0-dim tensor")


class Refusal(NamedTuple):
    """A function of torch's that would not take its tensors, as `cross_entropy` of two lengths."""

    error: Exception
    #: With its module's name.
    function: str
    inputs: list[Ref]
    trace: tuple[SourceLine, ...]
    module: torch.nn.Module | None


def refusal_in(error: BaseException | None, tape: Tape) -> Refusal | None:
    """The innermost public function that had tensors, if torch itself raised the error."""
    if not isinstance(error, _COMPLAINTS) or tape.has_failed_with(error):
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
            return Refusal(error, function, [*map(tape.ref, tensors)], trace, module)
    if isinstance(error, IndexError) and _BAD_INDEX.search(str(error)):
        return Refusal(error, "torch.Tensor.index", [], trace, module)
    return None
