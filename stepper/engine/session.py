"""Sessions: a graph with its variables, and the calls that run it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.engine.context import Context
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.errors import BadCallError, StepperError
from stepper.graph import Element, Graph, Node, Tensor, Value, only_tensor
from stepper.handles import SpillFolder, default_memory_limit
from stepper.values.arrays import leaves, map_nested


class NodeStats(NamedTuple):
    """How long one node took."""

    node_name: str
    op_type: str
    seconds: float


@dataclass
class RunMetadata:
    """Pass one to `Session.run`, which fills `step_stats` with each node's time, in the order run.

    >>> metadata = st.RunMetadata()
    >>> result = sess.run(st.exp(1.0, name="y"), run_metadata=metadata)
    >>> [(stats.node_name, stats.op_type) for stats in metadata.step_stats]
    [('y/x', 'Const'), ('y', 'Exp')]
    """

    step_stats: list[NodeStats] = field(default_factory=list)

    def fill(self, run: Run) -> None:
        """Take the times from a run that has finished."""
        self.step_stats = [NodeStats(n.name, n.op, took) for n, took in run.root.done.items()]


_default_session: ContextVar[BaseSession | None] = ContextVar("default_session", default=None)


def get_default_session() -> BaseSession | None:
    """The session of the innermost `with` block, which `eval` and `run` use, or else None.

    >>> with st.Session() as inner:
    ...     print(st.get_default_session() is inner)
    True
    """
    return _default_session.get()


class BaseSession:
    """The base class of `Session`, and of the wrappers that are used in place of one."""

    #: In a wrapper, the session that it wraps.
    wrapped: Any
    _entered: ExitStack

    def run(
        self,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """Compute some tensors, and return their values. A call that fails changes no variable.

        Args:
            fetches: Tensors, nodes, variables or their names, which may be nested in lists, tuples
                and dicts. The result is nested in the same way. By default, a model's outputs.
            feed_dict: The values of placeholders, or of any other tensors, by tensor or by name.
            run_metadata: A `RunMetadata` to fill with each node's time.

        >>> x = st.placeholder(st.float32, name="x")
        >>> sess.run({"double": x * 2}, {"x": [1, 2]})
        {'double': array([2., 4.], dtype=float32)}
        """
        raise NotImplementedError

    def close(self) -> None:
        """End the session, so that it refuses any further run.

        >>> sess.close()
        >>> sess.run(st.constant(1))
        Traceback (most recent call last):
        RuntimeError: Attempted to use a closed Session.
        """
        raise NotImplementedError

    def graph_as_default(self) -> AbstractContextManager[Any]:
        """Make the session's graph the one that new nodes go into, if it is a native one."""
        return nullcontext()

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None
    ) -> Callable[..., Any]:
        """A function that runs `fetches`, with one argument for each tensor in `feed_list`.

        Its keyword arguments are those of `run`.

        >>> x = st.placeholder(st.int32)
        >>> print(sess.make_callable(x * 2, [x])(21))
        42
        """
        keys = list(feed_list or ())

        def call(*values: Any, **settings: Any) -> Any:
            if len(values) != len(keys):
                raise StepperError(f"This callable takes {len(keys)} feeds, not {len(values)}.")
            return self.run(fetches, dict(zip(keys, values, strict=True)), **settings)

        return call

    @contextmanager
    def as_default(self) -> Iterator[Self]:
        """Make this the default session for the length of a `with` block, without closing it.

        >>> with st.Session().as_default():
        ...     print(st.add(1, 2).eval())
        3
        """
        token = _default_session.set(self)
        try:
            yield self
        finally:
            _default_session.reset(token)

    def __enter__(self) -> Self:
        self._entered = ExitStack()
        self._entered.callback(self.close)
        self._entered.enter_context(self.graph_as_default())
        return self._entered.enter_context(self.as_default())

    def __exit__(self, *exception: object) -> None:
        self._entered.close()


class Session(BaseSession):
    """Runs a graph, and holds the values of its variables."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graph = backend.graph
        # Nodes are only ever added to a graph, so a closure stays right.
        self._plan = lru_cache(maxsize=64)(partial(_plan, backend))
        self._body_plans: dict[Graph, Schedule] = {}
        self._closed = False

    def run(
        self,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        run = self.start(fetches, feed_dict, keep=False)
        if not run.closure.updated_variables:
            results = run.finish()
        else:
            # Threads take turns, each starting from the values that the last one left.
            with self.backend.updating:
                run = Run(run.context, run.root.plan, run.fetches)
                results = run.finish()
        if run_metadata is not None:
            run_metadata.fill(run)
        return results

    def start(
        self,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        keep: bool = True,
        memory_limit: int | None = None,
        dump_root: str | None = None,
    ) -> Run:
        """Set up a call of `run`, and return it before any node has run.

        With `keep`, values are kept after their last use. Those beyond `memory_limit` bytes may go
        to a temporary folder in `dump_root`.
        """
        if self._closed:
            raise RuntimeError("Attempted to use a closed Session.")
        if memory_limit is not None and not (isinstance(memory_limit, int) and memory_limit >= 0):
            raise StepperError(f"memory_limit is a number of bytes, not {memory_limit!r}.")
        try:
            fetches, targets = self._fetches(fetches)
            feeds = dict(self.backend.example_feeds)
            for key, value in self.backend.expand_feeds(feed_dict or {}):
                tensor = only_tensor(self.backend.resolve(key))
                feeds[tensor] = value_for(self.backend, "feed", value, tensor, feeds.get(tensor))
        except StepperError as error:
            raise BadCallError(*error.args) from error.__cause__
        schedule = self._plan(tuple(targets), frozenset(feeds))
        limit = default_memory_limit() if memory_limit is None else memory_limit
        folder = SpillFolder(self.backend, dump_root)
        context = Context(self.backend, feeds, self._body_plans, keep, folder, limit)
        return Run(context, schedule, fetches)

    def _fetches(self, fetches: Any) -> tuple[Any, list[Element]]:
        """The fetches with names resolved, and a flat list of the tensors and nodes to run."""
        if fetches is None:
            return list(self.graph.outputs), [*self.graph.outputs, *self.graph.targets]
        fetches = map_nested(self._fetch, fetches)
        return fetches, leaves(fetches)

    def _fetch(self, key: Any) -> Any:
        if isinstance(key, str) and key in self.graph.output_aliases:
            return self.graph.output_aliases[key]
        element = self.backend.resolve(key)
        if isinstance(key, str) and isinstance(element, Node) and len(element.outputs) == 1:
            return element.outputs[0]
        return element

    def close(self) -> None:
        self._closed = True


def _plan(backend: Backend, targets: Sequence[Element], fed: Collection[Tensor]) -> Schedule:
    closure = Closure(backend.graph, targets, fed)
    backend.check_steppable(closure)
    return Schedule(closure)


def value_for(backend: Backend, verb: str, value: Any, tensor: Tensor, like: Value = None) -> Value:
    """Convert a user's value for `tensor`. `verb` is for the error, as in "Cannot feed x"."""
    try:
        if not tensor.feedable:
            raise StepperError("it takes no value from outside")
        return backend.from_numpy(value, tensor, like)
    except (StepperError, UnicodeError) as error:
        raise StepperError(f"Cannot {verb} {tensor.name}: {error}.") from error
