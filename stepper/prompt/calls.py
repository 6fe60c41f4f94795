"""A call that is stopped at the prompt, and where the program is to stop next."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepper.analysis.history import Trend
from stepper.analysis.report import Report
from stepper.engine.frame import Frame
from stepper.engine.node_stepper import NodeStepper
from stepper.errors import OpError
from stepper.graph import FramePath, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import dtype_name


@dataclass(frozen=True)
class Scope:
    """Limits which tensors are kept, listed and offered to a filter."""

    name: re.Pattern[str] | None = None
    op: re.Pattern[str] | None = None
    dtype: re.Pattern[str] | None = None

    def __bool__(self) -> bool:
        return any((self.name, self.op, self.dtype))

    def includes(self, frame: Frame, tensor: Tensor) -> bool:
        """Whether a tensor matches every pattern that was given."""
        if (self.name and not self.name.match(tensor.node.name)) or (
            self.op and not self.op.match(tensor.node.op)
        ):
            return False
        if self.dtype is None:
            return True
        arrays = (
            arrays_in(frame.context.backend.to_numpy(frame.value(tensor)))
            if tensor.dtype is None
            else ()
        )
        return bool(self.dtype.match(dtype_name(next((a.dtype for a in arrays), tensor.dtype))))


@dataclass
class NextStop:
    """Where to stop next: after `skip` calls, at a call's start or its end."""

    skip: int = 0
    at_start: bool = False
    #: With a filter, only a call in which some tensor passes it is stopped.
    filter_name: str = ""
    passes: Callable[[Tensor, Value], bool] | None = None
    excluded: re.Pattern[str] | None = None
    scope: Scope = field(default_factory=Scope)
    profile: bool = False


@dataclass
class StoppedCall:
    """A call that the prompt is open on."""

    number: int
    stepper: NodeStepper
    #: The inputs that were made up for want of a feed.
    made_up: Sequence[str] = ()
    #: Gives the history of the training run, up to this call.
    history: Callable[[], Trend | None] = lambda: None
    scope: Scope = field(default_factory=Scope)
    #: Whether it stands at `Run #N: end`, so that `run` applies to the next call.
    ended: bool = False
    #: The failure that it stands at, and whether anything has been injected since.
    error: OpError | None = None
    repaired: bool = False
    #: What is saved with the call: the last report of `diff` on it, or else the first of `check`.
    report: Report | None = None
    #: The injections that `run` does not drop.
    standing: set[tuple[FramePath, Tensor]] = field(default_factory=set)

    @property
    def feeds(self) -> Mapping[Tensor, Any]:
        """What the program fed, whatever has been injected since."""
        return self.stepper.run.context.feeds

    def offers(self, frame: Frame, tensor: Tensor) -> bool:
        """Whether a tensor is to be listed."""
        return not self.scope or self.scope.includes(frame, tensor)
