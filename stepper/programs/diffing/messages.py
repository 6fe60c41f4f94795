"""What `diff` and the process of one of its programs say to each other. No tensor is among it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from stepper.engine.summary import Summary


@dataclass(frozen=True)
class Script:
    """A program to run, and the first message to its process."""

    path: Path
    arguments: tuple[str, ...] = ()
    #: Whether it is to be held against another run of itself, bit for bit.
    is_repeated: bool = False
    #: The class of PyTorch module whose calls are the program's, if only one's are.
    module_class: str | None = None
    memory_limit: int | None = None


#: A file of this name in a program's ledger has it run on alone when the connection closes.
RUNS_ON = "runs_on"


class Order(Enum):
    """What a process that waits is to do. It ends when the connection closes."""

    #: Run until a `Call` or the `End`.
    GO_ON = auto()
    #: Send the call's `Outline`.
    OUTLINE = auto()
    #: Save the call, and send its folder.
    SAVE = auto()


@dataclass
class Call:
    """A call that has run."""

    #: None for what the program does after its last call.
    number: int | None
    summary: Summary
    #: The sum of the checksums of what Python read in stretches that were too long to keep.
    dropped_reads: int = 0
    #: More fields for a report on it.
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def has_results(self) -> bool:
        """Whether anything left it that could show a fault."""
        summary = self.summary
        return bool(summary.outputs or summary.updates or summary.reads or self.dropped_reads)

    def has_results_of(self, other: Call) -> bool:
        """Whether two calls gave the same bits. One may print more of them than the other."""
        ours, theirs = self.summary, other.summary
        if (ours.outputs, ours.updates) != (theirs.outputs, theirs.updates):
            return False
        if self.dropped_reads or other.dropped_reads:
            return self.dropped_reads + sum(ours.reads) == other.dropped_reads + sum(theirs.reads)
        return {*ours.reads} <= {*theirs.reads} or {*theirs.reads} <= {*ours.reads}


@dataclass
class End:
    """How a program ended."""

    #: If not as it should, words that follow its name, such as "exits with 3".
    failure: str | None = None
    #: What was not seen of it.
    unseen: list[str] = field(default_factory=list)
