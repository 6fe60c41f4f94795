"""Runs an unmodified script, and hands its calls to a function."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import wrapt

from stepper.engine.host import OnCall, PendingCall, SessionHost, replaced
from stepper.engine.run import Run
from stepper.errors import BadCallError, StepperError
from stepper.graph import Node
from stepper.importers import FRAMEWORKS, Framework
from stepper.sources import belongs_to
from stepper.values.files import protect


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
    protect(path, "the script that is running")
    calls = _Calls(on_call)
    main = types.ModuleType("__main__")
    main.__file__ = str(path.absolute())
    with ExitStack() as undo:
        undo.enter_context(_watching(calls, module_class))
        undo.enter_context(replaced(sys, "argv", [str(path), *arguments]))
        undo.enter_context(replaced(sys, "path", [str(path.resolve().parent), *sys.path[1:]]))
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
    own.stack[:] = [line for line in own.stack if not belongs_to(line.filename, "stepper")]
    # stepper's own messages already say what caused them.
    is_ours = isinstance(error, StepperError) or isinstance(error.__context__, StepperError)
    return "".join(own.format(chain=not is_ours))


class _Calls:
    def __init__(self, on_call: OnCall) -> None:
        self._on_call = on_call
        self.count = 0
        #: Why stepper could not open a call. That is no fault of the script's.
        self.refusal: StepperError | None = None

    def __call__(self, pending: PendingCall) -> Any:
        if pending.natively is not None:
            pending.start = self._noting_refusal(pending.start)
        if not self.count and pending.takes_results and _only_initializes(pending):
            return pending.unwatched()
        self.count += 1
        return self._on_call(pending)

    def _noting_refusal(self, start: Callable[..., Run]) -> Callable[..., Run]:
        def noted(**how: Any) -> Run:
            try:
                return start(**how)
            except StepperError as error:
                self.refusal = error
                raise

        return noted


def _only_initializes(pending: PendingCall) -> bool:
    try:
        run = pending.start()
    except BadCallError:
        return False
    closure, start = run.closure, run.root.journal.start
    if not all(isinstance(target, Node) for target in closure.targets):
        return False
    if closure.updated_variables:
        return all(start[state] is None for state in closure.updated_variables)
    return not closure.effects and not any(node.outputs for node in closure.order)


@contextmanager
def _watching(on_call: OnCall, module_class: str | None) -> Iterator[None]:
    """Take over each framework's calls, now or when the script imports it."""
    waiting = set(FRAMEWORKS)

    def watch(framework: Framework, module: object) -> None:
        # wrapt cannot take a hook back, so one may fire after the script has ended.
        if framework in waiting:
            undo.enter_context(framework.host.watching(on_call, module_class))

    with ExitStack() as undo:
        undo.callback(waiting.clear)
        undo.enter_context(SessionHost().watching(on_call, module_class))
        for framework in FRAMEWORKS:
            wrapt.register_post_import_hook(partial(watch, framework), framework.packages[0])
        yield
