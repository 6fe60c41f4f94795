"""The record of nodes that cannot be undone, so that none fires twice on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stepper.graph import FramePath, Node, Value
from stepper.values.checksums import digest


class Effects:
    """Remembers what each such node gave, for each pass and each set of inputs."""

    def __init__(self) -> None:
        self._fired: dict[tuple[FramePath, Node], dict[bytes, Sequence[Value]]] = {}

    @property
    def nodes(self) -> list[Node]:
        """The nodes that have fired, in the order that they first did."""
        return list(dict.fromkeys(node for _, node in self._fired))

    def once(
        self,
        path: FramePath,
        node: Node,
        inputs: Sequence[Value],
        fire: Callable[[], Sequence[Value]],
    ) -> Sequence[Value]:
        """What the node gave for these inputs (in numpy form), firing it if they are new."""
        key, known = (path, node), digest(inputs)
        if known not in self._fired.get(key, ()):
            results = fire()
            self._fired.setdefault(key, {})[known] = results
        return self._fired[key][known]

    def firings(self, node: Node) -> list[dict[bytes, Sequence[Value]]]:
        """What a node has given in each pass, in order, by the `digest` of its inputs."""
        return [results for (_, fired), results in self._fired.items() if fired is node]

    def latest(self, path: FramePath, node: Node) -> Sequence[Value]:
        """What the node last gave, for a trial that must not fire it."""
        if (path, node) in self._fired:
            return next(reversed(self._fired[path, node].values()))
        if node.outputs or node.updates:
            raise RuntimeError("it cannot be undone, so a trial does not run it")
        return ()
