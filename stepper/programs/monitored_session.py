"""MonitoredSession and its hooks, as in TensorFlow 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepper.build.graphs import Session
from stepper.build.variables import global_variables_initializer
from stepper.engine.session import BaseSession, RunMetadata
from stepper.errors import StepperError


class SessionRunArgs(NamedTuple):
    """The `fetches` and `feed_dict` of a call, or those that a hook adds to it.

    `options` is there for TensorFlow's hooks, and is ignored.

    >>> x = st.placeholder(st.int32)
    >>> class Feed(st.train.SessionRunHook):
    ...     def before_run(self, run_context):
    ...         return st.train.SessionRunArgs(None, feed_dict={x: 21})
    >>> print(st.train.MonitoredSession(hooks=[Feed()]).run(x * 2))
    42
    """

    fetches: Any
    feed_dict: Mapping[Any, Any] | None = None
    options: Any = None


class SessionRunValues(NamedTuple):
    """What a hook gets after a call: the `results` of its own fetches, and any `run_metadata`.

    `options` is there for TensorFlow's hooks, and is always None.

    >>> class Show(st.train.SessionRunHook):
    ...     def before_run(self, run_context):
    ...         return st.train.SessionRunArgs({"sum": st.add([1], [2])})
    ...     def after_run(self, run_context, run_values):
    ...         print(run_values.results)
    >>> st.train.MonitoredSession(hooks=[Show()]).run(st.no_op())
    {'sum': array([3], dtype=int32)}
    """

    results: Any
    options: Any = None
    run_metadata: RunMetadata | None = None


@dataclass
class SessionRunContext:
    """What a hook is told of a call: the caller's `original_args`, and the `session` that runs it.

    `stop_requested` says whether a hook has called `request_stop`.

    >>> class Show(st.train.SessionRunHook):
    ...     def before_run(self, run_context):
    ...         print(run_context.original_args.fetches.name)
    >>> st.train.MonitoredSession(hooks=[Show()]).run(st.no_op("train"))
    train
    """

    original_args: SessionRunArgs
    session: Session
    stop_requested: bool = False

    def request_stop(self) -> None:
        """Make the session's `should_stop` return true after this call.

        >>> class Stop(st.train.SessionRunHook):
        ...     def after_run(self, run_context, run_values):
        ...         run_context.request_stop()
        >>> sess = st.train.MonitoredSession(hooks=[Stop()])
        >>> sess.run(st.no_op())
        >>> sess.should_stop()
        True
        """
        self.stop_requested = True


class SessionRunHook:
    """Code that a `MonitoredSession` calls around each run. Override the methods that you need.

    >>> class Announce(st.train.SessionRunHook):
    ...     def before_run(self, run_context):
    ...         print("running")
    >>> st.train.MonitoredSession(hooks=[Announce()]).run(st.no_op())
    running
    """

    def begin(self) -> None:
        """Called before the session is made, so that variables created here are initialized too.

        >>> class Count(st.train.SessionRunHook):
        ...     def begin(self):
        ...         st.Variable(0, name="count")
        >>> print(st.train.MonitoredSession(hooks=[Count()]).run("count"))
        0
        """

    def after_create_session(self, session: Session, coord: None) -> None:
        """Called with the `session` once its variables are initialized. `coord` is always None.

        >>> w = st.Variable(0)
        >>> class Restore(st.train.SessionRunHook):
        ...     def after_create_session(self, session, coord):
        ...         session.run(w.assign(7))
        >>> print(st.train.MonitoredSession(hooks=[Restore()]).run(w))
        7
        """

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before the run that `run_context` describes. Returns any fetches and feeds to add.

        >>> count = st.Variable(0)
        >>> class Count(st.train.SessionRunHook):
        ...     def before_run(self, run_context):
        ...         return st.train.SessionRunArgs(count.assign_add(1))
        >>> sess = st.train.MonitoredSession(hooks=[Count()])
        >>> print(sess.run(count), sess.run(count))
        0 1
        """
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Called after the run in `run_context`. `run_values` has what `before_run` asked for.

        >>> class Log(st.train.SessionRunHook):
        ...     def before_run(self, run_context):
        ...         return st.train.SessionRunArgs("loss")
        ...     def after_run(self, run_context, run_values):
        ...         print("loss:", run_values.results)
        >>> loss = st.square(3.0, name="loss")
        >>> st.train.MonitoredSession(hooks=[Log()]).run(st.no_op())
        loss: 9.0
        """

    def end(self, session: Session) -> None:
        """Called with the `session` just before it closes.

        >>> w = st.Variable(7)
        >>> class Save(st.train.SessionRunHook):
        ...     def end(self, session):
        ...         print("w:", session.run(w))
        >>> st.train.MonitoredSession(hooks=[Save()]).close()
        w: 7
        """

    def wrap(self, session: Any) -> Any:
        """The session to make the calls with: `session` itself, or a wrapper around it."""
        return session


class MonitoredSession(BaseSession):
    """A session that starts with its variables initialized, and calls `hooks` around each run.

    With a `session_creator`, it uses the session that `session_creator.create_session()` returns.

    >>> w = st.Variable(7)
    >>> with st.train.MonitoredSession() as sess:
    ...     print(sess.run(w))
    7
    """

    def __init__(
        self, session_creator: Any = None, hooks: Iterable[SessionRunHook] | None = None
    ) -> None:
        self._hooks = list(hooks or ())
        for hook in self._hooks:
            hook.begin()
        self.wrapped: Session
        if session_creator is None:
            self.wrapped = Session()
            self.wrapped.run(global_variables_initializer())
        else:
            self.wrapped = session_creator.create_session()
        self.graph, self.start = self.wrapped.graph, self.wrapped.start
        self._runner = self.wrapped
        for hook in self._hooks:
            hook.after_create_session(self.wrapped, None)
            self._runner = hook.wrap(self._runner)
        self._should_stop = self._closed = False

    def should_stop(self) -> bool:
        """Whether a hook has asked to stop, or the session is closed.

        >>> with st.train.MonitoredSession() as sess:
        ...     print(sess.should_stop())
        False
        >>> sess.should_stop()
        True
        """
        return self._should_stop or self._closed

    def run(
        self,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        return self.run_by(self._runner.run, fetches, feed_dict, run_metadata)

    def run_by(
        self,
        run: Callable[..., Any],
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """Call the hooks around `run`, which gets their fetches and feeds with the caller's."""
        context = SessionRunContext(SessionRunArgs(fetches, feed_dict), self.wrapped)
        feeds, extra = dict(feed_dict or {}), {}
        for number, hook in enumerate(self._hooks):
            asked = hook.before_run(context) or SessionRunArgs(None)
            if asked.fetches is not None:
                extra[number] = asked.fetches
            for key in feeds.keys() & (asked.feed_dict or {}).keys():
                raise StepperError(f"{getattr(key, 'name', key)} is fed twice: once by a hook.")
            feeds.update(asked.feed_dict or {})
        if extra:
            results, extra = run([fetches, extra], feeds, run_metadata=run_metadata)
        else:
            results = run(fetches, feeds, run_metadata=run_metadata)
        for number, hook in enumerate(self._hooks):
            hook.after_run(context, SessionRunValues(extra.get(number), None, run_metadata))
        self._should_stop |= context.stop_requested
        return results

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for hook in self._hooks:
                hook.end(self.wrapped)
            self._runner.close()

    def graph_as_default(self) -> AbstractContextManager[Any]:
        return self.wrapped.graph_as_default()
