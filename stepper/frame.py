"""A frame is one pass over one closure. It holds the evaluation loop, the only one there is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from time import perf_counter
from typing import TypeAlias

from stepper.closure import needs, reach
from stepper.descent import Descent
from stepper.effects import Effects
from stepper.errors import InvalidArgumentError, OpError, StepperError
from stepper.graph import Element, Graph, Node, Pass, Path, Place, Role, State, Tensor, Value
from stepper.handles import Handles, SpillFolder
from stepper.runtime import Runtime
from stepper.schedule import Schedule, plan
from stepper.values import describe, size_of
from stepper.variables import Journal

#: Bodies within bodies: far past what a model has, and short of Python's own stack.
MAX_DEPTH = 150

#: Asked after each node has run, in bodies too: should the run stop here?
Stop: TypeAlias = Callable[["Frame", Node], object]
#: Sees each node's arguments and results (states included), and returns the results to store.
Amend: TypeAlias = Callable[["Frame", Node, Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass
class Context:
    """What all the frames of one run share."""

    runtime: Runtime
    feeds: Mapping[Tensor, Value]
    body_plans: dict[Graph, Schedule]
    #: Whether values are kept, or freed after their last use.
    keep: bool
    folder: SpillFolder
    #: Overrides outlive their frames, so that a pass that is replayed gets the same ones.
    overrides: dict[Path, dict[Tensor, Value]] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    #: Whether effects give their last results instead of firing.
    muted: bool = False
    amend: Amend | None = None
    #: States that may have a new value since the runtime was last told.
    touched: set[State] = field(default_factory=set)
    #: States that an update has run for, since this was last cleared.
    updated: set[State] = field(default_factory=set)


class Frame:
    def __init__(
        self,
        context: Context,
        plan: Schedule,
        feeds: Mapping[Tensor, Value],
        states: Mapping[State, Value],
        memory_limit: int,
        path: Path = (),
    ) -> None:
        self.context = context
        #: The schedule with nothing overridden.
        self.plan = plan
        self.closure = plan.closure
        self.feeds = feeds
        self.path = path
        self.overrides = context.overrides.get(path, {})
        self.given = {**feeds, **self.overrides}
        self.schedule = plan.overriding(self.overrides)
        #: The nodes that have run, in the order that they did, with the seconds that each took.
        self.done: dict[Node, float] = {}
        self.handles = Handles(memory_limit, context.folder, self.done)
        self.handles.held.update(self.given)
        self.journal = Journal(states)
        #: The tensors that the user asked for, as against those computed on the way.
        self.asked: set[Tensor] = set()
        #: The loop, branch or call that is part way through.
        self.descent: Descent | None = None
        #: Reads of these states see the given update, whatever the edges say.
        self.rebased: dict[State, Node] = {}
        # Every node before this position has run or is skipped.
        self._cursor = 0

    # Going forward

    def pending(self) -> Iterator[Node]:
        """The nodes still to run, in order."""
        order, done, skipped = self.closure.order, self.done, self.schedule.skipped
        while self._cursor < len(order) and (
            order[self._cursor] in done or order[self._cursor] in skipped
        ):
            self._cursor += 1
        # Iterators of the standard library, since a generator costs as much as a tiny kernel.
        rest = map(order.__getitem__, range(self._cursor, len(order)))
        nodes = filterfalse(done.__contains__, rest)
        nodes = filterfalse(skipped.__contains__, nodes) if skipped else nodes
        return nodes if self.descent is None else chain([self.descent.node], nodes)

    def pending_for(self, target: Node) -> list[Node]:
        """The nodes still to run for one target, in order."""

        def unmet(node: Node) -> list[Node]:
            if node in self.closure.cut:
                return []
            earlier = (*needs(node, self.given), *self.schedule.waits_for(node))
            return [other for other in earlier if other not in self.done]

        return [] if target in self.done else self.closure.sorted(reach([target], unmet))

    def advance(self, nodes: Iterable[Node], stop: Stop | None = None) -> bool:
        """Run these nodes, and return whether `stop` ended it."""
        held, done, count = self.handles.held, self.done, self.handles.count
        steps, amend, keep = self.schedule.steps, self.context.amend, self.context.keep
        arguments: Sequence[Value]
        results: Sequence[Value] | None
        for node in nodes:
            gather, stores, frees = steps[node]
            if self.descent is not None and self.descent.node is not node:
                self._leave_body()
            try:
                try:
                    arguments = self.arguments(node) if gather is None else gather(held)
                except KeyError:
                    arguments = self.arguments(node)
                started = perf_counter()
                if gather is not None:
                    try:
                        results = node.compute(*arguments)  # type: ignore[misc]
                    except Exception as error:
                        raise self.failure(node, arguments, error) from error
                elif (results := self._evaluate(node, arguments, stop)) is None:
                    return True
                done[node] = perf_counter() - started
                if amend is not None:
                    results = amend(self, node, arguments, results)
                for tensor in stores:
                    held[tensor] = results[tensor.slot]
                    if keep:
                        count(tensor)
                if gather is None and node.updates:
                    self._record_updates(node, results)
            except BaseException:
                # An error or Ctrl-C, at any line above, leaves the frame before the node.
                self._undo(node)
                raise
            if stop is not None and stop(self, node):
                return True
            if not keep:
                for tensor in frees:
                    held.pop(tensor, None)
        return False

    def _record_updates(self, node: Node, results: Sequence[Value]) -> None:
        if node not in self.schedule.idle:
            self.context.touched.update(node.updates)
            self.journal.record(node, results[len(node.outputs) :])
            if not node.bodies and node not in self.schedule.skipped:
                self.context.updated.update(node.updates)

    def _evaluate(
        self, node: Node, arguments: Sequence[Value], stop: Stop | None = None
    ) -> Sequence[Value] | None:
        """A node's results, or None if the run stopped in its body."""
        compute = node.compute
        if node in self.schedule.idle:
            return [self.given.get(tensor) for tensor in node.outputs]
        if node.rule is not None:
            return self._run_bodies(node, arguments, stop)
        try:
            if compute is None:
                raise InvalidArgumentError(f"You must feed a value for placeholder {node.name}")
            if node.role is not Role.EFFECT:
                return compute(*arguments)
            context = self.context
            if context.muted:
                return context.effects.latest(self.path, node)
            inputs = [] if node.fires_once else [*map(context.runtime.expose, arguments)]
            return context.effects.once(self.path, node, inputs, lambda: compute(*arguments))
        except Exception as error:
            raise self.failure(node, arguments, error) from error

    def _states_seen_by(self, node: Node) -> list[Value]:
        sees, position = self.schedule.sees.get(node, ()), self.closure.position
        injected, fed = self.context.overrides.get((), {}), self.context.feeds
        values = []
        for index, state in enumerate(node.states):
            update = sees[index]
            if index < len(node.reads):
                tensor = state.tensor
                if tensor is not None and (tensor in injected or tensor in fed):
                    values.append((injected if tensor in injected else fed)[tensor])
                    continue
                base = self.rebased.get(state)
                if base is not None and (update is None or position[base] > position[update]):
                    update = base
            values.append(self.journal.after(state, update))
        return values

    def _run_bodies(
        self, node: Node, arguments: Sequence[Value], stop: Stop | None
    ) -> Sequence[Value] | None:
        if node in self.done:
            # Computing a dropped value again must not disturb the body that the user is in.
            return Descent(node, arguments).run(self, None)
        if self.descent is None or self.descent.frame is None:
            self.descent = Descent(node, arguments)
        results = self.descent.run(self, stop)
        if results is not None:
            self.descent = None
        return results

    def enter(self, node: Node, entry: Pass, states: Mapping[State, Value]) -> Frame:
        """The frame for one pass through a body. It gets at least half of the memory."""
        body, context, handles = entry.body, self.context, self.handles
        if len(self.path) >= MAX_DEPTH:
            raise StepperError(f"bodies are nested more than {MAX_DEPTH} deep")
        if body not in context.body_plans:
            targets: list[Element] = [*body.inputs, *body.outputs, *body.targets]
            context.body_plans[body] = plan(body, targets, body.inputs)
        handles.shrink(handles.limit // 2)
        return Frame(
            context,
            context.body_plans[body],
            dict(zip(body.inputs, entry.inputs, strict=True)),
            states,
            handles.limit - handles.size,
            (*self.path, Place(node, body, entry.iteration)),
        )

    def failure(self, node: Node, arguments: Sequence[Value], cause: Exception) -> OpError:
        values = map(self.context.runtime.expose, arguments)
        inputs = [(t.name, describe(value)) for t, value in zip(node.inputs, values, strict=False)]
        kind = type(cause) if isinstance(cause, OpError) else InvalidArgumentError
        return kind(str(cause).strip() or type(cause).__name__, node, self.path, inputs)

    # Looking

    @property
    def inner(self) -> Frame | None:
        return None if self.descent is None else self.descent.frame

    def has_value(self, tensor: Tensor) -> bool:
        node = tensor.node
        if tensor in self.given:
            return True
        return node not in self.closure.cut and (node in self.done or node.role is Role.CONSTANT)

    def value(self, tensor: Tensor) -> Value:
        """A tensor's value, read back or computed again if it is not in memory."""
        handles = self.handles
        if tensor in handles.held:
            return handles.held[tensor]
        return handles.load(tensor) if tensor in handles.spilled else self._recompute(tensor)

    def arguments(self, node: Node) -> list[Value]:
        """What a node is computed from, once all that it needs has run."""
        if node in self.schedule.idle:
            return []
        return [*map(self.value, node.inputs), *self._states_seen_by(node)]

    def size_of(self, tensor: Tensor) -> int:
        """A value's bytes, without bringing it back if it was evicted."""
        if tensor in self.handles.evicted:
            return self.handles.evicted[tensor].size
        return size_of(self.value(tensor)) if self.has_value(tensor) else 0

    def _recompute(self, wanted: Tensor) -> Value:
        held, spilled = self.handles.held, self.handles.spilled

        def dropped(node: Node) -> list[Tensor]:
            return [t for t in node.inputs if t not in held and t not in spilled]

        nodes = self.closure.sorted(reach([wanted.node], lambda n: [t.node for t in dropped(n)]))
        uses = Counter([wanted, *(tensor for node in nodes for tensor in dropped(node))])
        scratch: dict[Tensor, Value] = {}
        for node in nodes:
            arguments = [scratch[t] if t in scratch else self.value(t) for t in node.inputs]
            arguments += self._states_seen_by(node)
            results = zip(node.outputs, self._evaluate(node, arguments) or (), strict=False)
            scratch.update((tensor, value) for tensor, value in results if uses[tensor])
            for tensor in dropped(node):
                uses[tensor] -= 1
                if not uses[tensor]:
                    del scratch[tensor]
        return scratch[wanted]

    def state(self, state: State) -> Value:
        """A state's value after all the updates that have run, those in bodies included."""
        inner, skipped = self.inner, self.schedule.skipped
        if inner is not None:
            owner = inner.path[-1].node
            if state in owner.updates and owner not in skipped:
                return inner.state(state)
        return self.journal.after(state, self.journal.last_update(state, skipped))

    def is_updated(self, state: State) -> bool:
        # A body that updates nothing, such as a branch not taken, hands back the same object.
        update = self.journal.last_update(state, self.schedule.skipped)
        changed = self.state(state) is not self.journal.start[state]
        return changed or (update is not None and not update.bodies)

    # Going back

    def set_override(self, tensor: Tensor, value: Value) -> None:
        self.overrides = self.context.overrides.setdefault(self.path, self.overrides)
        self.handles.drop(tensor)
        self.overrides[tensor] = self.given[tensor] = self.handles.held[tensor] = value
        self._reschedule(tensor)

    def clear_override(self, tensor: Tensor) -> None:
        del self.overrides[tensor], self.given[tensor], self.handles.held[tensor]
        if tensor in self.feeds:
            self.given[tensor] = self.handles.held[tensor] = self.feeds[tensor]
        self._reschedule(tensor)

    def _reschedule(self, changed: Tensor) -> None:
        old, new = self.schedule, self.plan.overriding(self.overrides)
        self.schedule, self._cursor = new, 0
        self.asked.discard(changed)
        outdated = [
            node for node in self.closure.successors[changed.node] if changed in node.inputs
        ]
        outdated += [
            node
            for node in self.closure.stateful
            if old.sees[node] != new.sees[node]
            or (node.updates and (node in old.skipped) != (node in new.skipped))
        ]
        # A node that stood idle has never really run.
        self.invalidate([*outdated, *(old.idle - new.idle)])

    def invalidate(self, nodes: Iterable[Node], *, spare_updates: bool = False) -> None:
        """Make these nodes, and all that follows from them, count as not run."""
        if not (nodes := list(nodes)):
            return
        waiting: dict[Node, list[Node]] = {}
        for node in self.closure.stateful:
            for update in self.schedule.waits_for(node):
                waiting.setdefault(update, []).append(node)

        def spared(node: Node) -> bool:
            return spare_updates and node in self.done and node.updates_a_variable

        def followers(node: Node) -> list[Node]:
            later = self.closure.successors[node]
            if any(tensor in self.given for tensor in node.outputs):
                later = [other for other in later if node in needs(other, self.given)]
            return [other for other in (*later, *waiting.get(node, ())) if not spared(other)]

        for node in reach([node for node in nodes if not spared(node)], followers):
            if self.descent is not None and self.descent.node is node:
                self._leave_body()
            if node in self.done:
                self._undo(node)
        self._drop_undone_bases()

    def rebase(self) -> None:
        """Have the reads of updated variables see their new values. Updates stay done."""
        moved = set()
        for state in self.closure.states:
            update = self.journal.last_update(state, self.schedule.skipped)
            if state.is_variable and update is not None and self.rebased.get(state) is not update:
                self.rebased[state] = update
                moved.add(state)
        readers = [node for node in self.closure.stateful if moved.intersection(node.reads)]
        self.invalidate(readers, spare_updates=True)

    def _drop_undone_bases(self) -> None:
        if undone := {state for state, base in self.rebased.items() if base not in self.done}:
            self.rebased = {s: base for s, base in self.rebased.items() if s not in undone}
            self.invalidate([node for node in self.done if undone.intersection(node.reads)])

    def back(self) -> Node | None:
        """Undo the last node that ran, in the innermost body that has one, and return it."""
        if self.descent is not None:
            self.context.touched.update(self.descent.node.updates)
            undone = self.descent.back(self)
            if self.descent.frame is None:
                self._leave_body()
            if undone is not None:
                return undone
        undone = next(reversed(self.done), None)
        if undone is not None:
            self._undo(undone)
            self._drop_undone_bases()
        return undone

    def _undo(self, node: Node) -> None:
        self.done.pop(node, None)
        self._cursor = min(self._cursor, self.closure.position[node])
        self.journal.forget(node)
        self.context.touched.update(node.updates)
        for tensor in node.outputs:
            self.asked.discard(tensor)
            if tensor not in self.given:
                self.handles.drop(tensor)

    def _leave_body(self) -> None:
        if self.descent is not None:
            self.context.touched.update(self.descent.node.updates)
            self.descent.close()
            self.descent = None
