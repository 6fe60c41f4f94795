"""What `diff` and the process of one of its programs say to each other. No tensor is among it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from stepper.analysis.diff.signatures import is_random, outputs_of
from stepper.analysis.report import Report, Site
from stepper.closure import reach
from stepper.engine.host import CallChecksums, ResultChecksums, ValueOrigin
from stepper.engine.run import Run
from stepper.engine.traits import GENERATOR
from stepper.graph import Node, Role, Tensor
from stepper.values.checksums import checksum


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


#: A file of this name in a program's shared folder has it run on alone when the connection closes.
RUNS_ON = "runs_on"


class Request(Enum):
    """What `diff` asks of a program that waits after a call. It ends when the connection closes."""

    #: Run until a `CallMade` or the `ProgramEnded`.
    GO_ON = auto()
    #: Send the call's `Outline`.
    OUTLINE = auto()
    #: Save the call, and send its folder.
    SAVE = auto()


@dataclass
class CallMade:
    """The message that a program sends after each call."""

    #: None for what the program does after its last call.
    number: int | None
    summary: ResultChecksums
    #: The sum of the checksums of what Python read in stretches that were too long to keep.
    dropped_reads: int = 0
    #: More fields for a report on it.
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def has_results(self) -> bool:
        """Whether it has any output, update or printed value that could show a fault."""
        summary = self.summary
        return bool(summary.outputs or summary.updates or summary.reads or self.dropped_reads)

    def has_results_of(self, other: CallMade) -> bool:
        """Whether two calls gave the same bits. One may print more of them than the other."""
        ours, theirs = self.summary, other.summary
        if (ours.outputs, ours.updates) != (theirs.outputs, theirs.updates):
            return False
        if self.dropped_reads or other.dropped_reads:
            return self.dropped_reads + sum(ours.reads) == other.dropped_reads + sum(theirs.reads)
        return {*ours.reads} <= {*theirs.reads} or {*theirs.reads} <= {*ours.reads}


@dataclass
class ProgramEnded:
    """How a program ended."""

    #: If not as it should, words that follow its name, such as "exits with 3".
    failure: str | None = None
    #: What was not seen of it.
    unseen: list[str] = field(default_factory=list)


_GIVEN = (Role.PLACEHOLDER, Role.VARIABLE)


class OutlineRow(NamedTuple):
    """One tensor of an `Outline`."""

    name: str
    #: The fields of a report at its node.
    place: dict[str, Any]
    role: Role
    inputs: list[str]
    #: Its node's attributes, as text.
    attrs: dict[str, str]
    #: None if it was not taken, as for a view.
    checksum: int | None
    origin: ValueOrigin
    is_random: bool
    is_uninitialized: bool

    @property
    def op(self) -> str:
        return str(self.place["op"])

    @property
    def called(self) -> str:
        """Its node's name and op, for use in a sentence."""
        return '"{node}" ({op})'.format_map(self.place)

    def finding(self, summary: str, cause: str | None = None) -> Report:
        """A mismatch at its node."""
        return Report(False, summary, "mismatch", tensor=self.name, cause=cause, **self.place)


@dataclass
class Outline:
    """A call's graph with a checksum for each value, to find where two runs first differ."""

    #: By name, in the order in which they are computed.
    rows: dict[str, OutlineRow]
    #: The outputs and losses, and all else that leaves the call, such as what Python read.
    outputs: list[str]
    other_results: list[str]
    #: The tensors that the model was called with, and then all other inputs, by their names.
    arguments: dict[str, str]

    @classmethod
    def of(cls, run: Run, call_checksums: CallChecksums) -> Outline:
        """The outline of a call. None of its nodes runs for this."""
        closure, graph = run.closure, run.closure.graph
        checksums, origins = call_checksums.checksums(run), call_checksums.origins(run)

        def row(tensor: Tensor) -> OutlineRow:
            node, origin = tensor.node, origins.get(tensor, ValueOrigin())
            is_given = node.role in _GIVEN or tensor in closure.fed
            value = run.backend.to_numpy(run.root.value(tensor)) if is_given else None
            return OutlineRow(
                tensor.name,
                _place(node),
                Role.PLACEHOLDER if tensor in closure.fed else node.role,
                [each.name for each in closure.inputs_of(node)],
                {name: f"{attr!r:.200}" for name, attr in node.attrs.items() if name != GENERATOR},
                checksum(value) if is_given else checksums.get(tensor),
                origin,
                not is_given and (is_random(node) or origin.draw is not None),
                node.op_kind == "empty",
            )

        tensors = (t for node in closure.order for t in node.outputs)
        leaving = [t for t in closure.targets if isinstance(t, Tensor)]
        leaving += [t for node in closure.order if node.updates_a_variable for t in node.inputs]
        arguments = graph.input_aliases | {t.name: t for t in graph.inputs}
        return cls(
            {tensor.name: row(tensor) for tensor in tensors},
            [tensor.name for tensor in outputs_of(run)],
            [tensor.name for tensor in leaving],
            {name: t.name for name, t in arguments.items() if t.node in closure.position},
        )

    def behind(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that they are computed from."""
        return reach(names, lambda name: self.rows[name].inputs)

    def data(self) -> dict[str, str]:
        """The arguments that are made with no variable, and so are the program's data."""
        learned: set[str] = set()
        for name, row in self.rows.items():
            if row.role is Role.VARIABLE or not learned.isdisjoint(row.inputs):
                learned.add(name)
        return {name: tensor for name, tensor in self.arguments.items() if tensor not in learned}


def _place(node: Node) -> dict[str, Any]:
    report = Report.at(Site((), node), "mismatch", "")
    return {name: getattr(report, name) for name in ("node", "op", "module", "source", "forward")}
