"""Steps a call that TensorFlow has made already, from the values that it began with."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stepper.closure import reach
from stepper.engine.context import Context
from stepper.engine.effects import Effects
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import BadCallError, StepperError
from stepper.graph import FramePath, Graph, Node, Role, Tensor, Value
from stepper.importers.tensorflow import traits
from stepper.importers.tensorflow.backend import ConcreteBackend
from stepper.importers.tensorflow.functions import Site
from stepper.importers.tensorflow.monitor.execution import FinishedCall, WatchedFunction
from stepper.importers.tensorflow.values import from_eager, to_eager
from stepper.values.arrays import all_finite


class SessionCache:
    """Opens the calls of one concrete function, translating it only when it must."""

    def __init__(self) -> None:
        self._fixed: list[Any] = []
        self._session: Session | None = None

    def start(self, concrete: Any, inputs: Sequence[Any], count: int, **how: Any) -> Run:
        """A call with these flat inputs, of which all but the first `count` are captured."""
        fixed = [t for place, t in enumerate(inputs) if place >= count or traits.is_opaque(t)]
        if self._session is None or [*map(id, fixed)] != [*map(id, self._fixed)]:
            backend = ConcreteBackend(concrete, inputs[:count], captured=inputs[count:])
            _allow_masks(backend.graph)
            self._fixed, self._session = fixed, Session(backend)
        assert isinstance(self._session.backend, ConcreteBackend)
        self._session.backend.example_feeds = self._session.backend.feeds_of(inputs)
        return self._session.start(**how)


def _allow_masks(graph: Graph) -> None:
    """A result may hold a written -inf unless it is like a loss, and so may a running minimum."""
    for tensor in graph.outputs:
        tensor.may_hold_mask = tensor.shape != ()
    for node in graph.nodes.values():
        if node.role is Role.VARIABLE:
            node.outputs[0].may_hold_mask = not node.outputs[0].trainable


class Replay:
    """A finished call, to be stepped. Meanwhile the variables are as they were before it."""

    def __init__(
        self, function: WatchedFunction, call: FinishedCall, start: Callable[..., Run]
    ) -> None:
        self._function, self._call, self._start = function, call, start
        self._after: Sequence[Any] | None = None

    def start(self, **how: Any) -> Run:
        """The call, in which nothing has run yet. Takes the options of `Session.start`."""
        call, updated = self._call, self._function.updated
        if call.before is None:
            raise BadCallError("It gave variables their first values, or was skipped.")
        if not self._function.copy.is_repeatable:
            raise BadCallError(
                "It draws random numbers in a loop or a branch that XLA compiled, and they are "
                "lost. Draw them from a tf.random.Generator, or leave out jit_compile."
            )
        if self._after is None:
            self._after = updated.read(call.inputs)
        updated.write(call.inputs, call.before)
        try:
            run = self._start(**how)
        except StepperError as refusal:
            raise BadCallError(str(refusal)) from refusal
        assert isinstance(run.backend, ConcreteBackend)
        sites = dict(_effects_in(run.closure.graph, run.backend.within))
        logged = {sites[site]: fired for site, fired in call.effects.items() if site in sites}
        run.context.effects = _LoggedEffects(run, logged)
        return run

    def finite_results(self, run: Run) -> set[Tensor]:
        """The outputs that were finite in TensorFlow, and the variables if all of them were."""
        outputs = zip(run.fetches, self._call.outputs, strict=False)
        finite = {tensor for tensor, value in outputs if all_finite(from_eager(value))}
        if self._call.error is None and all_finite([*map(from_eager, self._after or ())]):
            finite.update(filter(None, (state.tensor for state in run.closure.updated_variables)))
        return finite

    def let_stand(self) -> None:
        """Leave the call as TensorFlow made it, and raise its error if it had one."""
        if self._after is not None:
            self._function.updated.write(self._call.inputs, self._after)
            self._after = None
        if self._call.error is not None:
            raise self._call.error

    def take(self, run: Run, dtypes: Sequence[Any]) -> None:
        """Give the program the results of a run that has ended, whose updates stand already."""
        call = self._call
        call.outputs = [*map(to_eager, run.results(), dtypes)]
        call.error = self._after = None


def _effects_in(graph: Graph, path: Site) -> Iterator[tuple[Site, Node]]:
    for node in graph.nodes.values():
        assert isinstance(node, traits.TfNode)
        site = (*path, node.definition.name)
        if node.role is Role.EFFECT:
            yield site, node
        for place, body in enumerate(node.bodies):
            yield from _effects_in(body, (*site, place))


class _LoggedEffects(Effects):
    """An effect gives what it gave in TensorFlow, unless it follows an injection and can repeat."""

    def __init__(self, run: Run, logged: Mapping[Node, Sequence[Sequence[Any]]]) -> None:
        super().__init__()
        self._context: Context = run.context
        self._successors = run.closure.successors
        self._logged = {node: deque(fired) for node, fired in logged.items()}
        self._given: dict[tuple[FramePath, Node], Sequence[Value]] = {}

    def once(
        self,
        path: FramePath,
        node: Node,
        inputs: Sequence[Value],
        fire: Callable[[], Sequence[Value]],
    ) -> Sequence[Value]:
        key = path, node
        if not self._recall(*key) or (self._can_repeat(node) and self._follows_injection(*key)):
            return super().once(path, node, inputs, fire)
        return super().once(path, node, inputs, lambda: self._given[key])

    def latest(self, path: FramePath, node: Node) -> Sequence[Value]:
        # A trial may come first, as the one with a lower loss scale does.
        if (path, node) not in self._fired and self._recall(path, node):
            return self._given[path, node]
        return super().latest(path, node)

    def _recall(self, path: FramePath, node: Node) -> bool:
        """Take what the node gave in this pass from the log, and return whether it is known."""
        if (path, node) not in self._given and self._logged.get(node):
            self._given[path, node] = [*map(from_eager, self._logged[node].popleft())]
        return (path, node) in self._given

    def _can_repeat(self, node: Node) -> bool:
        assert isinstance(node, traits.TfNode)
        return not (node.fires_once or traits.is_random(node.definition))

    def _follows_injection(self, path: FramePath, node: Node) -> bool:
        injected = (
            place[0].node if place else tensor.node
            for place, tensors in self._context.overrides.items()
            for tensor in tensors
        )
        after = reach(injected, lambda each: self._successors.get(each, ()))
        return (path[0].node if path else node) in after
