"""NodeStepper: a run that can be stopped, inspected, changed and undone.

A *move* is one call of `step`, `cont`, `back` or the like. A *body* is the graph inside a loop,
branch or function call, and a *pass* is one run of a body.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from stepper.engine.frame import Frame, Stop
from stepper.engine.inspector import Inspector, Position, sole_used_output
from stepper.engine.run import Run
from stepper.engine.session import value_for
from stepper.errors import StepperError
from stepper.graph import Element, FramePath, Node, Role, Tensor, Value, node_of
from stepper.interrupts import despite_interrupts
from stepper.values.arrays import copy_out, read_only


@dataclass(frozen=True)
class Breakpoint:
    """Stops the stepper just after each node for which `matches(frame, node)` is true."""

    description: str
    matches: Stop


class NodeStepper(Inspector):
    """Steps a `Run`. Leaving the `with` block restores every variable."""

    def __init__(self, run: Run, *, restore_on_exit: bool = True, copies: bool = True) -> None:
        """Without `copies`, a move to a node returns a read-only view of its value."""
        super().__init__(run)
        self.run.context.keep = True
        self.breakpoints: dict[int, Breakpoint] = {}
        #: Called after each node that runs, in bodies too. They cannot stop the run.
        self.observers: list[Stop] = []
        #: The number of the breakpoint that ended the last move, if one did.
        self.hit: int | None = None
        #: Where the last move forward ended.
        self.reached: Position | None = None
        #: The nodes that the last `back` undid, in the order that it did.
        self.undone: list[Node] = []
        self._restore_on_exit = restore_on_exit
        self._export = copy_out if copies else read_only
        self._finalized = self._closed = False
        self._rebased = False
        self._feed_types: dict[str, str] = {}
        #: How many nodes each frame had run before the last move, until its feeds are worked out.
        self._last_move: dict[Frame, int] = {}
        self._updated: set[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Restore the variables and free the stored values, as leaving the `with` block does.

        The updates stay after `finalize`, or if `restore_on_exit` is false.

        >>> w = st.Variable(1, name="w")
        >>> w.initializer.run()
        >>> stepper = st.NodeStepper(sess, w.assign_add(1))
        >>> print(stepper.cont(), w.eval())
        2 2
        >>> stepper.close()
        >>> print(w.eval())
        1
        """
        if not self._closed:
            despite_interrupts(self._close)

    def _close(self) -> None:
        try:
            if self._finalized or not self._restore_on_exit:
                self.run.publish(for_good=True)
            else:
                self.run.retract()
                # The updates are undone, so `dirty_variables` must no longer list them.
                self.run.root.invalidate(n for n in self.run.closure.stateful if n.updates)
        finally:
            self._closed = True
            self.run.root.close()
            self.run.context.folder.close()

    # Moving

    def step(self, times: int = 1) -> Value:
        """Run the next node, or the next `times` nodes, and return the last one's value.

        It steps into loops, branches and function calls.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> print(stepper.step(), stepper.step(), stepper.at_end)
        3 9 True
        """
        return self._step_until(lambda frame, node: True, times)

    def next(self, times: int = 1) -> Value:
        """Run the next op, or the next `times` ops, and return the last one's value.

        Unlike `step`, it runs a whole loop, branch or function call as one op, and does not stop at
        constants and weights.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.next(), stepper.next())
        3 9
        """
        depth = len(self.frame.path)

        def counts(frame: Frame, node: Node) -> bool:
            nonlocal depth
            depth = min(depth, len(frame.path))
            if node.role is Role.PLACEHOLDER:
                return not frame.path
            return len(frame.path) == depth and node.role in (Role.OP, Role.EFFECT)

        return self._step_until(counts, times)

    def finish(self) -> Value:
        """Run the rest of the loop, branch or function call that the stepper is in.

        >>> import jax
        >>> double_thrice = lambda x: jax.lax.fori_loop(0, 3, lambda i, y: 2 * y, x)
        >>> stepper = st.NodeStepper(st.load(double_thrice, (np.float32(1),)))
        >>> print(stepper.cont("mul"), stepper.finish())
        2.0 8.0
        """
        depth = len(self.frame.path)
        if not depth:
            raise StepperError("The stepper is not inside a loop, branch or function.")
        return self._step_until(lambda frame, node: len(frame.path) < depth, 1)

    def _step_until(self, counts: Stop, times: int) -> Value:
        _check_times(times)
        if self.at_end:
            raise StepperError(
                "Cannot step any further because the end of the sorted transitive closure "
                "has been reached."
            )

        def stop(frame: Frame, node: Node) -> bool:
            nonlocal times
            if counts(frame, node):
                times -= 1
                _add_handle(frame, node)
            return not times

        self._move(self.run.root, self.run.root.pending(), stop)
        return None if self.reached is None else self._value_of(*self.reached)

    def cont(
        self,
        target: Any = None,
        *,
        invalidate_from_updated_variables: bool = False,
        restore_variable_values: bool = False,
    ) -> Any:
        """Run the nodes that a target needs, and return its value.

        Nodes that have run already do not run again. Returns None if a breakpoint stops it first.

        Args:
            target: A tensor, a node, or its name. Without one, every node runs, and the result is
                the fetches.
            invalidate_from_updated_variables: Compute again whatever read a variable that has been
                updated since, now from its new value.
            restore_variable_values: Undo every update first.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont("a"), stepper.cont())
        3 9
        """
        inner_nodes: set[Node] = set()
        if isinstance(target, str) and self._find(target) is None:
            inner_nodes = self._body_nodes_named(target)
        if target is not None and not inner_nodes:
            self.locate(target)
        if restore_variable_values:
            self.restore_variable_values()
        if not invalidate_from_updated_variables:
            return self._cont(target, inner_nodes)
        self._rebase()
        result = self._cont(target, inner_nodes)
        # Inside a body, new reads would undo the very pass that the move has stopped in.
        if self._updated and self.run.root.inner is None:
            updated, reused = self._updated, self.last_feed_types()
            self._rebase()
            if self.hit is None:
                result = self._cont(target, inner_nodes)
                self._updated, self._feed_types, self._last_move = updated, reused, {}
        return result

    def _rebase(self) -> None:
        """Make reads see the variables' updated values, and invalidate what used the old ones."""
        with self._changing():
            self._rebased = True
            self.run.root.rebase()

    def _cont(self, target: Any, inner_nodes: set[Node]) -> Any:
        if target is None:
            return self._cont_to_end()
        if inner_nodes or self._find(target) is None:
            return self._cont_into_body(target, inner_nodes or self._body_nodes_named(target))
        frame, element = self.locate(target)
        wanted, node = sole_used_output(frame, element), node_of(element)
        if isinstance(wanted, Tensor) and (wanted in frame.given or node in frame.done):
            reused = self._feed_type(frame, wanted)
            self._move(frame, [])
            self._feed_types = {wanted.name: reused} if reused else {}
        else:
            self._move(frame, frame.pending_for(node))
            if node not in frame.done:
                return None
        self.reached = Position(frame, node)
        _add_handle(frame, wanted)
        return self._value_of(frame, wanted)

    def _cont_to_end(self) -> Any:
        root = self.run.root
        self._move(root, root.pending())
        if not self.at_end:
            return None
        for target in root.closure.targets:
            _add_handle(root, target)
        return self.run.results()

    def _cont_into_body(self, name: str, nodes: set[Node]) -> Value:
        root = self.run.root
        if not self._move(root, root.pending(), lambda frame, node: node in nodes):
            raise StepperError(f"{name} does not run again before the end. `restart` goes back.")
        if self.reached is None or self.reached.node not in nodes:
            return None
        _add_handle(*self.reached)
        return self._value_of(*self.locate(name))

    def go_to(self, path: FramePath, node: Node) -> None:
        """Restart, and run until just after `node` in the pass at `path`, ignoring breakpoints."""
        self.restart()
        root = self.run.root

        def there(frame: Frame, ran: Node) -> bool:
            return ran is node and frame.path == path

        skipped = not path and node in root.schedule.skipped
        nodes = root.pending_for(node) if skipped else root.pending()
        self._move(root, nodes, there, breaks=False)
        if self.reached is not None:
            _add_handle(*self.reached)

    def run_for(self, frame: Frame, node: Node) -> None:
        """Run one node and all that it needs, ignoring breakpoints."""
        self._move(frame, frame.pending_for(node), breaks=False)

    def run_to_end(self, *, breaks: bool = False) -> None:
        """Run every node that is left. It stops at a breakpoint only with `breaks`."""
        self._move(self.run.root, self.run.root.pending(), breaks=breaks)

    def _move(
        self, frame: Frame, nodes: Iterable[Node], stop: Stop | None = None, *, breaks: bool = True
    ) -> bool:
        """Run `nodes`. Returns whether `stop` or a breakpoint ended the move early."""
        breakpoints = list(self.breakpoints.items()) if breaks else []
        observers, updated = self.observers, self.run.context.updated
        done_before = {each: len(each.done) for each in self.run.frames}

        def after(frame: Frame, node: Node) -> bool:
            for observe in observers:
                observe(frame, node)
            for number, breakpoint in breakpoints:
                if breakpoint.matches(frame, node):
                    self.hit = number
                    _add_handle(frame, node)
                    return True
            return stop is not None and bool(stop(frame, node))

        self.hit, self._feed_types, self._last_move = None, {}, {}
        updated.clear()
        with self._changing():
            try:
                return frame.advance(nodes, after if observers or breakpoints or stop else None)
            finally:
                self._updated = {state.name for state in updated if state.is_variable}
                self._last_move = done_before
                grown = (f for f in self.run.frames[::-1] if len(f.done) > done_before.get(f, 0))
                self.reached = next((Position(f, next(reversed(f.done))) for f in grown), None)

    def check_open(self) -> None:
        """Raise a `StepperError` if it has been finalized or closed."""
        if self._finalized or self._closed:
            state = "finalized" if self._finalized else "closed"
            raise StepperError(f"This stepper is {state}, so it can no longer be moved or changed.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Wraps every change to the run, and afterwards writes its variables to the session."""
        self.check_open()
        # What the last move used can only be worked out before anything changes.
        self.last_feed_types()
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self.run.publish()

    def _value_of(self, frame: Frame, element: Element) -> Value:
        used = sole_used_output(frame, element)
        return self._export(self.stored(frame, used)) if isinstance(used, Tensor) else None

    def back(self, times: int = 1) -> None:
        """Undo the last node that ran, or the last `times` nodes, with their updates.

        >>> w = st.Variable(1, name="w")
        >>> w.initializer.run()
        >>> stepper = st.NodeStepper(sess, w.assign_add(1))
        >>> print(stepper.cont())
        2
        >>> stepper.back()
        >>> print(w.eval(), stepper.at_end)
        1 False
        """
        _check_times(times)
        with self._changing():
            undone = [*islice(iter(self.run.root.back, None), times)]
            if not undone:
                raise StepperError("Cannot go back because no node has run.")
            self.undone, self.reached, self.hit = undone, None, None

    def restart(self) -> None:
        """Undo every node. Injections and breakpoints stay.

        >>> x = st.placeholder(st.int32, name="x")
        >>> stepper = st.NodeStepper(sess, st.square(x, name="y"), {x: 3})
        >>> print(stepper.cont())
        9
        >>> stepper.restart()
        >>> print(stepper.step())
        3
        """
        with self._changing():
            self.run.root.invalidate(self.run.closure.order)
            self.reached = self.hit = None

    def restore_variable_values(self) -> None:
        """Undo every update of a variable. The nodes that made them count as not run.

        >>> w = st.Variable(1, name="w")
        >>> w.initializer.run()
        >>> stepper = st.NodeStepper(sess, w.assign_add(1))
        >>> print(stepper.cont())
        2
        >>> stepper.restore_variable_values()
        >>> print(w.eval())
        1
        """
        with self._changing():
            stateful = self.run.closure.stateful
            self.run.root.invalidate(n for n in stateful if n.updates_a_variable)

    def finalize(self, keep_overrides: bool = False) -> Any:
        """Finish the call, keep its updates, and return the fetches as `Session.run` would.

        Injections are removed first, unless `keep_overrides` is true.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> stepper.override_tensor("a", 5)
        >>> print(stepper.finalize())
        9
        """
        if not self._finalized:
            if not keep_overrides:
                self.drop_overrides()
            self.run_to_end()
        results = self.run.results()
        despite_interrupts(self._commit)
        return results

    def _commit(self) -> None:
        self.run.publish(for_good=True)
        self._finalized = True

    # Injecting

    def override_tensor(self, name: Any, value: Any) -> None:
        """Inject `value` into the tensor `name`, as if it had been fed.

        The nodes that depend on it count as not run. In a loop, it holds for this iteration only.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> stepper.override_tensor("a", 5)
        >>> print(stepper.cont())
        25
        """
        frame, tensor = self.locate_tensor(name)
        like = frame.value(tensor) if frame.has_value(tensor) else None
        admitted = value_for(self.run.backend, "inject into", value, tensor, like)
        with self._changing():
            frame.set_override(tensor, admitted)

    def remove_override(self, name: Any) -> None:
        """Remove the injection into the tensor `name`.

        In a loop, that is this iteration's injection or, if it has none, those of earlier ones.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> stepper.override_tensor("a", 5)
        >>> stepper.remove_override("a")
        >>> print(stepper.cont())
        9
        """
        found = self._find(name)
        if found is not None:
            frame, tensor = self.locate_tensor(name)
            if tensor in frame.overrides:
                self._remove_overrides([(frame.path, tensor)])
                return
        past = [(p, t) for p, t in self.overrides() if p and name in (t, t.name, t.node.name)]
        if not past:
            raise StepperError(f"{self.locate_tensor(name)[1].name} is not overridden.")
        self._remove_overrides(past)

    def drop_overrides(self, keep: Iterable[tuple[FramePath, Tensor]] = ()) -> None:
        """Remove every injection not in `keep`, and undo `invalidate_from_updated_variables`."""
        kept = set(keep)
        self._remove_overrides([each for each in self.overrides() if each not in kept])
        if self._rebased:
            self.restore_variable_values()
            self._rebased = False

    def _remove_overrides(self, overrides: Iterable[tuple[FramePath, Tensor]]) -> None:
        with self._changing():
            for path, tensor in overrides:
                frame = [f for f in self.run.frames if path[: len(f.path)] == f.path][-1]
                if frame.path == path:
                    frame.clear_override(tensor)
                else:
                    frame.invalidate([path[len(frame.path)].node])
                    del self.run.context.overrides[path][tensor]

    # The last move

    def last_feed_types(self) -> dict[str, str]:
        """Where each value that the last `step` or `cont` reused came from, by tensor name.

        It is `FEED_TYPE_CLIENT` for a feed, `FEED_TYPE_OVERRIDE` for an injection,
        `FEED_TYPE_HANDLE` for an earlier target, or `FEED_TYPE_DUMPED_INTERMEDIATE` for a value
        that was computed on the way to one.

        >>> stepper = st.NodeStepper(sess, st.square(st.add(1, 2, name="a"), name="b"))
        >>> print(stepper.cont("a"), stepper.cont("b"), stepper.last_feed_types())
        3 9 {'a:0': 'handle'}
        """
        for frame, before in self._last_move.items():
            ran = [*islice(reversed(frame.done), len(frame.done) - before)][::-1]
            new = set(ran)
            for tensor in (t for n in ran if n not in frame.schedule.idle for t in n.inputs):
                reused = tensor.node not in new or tensor in frame.given
                if reused and (kind := self._feed_type(frame, tensor)):
                    self._feed_types[tensor.name] = kind
        self._last_move = {}
        return dict(self._feed_types)

    def last_updated(self) -> set[str] | None:
        """The names of the variables that the last `step` or `cont` updated. None before the first.

        >>> w = st.Variable(1, name="w")
        >>> w.initializer.run()
        >>> stepper = st.NodeStepper(sess, w.assign_add(1))
        >>> print(stepper.cont(), stepper.last_updated())
        2 {'w:0'}
        """
        return None if self._updated is None else set(self._updated)


def _add_handle(frame: Frame, element: Element) -> None:
    """Record that the user asked for a tensor, or a node's outputs, so `handle_names` lists it."""
    tensors = [element] if isinstance(element, Tensor) else element.outputs
    wanted = (t for t in tensors if t is element or t in frame.closure.tensors)
    frame.asked.update(t for t in wanted if t not in frame.given and t.node in frame.done)


def _check_times(times: int) -> None:
    if times < 1:
        raise StepperError(f"Invalid number of times to step: {times}")
