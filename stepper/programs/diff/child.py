"""The process in which one of `diff`'s programs runs.

After each call it sends the checksums of the results to `diff`, and waits for a `Request`.
"""

from __future__ import annotations

import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.host import CallChecksums, HostOptions, ResultChecksums, Step, ValueOrigin
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.graph import Tensor
from stepper.internal_errors import InternalError
from stepper.programs.check_step import health
from stepper.programs.diff.file_changes import FileChangeReporter
from stepper.programs.diff.garbage import GraphCollector
from stepper.programs.diff.messages import RUNS_ON, CallMade, Outline, ProgramEnded, Request, Script
from stepper.programs.diff.signals import deferred
from stepper.programs.driver import Driver
from stepper.programs.early_interrupt import imports_are_done
from stepper.programs.scripts import Program
from stepper.programs.shared_state import WatchOptions
from stepper.programs.shutdown import Quit, Shutdown
from stepper.sharing.save import save_call
from stepper.text import counted
from stepper.values.arrays import arrays_in
from stepper.values.checksums import checksum


def serve(descriptor: int, for_files: int) -> None:
    """Run the script that comes through the first connection, until either of the two ends."""
    Shutdown.owns_process = True
    imports_are_done()
    os.set_inheritable(descriptor, False)
    os.set_inheritable(for_files, False)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), Connection(descriptor) as parent:
        script = parent.recv()
        with Program(script.path, script.arguments, WatchOptions(script.module_class)) as program:
            watch = partial(_end_with_parent, os.getppid(), program.shutdown)
            threading.Thread(target=watch, daemon=True).start()
            # A loader's workers share the second, and would else each leave their own if killed.
            folders = [program.shared.folder, Path(util.get_temp_dir())]
            parent.send(folders)
            parent.recv()
            FileChangeReporter(socket.socket(fileno=for_files), folders).install()
            try:
                end: ProgramEnded | InternalError = _Calls(script, program, parent).run()
            except InternalError as error:
                end = error
        parent.send(end)


def _end_with_parent(parent: int, shutdown: Shutdown) -> None:
    """Stop the program if `diff` is killed, without waiting for a call that may never come."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutdown.stop(1)


class _Calls:
    """Reports each of a program's steps to `diff`, from any number of threads."""

    def __init__(self, script: Script, program: Program, parent: Connection) -> None:
        self._script, self._program, self._parent = script, program, parent
        self._driver = Driver(self._take)
        self._dropped_reads = 0
        self._pending_calls = PendingCalls()
        self._collector = GraphCollector()
        self._turn = threading.Lock()

    def run(self) -> ProgramEnded:
        program = self._program
        options = HostOptions(checksums="ops" if self._script.is_repeated else "results")
        failure = program.run(self._on_step, options)
        end = ProgramEnded(unseen=program.shared.unseen)
        if isinstance(failure, SystemExit):
            end.failure = f"exits with {failure.code!r}"
        elif failure is not None:
            end.failure = f"fails with {failure}"
        if elsewhere := program.shared.calls:
            calls = counted(elsewhere, "call")
            end.unseen.append(
                f"{program.path} made {calls} in other processes, which diff cannot pair."
            )
        elif not self._driver.count and failure is None:
            end.unseen.append(program.why_no_call())
        return end

    def _on_step(self, step: Step) -> Any:
        # What a host takes for setting up is compared too: the programs may differ in nothing else.
        step.only_sets_up = False
        return step.unwatched() if self._runs_on() else self._driver(step)

    def _take(self, step: Step) -> Any:
        with self._driver.internal_calls():
            if step.number is None:
                return step.unwatched()
            return self._make(step) if step.status == "pending" else self._report(step)

    def _make(self, step: Step) -> Any:
        """Have the framework make a pending step, and report its real results."""
        try:
            run = step.open(keep=False, memory_limit=self._script.memory_limit)
        except Exception as refusal:
            # If the program is at fault, it now gets its own error.
            returned = step.unwatched()
            if not isinstance(refusal, StepperError):
                raise
            self._program.shared.note_unseen(f"a call could not be compared. {refusal}")
            return returned
        returned = step.unwatched()
        with self._turn:
            results = step.real_results(returned)
            call_checksums = self._pending_calls.checksums_of(run, results)
            call = CallMade(step.number, call_checksums.summary())
            self._wait(call, lambda: run, call_checksums, partial(check_replay, run, results))
        return returned

    def _report(self, step: Step) -> None:
        """Report a step that has run already."""
        assert step.call_checksums is not None
        summary = replace(step.call_checksums.summary(), is_nonfinite=step.status == "nonfinite")
        with self._turn:
            if step.extent == "piece":
                self._dropped_reads += sum(summary.reads)
                return
            number = step.number if step.is_counted else None
            call = CallMade(number, summary, self._dropped_reads, step.labels())
            self._dropped_reads = 0
            start = partial(step.open, keep=False, memory_limit=self._script.memory_limit)
            self._wait(call, start, step.call_checksums)

    def _wait(
        self,
        call: CallMade,
        start: Callable[[], Run],
        call_checksums: CallChecksums,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        """Report a call, and answer questions about it until the program may go on."""
        answer: Any = call
        while (order := self._exchange(answer)) is not Request.GO_ON:
            try:
                if order is Request.OUTLINE:
                    self._collector.collect()
                    answer = Outline.of(start(), call_checksums)
                else:
                    before_saving()
                    answer = self._save(start())
            except StepperError as error:
                answer = StepperError(str(error))

    def _runs_on(self) -> bool:
        return (self._program.shared.folder / RUNS_ON).exists()

    def _exchange(self, message: object) -> Request:
        try:
            with deferred():
                self._parent.send(message)
                order: Request = self._parent.recv()
        except (EOFError, ConnectionError):
            if not self._runs_on():
                raise Quit from None
            return Request.GO_ON
        return order

    def _save(self, run: Run) -> Path:
        folder = self._program.shared.folder / "call"
        shutil.rmtree(folder, ignore_errors=True)
        save_call(run, folder)
        return folder


@dataclass
class _PendingChecksums:
    """The `CallChecksums` of a pending step, of which only the inputs and results are seen."""

    results: ResultChecksums
    #: The checksums of what earlier calls computed.
    carried: set[int]

    def summary(self) -> ResultChecksums:
        return self.results

    def checksums(self, run: Run) -> Mapping[Tensor, int]:
        return {}

    def origins(self, run: Run) -> Mapping[Tensor, ValueOrigin]:
        starts = {
            state.tensor: v
            for state, v in run.root.journal.start.items()
            if state.tensor is not None
        }
        return {
            tensor: ValueOrigin(is_carried=checksum(run.backend.to_numpy(value)) in self.carried)
            for tensor, value in {**starts, **run.context.feeds}.items()
        }


def check_replay(run: Run, results: Any) -> None:
    """Refuse a call whose replay would not stand for what the program got."""
    if run.closure.effects:
        raise StepperError(f"Its node {run.closure.effects[0].name} cannot run a second time.")
    stepped = run.trial(muted=True)
    stepped.advance()
    expected = [*arrays_in(stepped.results())]
    if compare(expected, [*arrays_in(results)], Tolerance.of(expected)).excess > 1:
        raise StepperError("Node by node it gives other results than the program's session did.")


class PendingCalls:
    """Remembers what one program's calls have computed, which later ones may be given."""

    def __init__(self) -> None:
        self._outputs: list[int] = []
        #: A functional step returns its new weights, which outlast any evaluation in between.
        self._last_trained: list[int] = []
        self._variables: dict[str, int] = {}

    def checksums_of(self, run: Run, results: Any) -> _PendingChecksums:
        """The checksums of a call that has just been made. `run` was opened before it was."""
        carried = {*self._outputs, *self._last_trained, *self._variables.values()}
        states = [*run.closure.updated_variables]
        values = [*map(run.backend.to_numpy, run.backend.read(states))] if states else []
        updates = {state.name: checksum(v) for state, v in zip(states, values, strict=True)}
        self._outputs = [*map(checksum, arrays_in(results))]
        self._variables |= updates
        is_training = bool(states) or run.closure.graph.training is not None
        if is_training:
            self._last_trained = self._outputs
        summary = ResultChecksums(
            self._outputs,
            sorted(updates.values()),
            is_training=is_training,
            is_nonfinite=health([results, values]) == "nan",
        )
        return _PendingChecksums(summary, carried)
