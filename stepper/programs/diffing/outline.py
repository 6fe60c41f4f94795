"""A call's tensors with a checksum in the place of each value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepper.analysis.diff.signatures import is_random, outputs_of
from stepper.analysis.report import Report, Site
from stepper.closure import reach
from stepper.engine.run import Run
from stepper.engine.summary import Origin, Witness
from stepper.engine.traits import GENERATOR
from stepper.graph import Node, Role, Tensor
from stepper.values.checksums import checksum

_GIVEN = (Role.PLACEHOLDER, Role.VARIABLE)


class Row(NamedTuple):
    """One tensor of a call."""

    name: str
    #: The fields of a report at its node.
    place: dict[str, Any]
    role: Role
    inputs: list[str]
    #: Its node's attributes, as text.
    attrs: dict[str, str]
    #: None if it was not taken, as for a view.
    checksum: int | None
    origin: Origin
    is_random: bool
    is_uninitialized: bool

    @property
    def op(self) -> str:
        return str(self.place["op"])

    @property
    def called(self) -> str:
        """Its node as a sentence names it."""
        return '"{node}" ({op})'.format_map(self.place)

    def finding(self, summary: str, cause: str | None = None) -> Report:
        """A mismatch at its node."""
        return Report(False, summary, "mismatch", tensor=self.name, cause=cause, **self.place)


@dataclass
class Outline:
    """Enough of a call to say where another run of it first differs."""

    #: By name, in the order in which they are computed.
    rows: dict[str, Row]
    #: The outputs and losses, and all else that leaves the call, such as what Python read.
    outputs: list[str]
    other_results: list[str]
    #: The tensors that the model was called with, and then all other inputs, by their names.
    arguments: dict[str, str]

    @classmethod
    def of(cls, run: Run, witness: Witness) -> Outline:
        """The outline of a call. None of its nodes runs for this."""
        closure, graph = run.closure, run.closure.graph
        checksums, origins = witness.checksums(run), witness.origins(run)

        def row(tensor: Tensor) -> Row:
            node, origin = tensor.node, origins.get(tensor, Origin())
            is_given = node.role in _GIVEN or tensor in closure.fed
            value = run.backend.to_numpy(run.root.value(tensor)) if is_given else None
            return Row(
                tensor.name,
                _place(node),
                Role.PLACEHOLDER if tensor in closure.fed else node.role,
                [each.name for each in closure.inputs_of(node)],
                {name: f"{attr!r:.200}" for name, attr in node.attrs.items() if name != GENERATOR},
                checksum(value) if is_given else checksums.get(tensor),
                origin,
                not is_given and (is_random(node) or origin.draw is not None),
                node.word == "empty",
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
