"""A call that is stopped at the prompt, and where the program is to stop next."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from stepper.analysis.modules.flow import DataFlow
from stepper.analysis.report import Report
from stepper.analysis.training.history import Trend
from stepper.engine.frame import Frame
from stepper.engine.inspector import Position
from stepper.engine.node_stepper import NodeStepper
from stepper.errors import OpError, StepperError
from stepper.graph import FramePath, Tensor, Value
from stepper.prompt.names import NameResolver
from stepper.sources import SourceLine
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import dtype_name


@dataclass(frozen=True)
class TensorPatterns:
    """The patterns of `run --node_name_filter` and its like. Only matching tensors are kept."""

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
    """Where the program is to stop next: after `skip` more calls, at a call's start or its end."""

    skip: int = 0
    at_start: bool = False
    #: From `run -f`: stop only at a call in which some tensor passes this filter. The tensors of
    #: the nodes that `excluded` matches do not count.
    filter_name: str = ""
    passes: Callable[[Tensor, Value], bool] | None = None
    excluded: re.Pattern[str] | None = None
    scope: TensorPatterns = field(default_factory=TensorPatterns)
    profile: bool = False
    #: Whether breakpoints stop the calls on the way.
    breaks: bool = False


class StackLevel(NamedTuple):
    """One line of `where`: an open frame at its node, or a line of Python that led to a node."""

    position: Position
    line: SourceLine | None
    is_frame: bool = False

    def __str__(self) -> str:
        if not self.is_frame:
            return f"    {self.line}"
        frame, node = self.position
        place = frame.path[-1] if frame.path else None
        title = f"{place} ({place.body.name or 'body'})" if place else "the graph"
        source = f", {self.line}" if self.line else ""
        return f"#{len(frame.path)}  {title}: at {node.name} ({node.op}){source}"


@dataclass
class StoppedCall:
    """A call that the prompt is open on."""

    number: int
    stepper: NodeStepper
    #: The inputs that had no feed, and so were given random values.
    made_up: Sequence[str] = ()
    #: Gives the history of the training run, up to this call.
    history: Callable[[], Trend | None] = lambda: None
    scope: TensorPatterns = field(default_factory=TensorPatterns)
    #: Whether the prompt is at `Run #N: end`, so that `run` applies to the next call.
    ended: bool = False
    #: The error that the call is stopped at, and whether a value has been injected since then.
    error: OpError | None = None
    repaired: bool = False
    #: The report that `save` writes: the last one of `diff`, or else the first one of `check`.
    report: Report | None = None
    #: The injections that `run` does not drop: those made at an error, and those of `run --keep`.
    kept_injections: set[tuple[FramePath, Tensor]] = field(default_factory=set)
    #: The node that the last move, such as `step` or `cont`, put the arrow on.
    moved_to: Position | None = None
    #: How many levels `up` has gone since then, less those of `down`.
    levels_up: int = 0

    @cached_property
    def names(self) -> NameResolver:
        """Looks up the names that the user types."""
        return NameResolver(self.stepper, lambda: self.frame)

    def set_current(self, position: Position | None) -> None:
        """Make a node the current one. With None, that is the next to run, or else the last."""
        self.moved_to, self.levels_up = position, 0

    @property
    def current(self) -> Position:
        """The node that a command is about when it is given none."""
        levels, chosen = self.stack()
        return levels[chosen].position

    @property
    def frame(self) -> Frame:
        """The frame whose rows are listed: that of the current node."""
        return self.current.frame if self.stepper.frame.closure.order else self.stepper.frame

    def stack(self) -> tuple[list[StackLevel], int]:
        """The lines of `where`, outermost first, and the index of the one that `up` has chosen."""
        frames = self.stepper.run.frames
        here = self.moved_to if self.moved_to and self.moved_to.frame in frames else self._next()
        positions = [*map(Position, frames, (place.node for place in here.frame.path)), here]

        def split(position: Position) -> tuple[list[StackLevel], list[StackLevel]]:
            """A node's Python stack: the callers of its source line, and what that line calls."""
            trace, source = position.node.trace, position.node.source
            levels = [StackLevel(position, line) for line in trace]
            own = max((i for i, line in enumerate(trace) if line == source), default=0)
            return levels[:own], levels[own + 1 :]

        levels = split(positions[0])[0]
        levels += [StackLevel(each, each.node.source, is_frame=True) for each in positions]
        chosen = len(levels) - 1 - self.levels_up
        levels += split(here)[1]
        return levels, min(max(chosen, 0), len(levels) - 1)

    def _next(self) -> Position:
        for frame in reversed(self.stepper.run.frames):
            if node := next(frame.pending(), None) or next(reversed(frame.closure.order), None):
                return Position(frame, node)
        raise StepperError("This call has no nodes.")

    @property
    def feeds(self) -> Mapping[Tensor, Any]:
        """What the program fed, whatever has been injected since."""
        return self.stepper.run.context.feeds

    @cached_property
    def flow(self) -> DataFlow:
        """Which of its tensors are activations, and which are gradients."""
        return DataFlow(self.stepper.run.closure)

    def is_listed(self, frame: Frame, tensor: Tensor) -> bool:
        """Whether `list_tensors` shows a tensor, given the patterns of the last `run`."""
        return not self.scope or self.scope.includes(frame, tensor)
