"""Runs a whole ONNX model, or a cut of it, with a runtime's optimisations.

onnxruntime and OpenVINO run in a child process, so that a crash of theirs does not end stepper. A
user's function has to run in this one, and so do custom ops, which may be written in Python.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from onnx import ModelProto
from onnxruntime import GraphOptimizationLevel

from stepper.errors import RunnerCrashError, RunnerError, StepperError, import_extra
from stepper.graph import Value
from stepper.importers.onnx.runtime import Runtime, plain_reason, runner_of
from stepper.text import counted
from stepper.values.arrays import map_nested

#: The session of the latest model, for its next feed.
_kept: dict[Hashable, Any] = {}
T = TypeVar("T")
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IDLE_SECONDS = 5


def run_optimised(
    runtime: Runtime,
    source: Callable[[], bytes | str],
    feeds: Mapping[str, Value],
    level: GraphOptimizationLevel,
    key: Hashable | None,
) -> Sequence[Value]:
    """A whole model's outputs from onnxruntime. With a `key`, its session may be used again."""
    if (outputs := _do(runtime, partial(_run_kept, key, feeds))) is not None:
        return outputs
    open_session = partial(_open, runtime, source(), int(level), key)
    return _do(runtime, partial(run_session, open_session, feeds, "the whole model"))


def run_optimised_cut(runtime: Runtime, path: Path, feeds: Mapping[str, Value]) -> Sequence[Value]:
    """The outputs from onnxruntime of the file at `path`, which holds some of a model's nodes."""
    open_session = partial(_open, runtime, str(path), int(GraphOptimizationLevel.ORT_ENABLE_ALL))
    return _do(runtime, partial(run_session, open_session, feeds, "a cut"))


def run_session(
    open_session: Callable[[], Any], feeds: Mapping[str, Value], what: str
) -> Sequence[Value]:
    """A session's outputs, in this process."""
    try:
        return runner_of(open_session())(feeds)
    except Exception as error:
        raise StepperError(f"onnxruntime cannot run {what}: {plain_reason(error)}") from error


def _do(runtime: Runtime, work: Callable[[], T]) -> T:
    return work() if runtime.libraries else in_child("onnxruntime", work)


def _run_kept(key: Hashable | None, feeds: Mapping[str, Value]) -> Sequence[Value] | None:
    return run_session(lambda: _kept[key], feeds, "the whole model") if key in _kept else None


def _open(runtime: Runtime, model: bytes | str, level: int, key: Hashable | None = None) -> Any:
    _kept.clear()
    options = runtime.options()
    options.graph_optimization_level = GraphOptimizationLevel(level)
    session = runtime.open(model, options)
    if key is not None:
        _kept[key] = session
    return session


@dataclass
class OtherRuntime:
    """A function from a model and its feeds to its outputs, and what a report calls it."""

    name: str
    function: Callable[[ModelProto, dict[str, Value]], Any]

    @classmethod
    def of(cls, runner: Any) -> OtherRuntime:
        """The runtime of this name, or the user's own function."""
        if callable(runner):
            return cls("the runner", partial(_call, "the runner", runner))
        if str(runner).lower() != "openvino":
            raise StepperError(f'A runner is a function or "openvino", not {runner!r:.60}.')
        in_child("OpenVINO", _check_openvino)
        run = partial(_call, "OpenVINO", _run_in_openvino)
        return cls("OpenVINO", lambda *given: in_child("OpenVINO", partial(run, *given)))

    def run(self, model: ModelProto, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """A model's outputs. The function gets copies, and may go on using what it returns."""
        names = [output.name for output in model.graph.output]
        results = self.function(model, {name: _copied(v) for name, v in feeds.items()})
        if not isinstance(results, list | tuple) or len(results) != len(names):
            is_list = isinstance(results, list | tuple)
            given = f"a list of {len(results)}" if is_list else f"a {type(results).__name__}"
            wanted = f"a list of the model's {counted(len(names), 'output')}"
            raise StepperError(f"The runner must return {wanted}, not {given}.")
        return [*map(_copied, results)]


def _call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise RunnerError(name, " ".join(f"{type(error).__name__}: {error}".split())) from error


def _copied(value: Value) -> Value:
    return map_nested(lambda leaf: leaf if np.isscalar(leaf) else np.array(leaf), value)


def _import_openvino() -> ModuleType:
    # Importing it would report to its makers over the network, if it found their package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_extra("openvino", "openvino")


def _check_openvino() -> None:
    _import_openvino()


def _run_in_openvino(model: ModelProto, feeds: dict[str, Value]) -> list[Value]:
    core = _import_openvino().Core()
    # By default it computes a float32 model in 16 bits, on processors that have them.
    options = {"EXECUTION_MODE_HINT": "ACCURACY"}
    compiled = core.compile_model(core.read_model(model.SerializeToString(), b""), "CPU", options)
    # It leaves out the inputs that nothing needs, and may give a tensor several names.
    used = {port: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}
    # onnxruntime's int64 is numpy's `longlong`, which OpenVINO knows only by its other name.
    used = {port: a.view(a.dtype.name) if a.dtype.kind in "iu" else a for port, a in used.items()}
    return [*compiled(used).to_tuple()]


# The child process


class _Child:
    """The child process. It starts when needed, serves every model, and ends when it is idle."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer = threading.Timer(_IDLE_SECONDS, self.end)

    def call(self, runtime: str, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        request = pickle.dumps(work, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            self._timer.cancel()
            # Not multiprocessing, which would run the user's script again. Ctrl-C is for this one.
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            try:
                process.stdin.write(request)
                process.stdin.flush()
                reply: tuple[Any, Exception | None] = pickle.load(process.stdout)
            except BaseException as error:
                has_ended = isinstance(error, EOFError | OSError | pickle.UnpicklingError)
                status = process.wait() if has_ended else None
                self.end()
                if status is None:
                    raise
                raise _why_it_ended(runtime, status) from None
            self._timer = threading.Timer(_IDLE_SECONDS, self.end)
            self._timer.daemon = True
            self._timer.start()
            return reply

    def end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process is not None:
                with suppress(OSError), process:
                    process.kill()


#: By the id of the process that it serves, since a fork must not share it.
_children: dict[int, _Child] = {}


def in_child(runtime: str, work: Callable[[], T]) -> T:
    """Call `work` in the child process. It, its result and its errors must survive pickle."""
    result: T
    result, error = _children.setdefault(os.getpid(), _Child()).call(runtime, work)
    if error is not None:
        raise error
    return result


@atexit.register
def _end_child() -> None:
    if child := _children.get(os.getpid()):
        child.end()


def _why_it_ended(runtime: str, status: int) -> StepperError:
    if 0 <= status < 256:
        return StepperError(f"The process for {runtime} ended with the status {status}.")
    if status > 0:
        return RunnerCrashError(runtime, f"it crashes its process with the status {status:#x}")
    name = signal.Signals(-status).name
    if name in ("SIGKILL", "SIGTERM"):
        return StepperError(f"The process for {runtime} was killed. Did it run out of memory?")
    return RunnerCrashError(runtime, f"it crashes its process with {name}")


def serve() -> None:
    """The other process: does each piece of work that it is sent, until no more can come."""
    replies = os.fdopen(os.dup(1), "wb")
    # What a runtime prints must not get among the replies.
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        # A search may crash it dozens of times.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                reply: tuple[Any, Exception | None] = work(), None
            except StepperError as error:
                reply = None, error
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
