"""A frame is one pass over one closure. It holds the evaluation loop, the only one there is."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, filterfalse
from time import perf_counter
from typing import TypeAlias

from stepper.closure import Closure, needs, reach
from stepper.engine.context import Context
from stepper.engine.descent import Descent
from stepper.engine.journal import Journal
from stepper.engine.schedule import Schedule
from stepper.errors import InvalidArgumentError, OpError, StepperError
from stepper.graph import Element, FramePath, Node, Pass, Place, Role, State, Tensor, Value
from stepper.handles import Handles
from stepper.internal_errors import is_bug_in_kernel, is_from_a_signal
from stepper.interrupts import despite_interrupts
from stepper.values.arrays import describe, size_of

#: Bodies within bodies: far past what a model has, and short of Python's own stack.
MAX_DEPTH = 150

#: Asked after each node has run, in bodies too: should the run stop here?
Stop: TypeAlias = Callable[["Frame", Node], object]


class Frame:
    """The values and the progress of one pass, through the whole graph or through a body."""

    def __init__(
        self,
        context: Context,
        plan: Schedule,
        feeds: Mapping[Tensor, Value],
        states: Mapping[State, Value],
        memory_limit: int,
        path: FramePath = (),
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
        self.descent: Descent[Frame] | None = None
        #: Reads of these states see the given update, whatever the edges say.
        self.rebased: dict[State, Node] = {}
        # Every node before this position has run or is skipped.
        self._cursor = 0
        self._copy_of: Frame | None = None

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
        """Run these nodes, and return whether `stop` ended it. Nothing else evaluates a node."""
        handles, done, steps, keep = self.handles, self.done, self.schedule.steps, self.context.keep
        held, is_bounded = handles.held, keep or self.context.is_trial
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
                for tensor in stores:
                    held[tensor] = results[tensor.slot]
                    if is_bounded:
                        handles.count(tensor)
                if gather is None and node.updates:
                    self._record_updates(node, results)
            except BaseException:
                # An error or Ctrl-C, at any line above, leaves the frame before the node.
                self._undo(node)
                raise
            stopped = stop is not None and stop(self, node)
            if not (keep or stopped):
                for tensor in frees:
                    handles.drop(tensor) if is_bounded else held.pop(tensor, None)
            if is_bounded and handles.size > handles.limit:
                self._make_room(node)
            if stopped:
                return True
        return False

    def _make_room(self, node: Node) -> None:
        try:
            self.handles.shrink(self.handles.limit, self.context.keep)
        except BaseException:
            # A full disk, like any other failure, leaves the frame before the node.
            self._undo(node)
            raise

    def substitute(self, node: Node, slot: int, value: Value) -> None:
        """Put a value in the place of one of a node's `results`, for all that runs from now on.

        It is never dropped to save memory, so no later value is computed from the original.
        """
        if node is not next(reversed(self.done), None):
            self._keep_what_was_computed_from(node)
        if slot >= len(node.outputs):
            self.journal.record(node, node.updates[slot - len(node.outputs)], value)
        else:
            self._hold(node.outputs[slot], value)

    def _keep_what_was_computed_from(self, node: Node) -> None:
        """Those values could no longer be computed again, once the node's results change."""
        stateful = self.closure.stateful if node.updates else ()
        readers = (other for other in stateful if node in self.schedule.waits_for(other))
        for user in filter(self.done.__contains__, (*self.closure.successors[node], *readers)):
            for tensor in user.outputs:
                if tensor not in self.given:
                    self._hold(tensor, self.value(tensor))

    def _hold(self, tensor: Tensor, value: Value) -> None:
        handles = self.handles
        handles.drop(tensor)
        handles.held[tensor] = value
        if tensor not in self.given:
            handles.substituted.add(tensor)
            handles.count(tensor)

    def _record_updates(self, node: Node, results: Sequence[Value]) -> None:
        if node not in self.schedule.idle:
            self.context.touched.update(node.updates)
            for state, value in zip(node.updates, results[len(node.outputs) :], strict=True):
                self.journal.record(node, state, value)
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
            inputs = context.backend.effect_inputs(node, arguments)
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
        if self.descent is None or self.descent.frame is None:
            self._leave_body()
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
            context.body_plans[body] = Schedule(Closure(body, targets, body.inputs))
        handles.shrink(handles.limit // 2, context.keep)
        return Frame(
            context,
            context.body_plans[body],
            dict(zip(body.inputs, entry.inputs, strict=True)),
            states,
            handles.limit - handles.size,
            (*self.path, Place(node, body, entry.iteration)),
        )

    def finish(self, stop: Stop | None) -> list[Value] | None:
        """Run the rest of a body, and return its outputs, or None if `stop` comes first."""
        stopped = self.advance(self.pending(), stop)
        return None if stopped else [*map(self.value, self.closure.graph.outputs)]

    def close(self) -> None:
        """Remove the files of this frame and of those inside it."""
        self.handles.discard_files()
        if self.descent is not None:
            self.descent.close()

    def failure(self, node: Node, arguments: Sequence[Value], cause: Exception) -> OpError:
        """The error to raise for a node that failed, with its place and its inputs' types."""
        if is_bug_in_kernel(cause) or is_from_a_signal(cause):
            # The node is not at fault.
            raise cause
        values = map(self.context.backend.to_numpy, arguments)
        inputs = [(t.name, describe(value)) for t, value in zip(node.inputs, values, strict=False)]
        kind = type(cause) if isinstance(cause, OpError) else InvalidArgumentError
        return kind(str(cause).strip() or type(cause).__name__, node, self.path, inputs)

    # Looking

    @property
    def inner(self) -> Frame | None:
        """The frame of the body that is open inside this one, if any is."""
        return None if self.descent is None else self.descent.frame

    @property
    def has_begun(self) -> bool:
        """Whether any node has run, or is part way through its bodies."""
        return bool(self.done) or self.descent is not None

    def has_value(self, tensor: Tensor) -> bool:
        """Whether `value` can give this tensor without the run going any further."""
        node = tensor.node
        if tensor in self.given:
            return True
        return node not in self.closure.cut and (node in self.done or node.role is Role.CONSTANT)

    def value(self, tensor: Tensor) -> Value:
        """A tensor's value, read back or computed again if it is not in memory."""
        handles = self.handles
        if tensor in handles.held:
            return handles.held[tensor]
        if tensor in handles.spilled:
            return handles.load(tensor)
        return self._recompute(tensor) if self._copy_of is None else self._copy_of.value(tensor)

    def arguments(self, node: Node) -> list[Value]:
        """What a node is computed from, once all that it needs has run."""
        if node in self.schedule.idle:
            return []
        return [*map(self.value, node.inputs), *self._states_seen_by(node)]

    def results(self, node: Node) -> list[Value]:
        """What a node that has run gave: its outputs, then the new values of its `updates`."""
        updates = () if node in self.schedule.idle else node.updates
        return [*map(self.value, node.outputs), *(self.journal.after(s, node) for s in updates)]

    def size_of(self, tensor: Tensor) -> int:
        """A value's bytes, without bringing it back if it was evicted."""
        if tensor in self.handles.evicted:
            return self.handles.evicted[tensor].size
        return size_of(self.value(tensor)) if self.has_value(tensor) else 0

    def _recompute(self, wanted: Tensor) -> Value:
        """Run the nodes behind a dropped value in a copy of the frame, which keeps only that."""

        def dropped(node: Node) -> list[Tensor]:
            return [t for t in node.inputs if t not in held and t not in self.handles.spilled]

        def release(frame: Frame, node: Node) -> None:
            if frame is again:
                uses.subtract(dropped(node))
                for tensor in (*node.inputs, *node.outputs):
                    if not uses[tensor]:
                        again.handles.drop(tensor)

        held, again = self.handles.held, copy(self)
        nodes = self.closure.sorted(reach([wanted.node], lambda n: [t.node for t in dropped(n)]))
        uses = Counter([wanted, *(tensor for node in nodes for tensor in dropped(node))])
        again.context = replace(self.context, keep=True, touched=set(), updated=set())
        again.done, again.asked, again.descent, again._copy_of = {}, set(), None, self
        again.handles = Handles(sys.maxsize, self.context.folder, again.done)
        again.journal = self.journal.copy()
        again.advance(nodes, release)
        return again.handles.held[wanted]

    def state(self, state: State) -> Value:
        """A state's value after all the updates that have run, those in bodies included."""
        inner, skipped = self.inner, self.schedule.skipped
        if inner is not None:
            owner = inner.path[-1].node
            if state in owner.updates and owner not in skipped:
                return inner.state(state)
        return self.journal.after(state, self.journal.last_update(state, skipped))

    def is_updated(self, state: State) -> bool:
        """Whether an update that still counts has run for this state."""
        # A body that updates nothing, such as a branch not taken, hands back the same object.
        update = self.journal.last_update(state, self.schedule.skipped)
        changed = self.state(state) is not self.journal.start[state]
        return changed or (update is not None and not update.bodies)

    # Going back

    def set_override(self, tensor: Tensor, value: Value) -> None:
        """Substitute a value until further notice, and undo all that the old one went into."""
        schedule = self.schedule

        def change() -> None:
            self.overrides = self.context.overrides.setdefault(self.path, self.overrides)
            self.overrides[tensor] = self.given[tensor] = value
            self._hold(tensor, value)
            self._reschedule(tensor, schedule)

        despite_interrupts(change)

    def clear_override(self, tensor: Tensor) -> None:
        """Take back `set_override`, and undo all that its value went into."""
        schedule = self.schedule

        def change() -> None:
            for values in (self.overrides, self.given, self.handles.held):
                values.pop(tensor, None)
            if tensor in self.feeds:
                self.given[tensor] = self.handles.held[tensor] = self.feeds[tensor]
            self._reschedule(tensor, schedule)

        despite_interrupts(change)

    def _reschedule(self, changed: Tensor, old: Schedule) -> None:
        new = self.plan.overriding(self.overrides)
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

        outdated = reach([node for node in nodes if not spared(node)], followers)
        despite_interrupts(partial(self._undo_all, outdated))

    def _undo_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self.descent is not None and self.descent.node is node:
                self._leave_body()
            if node in self.done:
                self._undo(node)
        self._drop_undone_bases()

    def rebase(self) -> None:
        """Have the reads of updated variables see their new values. Updates stay done."""
        moved = {}
        for state in self.closure.states:
            update = self.journal.last_update(state, self.schedule.skipped)
            if state.is_variable and update is not None and self.rebased.get(state) is not update:
                moved[state] = update
        readers = [node for node in self.closure.stateful if moved.keys() & node.reads]
        self.invalidate(readers, spare_updates=True)
        self.rebased = self.rebased | {s: base for s, base in moved.items() if base in self.done}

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
            despite_interrupts(partial(self._undo_all, [undone]))
        return undone

    def _undo(self, node: Node) -> None:
        self._cursor = min(self._cursor, self.closure.position[node])
        self.journal.forget(node)
        if node not in self.closure.cut:
            self.context.touched.update(node.updates)
        for tensor in node.outputs:
            self.asked.discard(tensor)
            if tensor not in self.given:
                self.handles.drop(tensor)
        # Last, so that an undo that is interrupted is done again.
        self.done.pop(node, None)

    def _leave_body(self) -> None:
        if self.descent is not None:
            self.context.touched.update(self.descent.node.updates)
            self.descent.close()
            self.descent = None


def in_turn(*watchers: Stop | None) -> Stop | None:
    """One watcher that calls each of these, and stops the run if any of them would."""
    present = [watcher for watcher in watchers if watcher is not None]
    if len(present) < 2:
        return next(iter(present), None)
    return lambda frame, node: sum(bool(watcher(frame, node)) for watcher in present)
