"""Runs an unmodified script, and hands its calls to a function."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeAlias

from stepper.errors import BadCallError, StepperError
from stepper.graph import Node
from stepper.importers import importer
from stepper.programs.hosts import Host, Request
from stepper.run import Run
from stepper.session import Session

OnCall: TypeAlias = Callable[[Request], Any]

#: The module and the class of each session whose `run` is taken over.
_SESSIONS = {
    "stepper.session": "Session",
    "onnxruntime.capi.onnxruntime_inference_collection": "InferenceSession",
    "tensorflow.python.client.session": "BaseSession",
}
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class ScriptError(Exception):
    """The script raised. The message is its own traceback."""


def run_script(
    path: Path, arguments: Sequence[str], on_call: OnCall, module_class: str | None = None
) -> None:
    """Run a script as Python would. With `module_class`, its calls are that PyTorch module's."""
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise StepperError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise ScriptError("".join(traceback.format_exception_only(error))) from error
    calls = _Calls(on_call)
    main = types.ModuleType("__main__")
    main.__file__ = str(path.absolute())
    with ExitStack() as undo:
        if module_class is None:
            undo.enter_context(_sessions_taken_over(calls.of_session))
        else:
            undo.enter_context(importer("torch").watch_module(module_class, calls.of_module))
        undo.enter_context(_replaced(sys, "argv", [str(path), *arguments]))
        undo.enter_context(_replaced(sys, "path", [str(path.resolve().parent), *sys.path[1:]]))
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        try:
            exec(code, vars(main))
        except SystemExit as end:
            if end.code or calls.count:
                raise
        except Exception as error:
            if error is calls.refusal:
                raise
            raise ScriptError(_own_traceback(error)) from error
    if not calls.count:
        raise StepperError(_why_no_call(path, module_class))


def _why_no_call(path: Path, module_class: str | None) -> str:
    if module_class is not None:
        return f"{path} ended without calling a module of the class {module_class}."
    if "torch" in sys.modules:
        return f"{path} never ran a graph. For PyTorch, name the module to stop at: --module CLASS"
    return f"{path} never ran a graph: no Session.run did more than initialize variables."


def _own_traceback(error: Exception) -> str:
    own = traceback.TracebackException.from_exception(error)
    own.stack[:] = [line for line in own.stack if not line.filename.startswith(_PACKAGE)]
    # stepper's own messages already say what caused them.
    is_ours = isinstance(error, StepperError) or isinstance(error.__context__, StepperError)
    return "".join(own.format(chain=not is_ours))


class _Calls:
    def __init__(self, on_call: OnCall) -> None:
        self._on_call = on_call
        self.count = 0
        #: Why stepper could not open a call. That is no fault of the script's.
        self.refusal: StepperError | None = None

    def of_session(self, run: Callable[..., Any], sess: Any, *args: Any, **kwargs: Any) -> Any:
        # Kept on the session, so that it lives just as long.
        if "_stepper_host" not in vars(sess):
            sess._stepper_host = Host(sess)
        request = sess._stepper_host.request(partial(run, sess), *args, **kwargs)
        if request.natively is not None:
            request.start = self._noting_refusal(request.start)
        if not self.count and _only_initializes(request):
            return run(sess, *args, **kwargs)
        self.count += 1
        return self._on_call(request)

    def of_module(self, open_runtime: Callable[[], Any]) -> None:
        self.count += 1
        start = self._noting_refusal(lambda **how: Session(runtime=open_runtime()).start(**how))
        self._on_call(Request.beside(start))

    def _noting_refusal(self, start: Callable[..., Run]) -> Callable[..., Run]:
        def noted(**how: Any) -> Run:
            try:
                return start(**how)
            except StepperError as error:
                self.refusal = error
                raise

        return noted


def _only_initializes(request: Request) -> bool:
    try:
        run = request.start()
    except BadCallError:
        return False
    closure, start = run.closure, run.root.journal.start
    if not all(isinstance(target, Node) for target in closure.targets):
        return False
    if closure.updated_variables:
        return all(start[state] is None for state in closure.updated_variables)
    return not closure.effects and not any(node.outputs for node in closure.order)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _sessions_taken_over(on_run: Callable[..., Any]) -> Iterator[None]:
    """Replaces each session's `run`, now or when the script imports it. Nothing is imported."""

    def take_over(module: types.ModuleType) -> None:
        owner = getattr(module, _SESSIONS[module.__name__])
        original = owner.run

        @wraps(original)
        def run(sess: Any, *args: Any, **kwargs: Any) -> Any:
            return on_run(original, sess, *args, **kwargs)

        undo.enter_context(_replaced(owner, "run", run))

    def load(execute: Callable[[types.ModuleType], None], module: types.ModuleType) -> None:
        execute(module)
        take_over(module)

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(
            self, name: str, path: Any, target: Any = None
        ) -> importlib.machinery.ModuleSpec | None:
            spec = (
                importlib.machinery.PathFinder.find_spec(name, path) if name in _SESSIONS else None
            )
            if spec is not None and spec.loader is not None:
                vars(spec.loader)["exec_module"] = partial(load, spec.loader.exec_module)
            return spec

    with ExitStack() as undo:
        for name in _SESSIONS.keys() & sys.modules.keys():
            take_over(sys.modules[name])
        finder = Finder()
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        yield
