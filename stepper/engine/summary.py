"""What a host keeps of a call, so that it can be held against a call in another process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stepper.engine.run import Run
from stepper.graph import Tensor


@dataclass
class Summary:
    """The checksums of a call's real results."""

    #: Its outputs and losses, in order.
    outputs: list[int]
    #: Its gradients and all that it wrote, sorted, since a refactor may change their order.
    updates: list[int] = field(default_factory=list)
    #: The values that Python read.
    reads: list[int] = field(default_factory=list)
    #: The objects that it returned and that could not be looked into.
    opaque: list[str] = field(default_factory=list)
    is_training: bool = False
    #: Whether its results hold a NaN that no mask or loss scaler accounts for.
    is_spoiled: bool = False
    #: Whether the program ended in it with an error, and whether that was an op's.
    is_cut_short: bool = False
    has_failed_op: bool = False


class Origin(NamedTuple):
    """How a value came to be, in the program's own run."""

    #: The random op that it follows from or, if there is none, the op that made it.
    op: str = ""
    source: str = ""
    #: For a random op, the checksum of its generator's state.
    draw: int | None = None
    #: Whether the model computed it in an earlier call, so that it holds that call's rounding.
    is_carried: bool = False


class Witness(Protocol):
    """What saw a call's real values."""

    def summary(self) -> Summary:
        """Every call is asked for this, so it is cheap."""

    def checksums(self, run: Run) -> Mapping[Tensor, int]:
        """The checksums of the real values of a replay's tensors, as far as they were taken."""

    def origins(self, run: Run) -> Mapping[Tensor, Origin]:
        """The origins of a replay's inputs, variables and random numbers, as far as known."""
