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
    """Fetches and feeds: those of a call, or those that a hook adds to it."""

    fetches: Any
    feed_dict: Mapping[Any, Any] | None = None
    options: Any = None


class SessionRunValues(NamedTuple):
    results: Any
    options: Any = None
    run_metadata: RunMetadata | None = None


@dataclass
class SessionRunContext:
    original_args: SessionRunArgs
    session: Session
    stop_requested: bool = False

    def request_stop(self) -> None:
        self.stop_requested = True


class SessionRunHook:
    """Override the methods that you need."""

    def begin(self) -> None:
        """Called before the session is made, while the graph can still grow."""

    def after_create_session(self, session: Session, coord: None) -> None:
        """Called once the variables are initialized."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Returns fetches and feeds to add to the call, if any."""
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """`run_values.results` holds what `before_run` asked for."""

    def end(self, session: Session) -> None:
        """Called when the session closes."""

    def wrap(self, session: Any) -> Any:
        """What is to make the calls in the session's place."""
        return session


class MonitoredSession(BaseSession):
    """A session that starts with its variables initialized, and calls hooks around each run."""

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
