"""The interface between a saved call and a framework: what each gives the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stepper.engine.backend import Backend
from stepper.engine.capabilities import WholeRun
from stepper.engine.effects import Effects
from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, State, Tensor, Value
from stepper.saving.folder import Folder
from stepper.sources import SourceLine
from stepper.values.dtypes import Array


class TextFilter:
    """Changes a graph's text as it is saved. This one changes nothing, unlike a `Redactor`."""

    def line(self, line: SourceLine) -> SourceLine:
        """A line of a node's stack trace, as it is to be saved."""
        return line

    def message(self, text: str) -> str:
        """An error's message, as it is to be saved."""
        return text

    def apply(self, value: Any) -> Any:
        """Any other text, or a list, tuple or dict with text in it, as it is to be saved."""
        return value


def with_body_nodes(nodes: Sequence[Node]) -> list[Node]:
    """These nodes, and then each node in their loops' and branches' bodies, once."""
    bodies = dict.fromkeys(body for node in nodes for body in node.bodies)
    return [*nodes, *dict.fromkeys(node for body in bodies for node in body.all_nodes())]


@dataclass
class Snapshot:
    """What is to be saved: all or some of a graph's nodes, and the values that they start from."""

    backend: Backend
    graph: Graph
    #: In the order in which they run.
    #: A tensor that they take from any other node is among the `feeds`, or is a weight.
    nodes: Sequence[Node]
    feeds: Mapping[Tensor, Value]
    states: Mapping[State, Value]
    outputs: Sequence[Tensor]
    targets: Sequence[Element]
    effects: Effects = field(default_factory=Effects)
    #: One runs the nodes, and the other the analysis that found the fault. They are called only
    #: to log the results of ops that cannot run from a folder.
    replay: Callable[[], object] = lambda: None
    analyse: Callable[[], object] = lambda: None
    #: The outputs' values by name, for `actual.npz`, as far as they were computed.
    results: Mapping[str, Value] = field(default_factory=dict)
    text_filter: TextFilter = field(default_factory=TextFilter)
    #: For each input or constant that has zeros where it is never read, a mask of the rest.
    masks: Mapping[Tensor, Array] = field(default_factory=dict)

    @cached_property
    def all_nodes(self) -> list[Node]:
        """Its nodes, and those in their bodies."""
        return with_body_nodes(self.nodes)

    @cached_property
    def state_names(self) -> dict[State, str]:
        """Each state's entry in `variables.npz`. Random streams may share a name of their own."""
        names = Graph()
        return {state: names.unique_name(state.name) for state in self.states}


class StartValues(NamedTuple):
    """The values that a saved call begins with, by name and in numpy form."""

    inputs: dict[str, Value]
    variables: dict[str, Value]
    #: The outputs of the framework's own run, if that is what the call was compared with.
    whole_run_outputs: dict[str, Value]


class Saver(Protocol):
    """An importer's module `saved`, which saves its graphs but not their inputs or variables."""

    #: The name of the file that holds the graph.
    GRAPH_FILE: str
    #: Whether `extract` puts weights in that file. If not, they are saved as inputs.
    HAS_WEIGHTS: bool

    def write(self, snapshot: Snapshot, folder: Path) -> Sequence[Node]:
        """Write the nodes and their constants into a folder.

        Returns the nodes that cannot run from there, and whose results are stored instead.
        """

    def read(self, folder: Folder, start: StartValues) -> OpenedFolder:
        """Open what `write` wrote, running none of it. Any exception means a damaged folder.

        Any keyword arguments that it adds are the options of `st.load`.
        """


class OpenedFolder(NamedTuple):
    """A saved call's backend, and what the user should know of how it differs from the original."""

    backend: Backend
    notes: Sequence[str] = ()


class ReplayBackend(Backend, WholeRun):
    """A backend whose every run begins with the same variables, and changes none."""

    starts: Mapping[State, Value]
    #: The outputs of the framework's own run by name, if they were saved.
    whole_run_outputs: Mapping[str, Value] = {}

    def begin_with(self, start: StartValues, states: Mapping[str, State]) -> None:
        """Take a saved call's inputs and variables. `states` are by their names in the archive."""
        self.whole_run_outputs = start.whole_run_outputs
        self.starts = {state: start.variables.get(name) for name, state in states.items()}
        for name, value in start.inputs.items():
            tensor = self.graph.tensors[name]
            self.example_feeds[tensor] = self.from_numpy(value, tensor)

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        if not self.whole_run_outputs or any(
            self.example_feeds.get(t) is not v for t, v in feeds.items()
        ):
            raise StepperError(WholeRun.if_missing)
        return [self.from_numpy(self.whole_run_outputs[t.name], t) for t in self.graph.outputs]

    def home(self, state: State) -> Hashable:
        # Nothing is ever written, so no two runs share a variable.
        return object()

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        return [self.starts[state] for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        return
