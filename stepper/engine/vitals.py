"""What a host measures of each training step, for the history of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

Quantity: TypeAlias = Literal["loss", "gradients", "weights"]
QUANTITIES: tuple[Quantity, ...] = ("loss", "gradients", "weights")


class Part(Protocol):
    """Weights that are measured together, as a rule a module's. It is named only when shown."""

    @property
    def is_gone(self) -> bool:
        """Whether the program has let go of it."""


@dataclass(slots=True)
class Vitals:
    """One step's loss and norms. A loss goes under the first part that it trains."""

    values: dict[tuple[Quantity, Part], float] = field(default_factory=dict)
    #: Whether a loss scaler skipped the step.
    is_skipped: bool = False
    #: Whether some calls since the first that was measured have not been.
    follows_a_gap: bool = False
