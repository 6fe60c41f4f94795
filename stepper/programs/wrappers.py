"""Sessions that stand in for a program's own, and debug or record its calls."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from stepper.analysis.filters import TensorFilter
from stepper.engine.host import SessionHost
from stepper.engine.session import BaseSession
from stepper.errors import StepperError, import_extra
from stepper.importers import framework_of
from stepper.programs.debugger import Debugger
from stepper.programs.monitored_session import MonitoredSession, SessionRunHook


class _Wrapper(BaseSession):
    def __init__(self, sess: Any, debugger: Debugger) -> None:
        framework = framework_of(sess)
        host = SessionHost() if framework is None else framework.host
        is_session = isinstance(sess, BaseSession) or (framework and hasattr(sess, "run"))
        if not (is_session and isinstance(host, SessionHost)):
            raise TypeError(f"Expected a session to wrap, not a {type(sess).__name__}.")
        host.check_wrappable(sess)
        self.wrapped = sess
        self._host = host
        self._debugger = debugger
        #: What ended its `with` block. A monitored session takes the end of its data for no error.
        self._error: BaseException | None = None
        self._swallows_error = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # TensorFlow's Saver, for one, insists on an instance of its own session.
        sess = vars(self).get("wrapped")
        return type(sess) if framework_of(sess) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        """A function that runs `fetches` under the debugger, with a value for each of `feed_list`.

        It takes `options=`, whatever `accept_options` says.

        >>> x = st.placeholder(st.int32)
        >>> double = st.LocalCLIDebugWrapperSession(sess).make_callable(x * 2, [x])
        >>> print(double(21))  # At the prompt: run
        Run #1: start
        ...
        42
        """
        return super().make_callable(fetches, feed_list)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped session's `run` with these `args` and `kwargs`, under the debugger.

        >>> print(st.LocalCLIDebugWrapperSession(sess).run(st.add(1, 2)))  # At the prompt: run
        Run #1: start
        ...
        3
        """
        if isinstance(self.wrapped, BaseSession):
            # They tune TensorFlow's runtime, and a native session has nothing to tune.
            kwargs.pop("options", None)
        if isinstance(self.wrapped, MonitoredSession):
            return self.wrapped.run_by(self._run, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.run_wrapped(self.wrapped, self._debugger.call, *args, **kwargs)

    def should_stop(self) -> bool:
        """Whether the wrapped session, which must be a monitored one, has been asked to stop.

        >>> st.LocalCLIDebugWrapperSession(st.train.MonitoredSession()).should_stop()
        False
        """
        if not hasattr(self.wrapped, "should_stop"):
            raise StepperError(
                f"The wrapped session {self.wrapped!r} does not have a method called 'should_stop'."
            )
        return bool(self.wrapped.should_stop())

    @contextmanager
    def as_default(self) -> Iterator[Self]:
        with self._host.as_default(self), super().as_default():
            yield self

    def graph_as_default(self) -> AbstractContextManager[Any]:
        graph = getattr(self.wrapped, "graph", None)
        return getattr(graph, "as_default", nullcontext)()

    def close(self) -> None:
        self._debugger.close()
        self._swallows_error = self._host.close_wrapped(self.wrapped, self._error)

    def __exit__(self, *exception: Any) -> Any:
        self._error = exception[1]
        super().__exit__(*exception)
        return self._swallows_error and self._error is not None


class LocalCLIDebugWrapperSession(_Wrapper):
    """Wraps a session, and opens the prompt when the program calls `run`.

    Args:
        sess: stepper's, TensorFlow's or ONNX Runtime's session.
        dump_root: A new or empty folder for the values that exceed the memory limit.
        ui_type: "curses" for the full prompt, or "readline" for a plain one.
        config_file_path: A JSON file in which the prompt keeps its settings.

    >>> sess = st.LocalCLIDebugWrapperSession(sess)
    >>> print(sess.run(st.add(1, 2)))  # At the prompt: run
    Run #1: start
    ...
    3
    """

    def __init__(
        self,
        sess: Any,
        dump_root: str | os.PathLike[str] | None = None,
        ui_type: str = "curses",
        config_file_path: str | os.PathLike[str] | None = None,
    ) -> None:
        if ui_type not in ("curses", "readline"):
            raise StepperError(f"Invalid ui_type: {ui_type!r}. It is 'curses' or 'readline'.")
        root = Path(dump_root).expanduser().absolute() if dump_root else None
        if root is not None and root.is_file():
            raise StepperError(f"dump_root path points to a file: {root}")
        if root is not None and root.is_dir() and any(root.iterdir()):
            raise StepperError(f"dump_root path points to a non-empty directory: {root}")
        debugger = Debugger(
            at_end_of_input="detach",
            fancy=ui_type == "curses",
            config_file_path=config_file_path,
            dump_root=str(root) if root else None,
        )
        super().__init__(sess, debugger)
        self._made = [] if root is None else [p for p in (root, *root.parents) if not p.exists()]
        if root is not None:
            root.mkdir(parents=True, exist_ok=True)

    def add_tensor_filter(self, name: str, fn: TensorFilter) -> None:
        """Register `fn` as the filter called `name`, for `run -f` and `list_tensors -f`.

        `fn(datum, tensor)` gets a tensor's names and op, and its value. It returns true to pick it.

        >>> sess = st.LocalCLIDebugWrapperSession(sess)
        >>> sess.add_tensor_filter("negative", lambda datum, tensor: (tensor < 0).any())
        >>> result = sess.run(st.negative(2, name="y"))  # At the prompt: run -f negative
        Run #1: start
        ...
        1 tensor passed the filter negative:
          y:0  Neg
        ...
        """
        self._debugger.filters.add(name, fn)

    def close(self) -> None:
        super().close()
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()


class LocalCLIDebugHook(SessionRunHook):
    """A hook that opens the prompt when the program calls a `MonitoredSession`'s `run`.

    `ui_type`, `dump_root` and `config_file_path` are those of `LocalCLIDebugWrapperSession`.

    >>> with st.train.MonitoredSession(hooks=[st.LocalCLIDebugHook()]) as sess:
    ...     print(sess.run(st.add(1, 2)))  # At the prompt: run
    Run #1: start
    ...
    3
    """

    def __init__(
        self,
        ui_type: str = "curses",
        dump_root: str | os.PathLike[str] | None = None,
        config_file_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = dump_root, ui_type, config_file_path
        self._filters: dict[str, TensorFilter] = {}
        self._wrapper: LocalCLIDebugWrapperSession | None = None

    def add_tensor_filter(self, name: str, fn: TensorFilter) -> None:
        """Register `fn`, a function of a datum and a value, as the tensor filter called `name`.

        >>> hook = st.LocalCLIDebugHook()
        >>> hook.add_tensor_filter("negative", lambda datum, tensor: (tensor < 0).any())
        >>> with st.train.MonitoredSession(hooks=[hook]) as sess:
        ...     result = sess.run(st.negative(2, name="y"))  # At the prompt: run -f negative
        Run #1: start
        ...
        1 tensor passed the filter negative:
          y:0  Neg
        ...
        """
        self._filters[name] = fn
        if self._wrapper is not None:
            self._wrapper.add_tensor_filter(name, fn)

    def wrap(self, session: Any) -> LocalCLIDebugWrapperSession:
        self._wrapper = LocalCLIDebugWrapperSession(session, *self._options)
        for name, fn in self._filters.items():
            self._wrapper.add_tensor_filter(name, fn)
        return self._wrapper


class TensorBoardDebugWrapperSession(_Wrapper):
    """Wraps `sess`, and writes each call to `logdir` for TensorBoard's Debugger V2 dashboard.

    It never opens the prompt, and it needs TensorFlow.

    >>> import tensorflow
    >>> with st.TensorBoardDebugWrapperSession(sess, "logs") as sess:
    ...     print(sess.run(st.add(1, 2)))
    To see the runs, start TensorBoard and choose Debugger V2 from its menu:
      tensorboard --logdir ...logs...
    3
    """

    def __init__(self, sess: Any, logdir: str | os.PathLike[str]) -> None:
        super().__init__(sess, Debugger())
        self._debugger.next_stop = None
        record_for_tensorboard(self._debugger, logdir)


def record_for_tensorboard(debugger: Debugger, logdir: str | os.PathLike[str]) -> None:
    writer = import_extra("stepper.importers.tensorflow.tensorboard", "tensorflow")
    debugger.board = board = writer.TensorBoardWriter(logdir)
    print("To see the runs, start TensorBoard and choose Debugger V2 from its menu:")
    print(f"  tensorboard --logdir {shlex.quote(str(board.logdir))}")
