"""Runs an unmodified script as Python would, and hands its calls to a function."""

from __future__ import annotations

import os
import select
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.internal_errors import InternalError, describe, forward, guard
from stepper.patches import replaced
from stepper.programs.children import child_handler, fail_in_child
from stepper.programs.debugger import Debugger
from stepper.programs.hosts import watching
from stepper.programs.pending_writes import tell
from stepper.programs.processes import watching_children
from stepper.programs.shared_state import ScratchFolder, SharedState, WatchOptions
from stepper.programs.shutdown import Quit, Shutdown, exit_at_once
from stepper.sources import belongs_to
from stepper.text import counted, printable
from stepper.values.files import protect


class ScriptError(Exception):
    """The script raised. Its traceback has been printed, and the message is its last line."""


class Program:
    """One run of a script, with its threads and processes. Use it in a `with` block."""

    def __init__(self, path: Path, arguments: Sequence[str], watch: WatchOptions) -> None:
        self.path = path
        self._scratch = ScratchFolder()
        self.shared = SharedState.create(self._scratch.path, watch)
        self.shutdown = Shutdown(self.shared)
        self._arguments = arguments
        self._internal_error: str | None = None
        self._telling = threading.Lock()
        # The script may send its own elsewhere.
        self._stderr = sys.stderr

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.shutdown.close()
        finally:
            self._scratch.remove()

    def run(
        self, on_step: OnStep, options: HostOptions, poll: Callable[[], None] = lambda: None
    ) -> BaseException | None:
        """Run to the end, or until `shutdown` stops it. Returns what the script failed with, if so.

        That is a `ScriptError`, or a `SystemExit` with a status. If stepper fails, this raises
        `InternalError`. Another thread calls `poll` now and then, to read the shared state.
        """
        path, shared = self.path, self.shared
        try:
            source = path.read_bytes()
        except OSError as error:
            raise StepperError(f"Cannot read {path}: {error.strerror}.") from error
        protect(path, "the script that is running")
        main = types.ModuleType("__main__")
        main.__file__ = str(path.absolute())
        handle, in_fork = partial(self._handle, on_step), partial(child_handler, shared, options)
        options.module_class, options.tell = shared.options.module_class, tell
        with ExitStack() as undo:
            undo.enter_context(self._polling(poll))
            finish = undo.enter_context(watching(handle, options, in_fork, self._fail))
            undo.enter_context(watching_children(shared))
            undo.enter_context(replaced(sys, "argv", [str(path), *self._arguments]))
            undo.enter_context(replaced(sys, "path", [str(path.resolve().parent), *sys.path[1:]]))
            undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = main
            self.shutdown.begin()
            try:
                failure = self._execute(source, main, finish)
                self.shutdown.finish()
            except (KeyboardInterrupt, BrokenPipeError) as error:
                failure = error
                if os.getpid() == shared.main_pid:
                    self.shutdown.break_off(130 if isinstance(error, KeyboardInterrupt) else 141)
                    raise
            if os.getpid() != shared.main_pid:
                # A fork that ran to the script's end has no verdict of its own to give.
                exit_at_once(_exit_status(failure))
        self.raise_internal_error()
        return failure

    def raise_internal_error(self) -> None:
        """Raise `InternalError` if stepper has failed in any of the program's processes."""
        self._take_internal_error()
        if self._internal_error is not None:
            raise InternalError(self._internal_error)

    def why_no_call(self) -> str:
        """What to tell the user of a script that made no call."""
        if (module_class := self.shared.options.module_class) is not None:
            return f"{self.path} ended without calling a module of the class {module_class}."
        return (
            f"{self.path} never ran a graph that can be stepped: it ran no PyTorch op, "
            "and no tf.function or Session.run did more than initialize variables. "
            "Put @tf.function on a function of eager TensorFlow ops."
        )

    def _handle(self, on_step: OnStep, step: Step) -> Any:
        if self.shutdown.status is None:
            try:
                return on_step(step)
            except Quit as quit:
                if self.shutdown.has_told_this_thread():
                    raise
                self.shutdown.stop(quit.status)
        elif self.shutdown.is_cleaning_up() or step.extent == "piece":
            return step.unwatched()
        raise self.shutdown.quit()

    @contextmanager
    def _polling(self, poll: Callable[[], None]) -> Iterator[None]:
        """Look out for what the program's other processes write to the shared state."""
        done = threading.Event()

        def listen() -> None:
            while not done.wait(0.1):
                with guard:
                    poll()
                self._take_internal_error()

        threading.Thread(target=listen, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _fail(self, error: Exception) -> NoReturn:
        if os.getpid() != self.shared.main_pid:
            fail_in_child(self.shared, error)
        self.shared.note_internal_error(describe(error))
        self._take_internal_error()
        raise self.shutdown.quit()

    def _take_internal_error(self) -> None:
        with self._telling:
            if self._internal_error is None and (text := self.shared.internal_error) is not None:
                self._internal_error = text
                with suppress(OSError):
                    print(f"ERROR: {text}", file=self._stderr, flush=True)
                self.shutdown.stop(2)
                # Whatever the program was being ended for
                self.shutdown.status = 2

    def _execute(
        self, source: bytes, main: types.ModuleType, finish: Callable[[BaseException | None], None]
    ) -> BaseException | None:
        try:
            with self.shutdown.interruptible():
                try:
                    exec(compile(source, str(self.path), "exec", dont_inherit=True), vars(main))
                except (Exception, SystemExit) as error:
                    if self.shutdown.status is None:
                        finish(error if getattr(error, "code", True) else None)
                    raise
                finish(None)
        except SystemExit as end:
            return end if end.code else None
        except Exception as error:
            if self.shutdown.status is not None:
                return error
            if isinstance(error, BrokenPipeError) and _has_no_reader():
                raise
            # Printed now, as Python does, since the program's threads may go on for long.
            text = printable(_own_traceback(error))
            sys.stderr.write(text)
            # A message of several lines, as Keras's are, begins with what matters.
            said = (part for part in traceback.format_exception_only(error) if part[:1] != " ")
            return ScriptError(printable(next(said)).strip().splitlines()[0])
        return None


def run_script(
    path: Path, arguments: Sequence[str], debugger: Debugger, watch: WatchOptions
) -> None:
    """Run a script for the prompt, which gets the calls of the main process."""

    def on_step(step: Step) -> Any:
        if step.status == "pending":
            step.open = partial(_open, step.open, step.natively)
        return debugger.call(step)

    debugger.driver.first_call = watch.first_call
    with Program(path, arguments, replace(watch, has_prompt=True)) as program:
        options = HostOptions(skips_next=debugger.skips_next, is_stepped=True, stops_at_errors=True)
        failure, elsewhere = program.run(on_step, options), program.shared.calls
    if program.shutdown.status is not None:
        raise Quit(program.shutdown.status)
    if failure is not None:
        raise failure
    if elsewhere:
        note = (
            f"{path} made {counted(elsewhere, 'call')} in other processes, where the prompt does "
            "not open. `stepper check` checks those too."
        )
        if not debugger.driver.count:
            raise StepperError(note)
        print(printable(f"Note: {note}"), file=sys.stderr)
    elif not debugger.driver.count:
        raise StepperError(program.why_no_call())


def _open(open: Callable[..., Run], natively: Callable[[], Any] | None, /, **how: Any) -> Run:
    """Open a step. If it is the program's arguments that are wrong, it gets its own error."""
    try:
        return open(**how)
    except Exception as error:
        if natively is not None and not isinstance(error, StepperError):
            forward(natively)
        raise


def _own_traceback(error: Exception) -> str:
    own = traceback.TracebackException.from_exception(error)
    own.stack[:] = [line for line in own.stack if not belongs_to(line.filename, "stepper")]
    # stepper's own messages already say what caused them.
    is_ours = isinstance(error, StepperError) or isinstance(error.__context__, StepperError)
    return "".join(own.format(chain=not is_ours))


def _exit_status(failure: BaseException | None) -> int:
    if isinstance(failure, SystemExit) and isinstance(failure.code, int):
        return failure.code
    return int(failure is not None)


def _has_no_reader() -> bool:
    """Whether standard output or error is a closed pipe, as opposed to one of the script's own."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLERR)
    return bool(poll.poll(0))
