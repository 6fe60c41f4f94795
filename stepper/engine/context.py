"""What all the frames of one run share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from stepper.engine.backend import Backend
from stepper.engine.effects import Effects
from stepper.engine.schedule import Schedule
from stepper.graph import FramePath, Graph, State, Tensor, Value
from stepper.handles import SpillFolder


@dataclass
class Context:
    """A run's feeds, injections, limits and record of effects."""

    backend: Backend
    feeds: Mapping[Tensor, Value]
    body_plans: dict[Graph, Schedule]
    #: Whether values are kept, or freed after their last use.
    keep: bool
    folder: SpillFolder
    memory_limit: int
    #: Overrides outlive their frames, so that a pass that is replayed gets the same ones.
    overrides: dict[FramePath, dict[Tensor, Value]] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    #: Whether effects give their last results instead of firing.
    muted: bool = False
    #: Whether this is a copy of a call that an analysis runs, and never publishes.
    is_trial: bool = False
    #: States that may have a new value since the backend was last told.
    touched: set[State] = field(default_factory=set)
    #: States that an update has run for, since this was last cleared.
    updated: set[State] = field(default_factory=set)
