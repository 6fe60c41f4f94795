"""What a closure does under some overrides: what is skipped, and which update each read sees."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from operator import itemgetter
from typing import TypeAlias

from stepper.closure import Closure, effects_in, needs, tensors_used, upstream
from stepper.graph import Node, Role, State, Tensor, Value

Gather: TypeAlias = Callable[[Mapping[Tensor, Value]], Sequence[Value]]
#: What the evaluation loop would otherwise work out at every node: how to pick the arguments of a
#: plain kernel out of the values (None for any other node), which outputs to store, and which
#: values nothing needs afterwards.
Step: TypeAlias = tuple[Gather | None, tuple[Tensor, ...], tuple[Tensor, ...]]


class Schedule:
    """Just what a run with the overrides as feeds would do. It never changes, so runs share it."""

    def __init__(
        self, closure: Closure, overridden: Collection[Tensor] = (), plain: Schedule | None = None
    ) -> None:
        """`plain` is the closure's schedule with no overrides, most of which carries over."""
        self.closure = closure
        given = closure.fed.union(overridden)
        #: Nodes that only overridden tensors need.
        self.skipped: set[Node] = set()
        if overridden:
            live = upstream(closure.targets, given)
            still_fed = closure.fed.difference(overridden) & tensors_used(closure.targets, live)
            only_fed = closure.cut.intersection(tensor.node for tensor in still_fed)
            self.skipped = closure.position.keys() - live - only_fed
        #: Nodes with nothing left to compute, since all that they would give is given.
        self.idle = closure.cut | {
            node
            for node in (tensor.node for tensor in given)
            if given.issuperset(node.outputs) and not node.updates and not effects_in([node])
        }
        #: For each state that a node uses, the update whose result it gets; None for the start.
        self.sees: dict[Node, list[Node | None]] = {}
        self._chain_updates(closure)
        self._order_reads(closure, given)
        self.steps: dict[Node, Step] = {} if plain is None else plain.steps.copy()
        affected = (n for t in overridden for n in (t.node, *closure.successors[t.node]))
        for node in closure.order if plain is None else affected:
            self.steps[node] = self._step(node, given)

    def overriding(self, tensors: Collection[Tensor]) -> Schedule:
        """The schedule of the same closure with these tensors overridden."""
        return Schedule(self.closure, tensors, self) if tensors else self

    def _step(self, node: Node, given: Container[Tensor]) -> Step:
        is_plain = node.compute and not (node.reads or node.updates or node in self.idle)
        gather = _gatherer(node.inputs) if is_plain and node.role is not Role.EFFECT else None
        last_user = self.closure.last_user
        stores = tuple([tensor for tensor in node.outputs if tensor not in given])
        used = (*node.inputs, *stores)
        return (
            gather,
            stores,
            tuple([t for t in used if last_user.get(t) is node and t not in given]),
        )

    def waits_for(self, node: Node) -> list[Node]:
        """The updates that must run before a node, because it takes their results."""
        return [update for update in self.sees.get(node, ()) if update is not None]

    def _chain_updates(self, closure: Closure) -> None:
        # A skipped update can be asked for, but no update that counts builds on it.
        last: dict[State, Node] = {}
        last_live: dict[State, Node] = {}
        for node in closure.stateful:
            earlier = last if node in self.skipped else last_live
            self.sees[node] = [*(None for _ in node.reads), *map(earlier.get, node.updates)]
            for state in node.updates:
                last[state] = earlier[state] = node

    def _order_reads(self, closure: Closure, given: Container[Tensor]) -> None:
        updated: set[State] = set()
        read_late: set[State] = set()
        for node in closure.stateful:
            read_late.update(updated.intersection(node.reads))
            updated.update(node.updates)
        if not read_late:
            return
        position = closure.position
        latest: dict[Node, dict[State, Node]] = {}
        for node in closure.order:
            seen: dict[State, Node] = {}
            if node not in closure.cut:
                for earlier in (*needs(node, given), *self.waits_for(node)):
                    other = latest[earlier]
                    newer = {
                        state: update
                        for state, update in (other.items() if seen and other is not seen else ())
                        if state not in seen or position[update] > position[seen[state]]
                    }
                    seen = seen | newer if newer else seen or other
                if node.reads:
                    self.sees[node][: len(node.reads)] = map(seen.get, node.reads)
                if own := read_late.intersection(node.updates):
                    seen = seen | dict.fromkeys(own, node)
            latest[node] = seen


def _gatherer(inputs: Sequence[Tensor]) -> Gather:
    if len(inputs) > 1:
        return itemgetter(*inputs)
    if not inputs:
        return _nothing
    (only,) = inputs
    return lambda values: (values[only],)


def _nothing(values: object) -> Sequence[Value]:
    return ()
