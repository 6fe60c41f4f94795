"""The process in which one program runs. It waits after each call, to be told what to do."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from stepper.engine.host import HostOptions, Step
from stepper.engine.run import Run
from stepper.engine.summary import Witness
from stepper.errors import StepperError
from stepper.internal_errors import InternalError
from stepper.programs.diffing.files import Announcer
from stepper.programs.diffing.garbage import Sweeper
from stepper.programs.diffing.messages import RUNS_ON, Call, End, Order, Script
from stepper.programs.diffing.outline import Outline
from stepper.programs.diffing.sessions import SessionCalls, check_replay
from stepper.programs.diffing.signals import deferred
from stepper.programs.driver import Driver
from stepper.programs.early_interrupt import imports_are_done
from stepper.programs.ending import Ending, Quit
from stepper.programs.ledger import Watch
from stepper.programs.scripts import Program
from stepper.saving.writing import save_call
from stepper.text import counted


def serve(descriptor: int, for_files: int) -> None:
    """Run the script that comes through the first connection, until either of the two ends."""
    Ending.owns_process = True
    imports_are_done()
    os.set_inheritable(descriptor, False)
    os.set_inheritable(for_files, False)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), Connection(descriptor) as parent:
        script, began = parent.recv()
        with Program(script.path, script.arguments, Watch(script.module_class)) as program:
            watch = partial(_end_with_parent, os.getppid(), program.ending)
            threading.Thread(target=watch, daemon=True).start()
            # A loader's workers share the second, and would else each leave their own if killed.
            parent.send([program.ledger.folder, Path(util.get_temp_dir())])
            parent.recv()
            Announcer(Connection(for_files), began, program.ledger.folder).install()
            try:
                end: End | InternalError = _Calls(script, program, parent).run()
            except InternalError as error:
                end = error
        parent.send(end)


def _end_with_parent(parent: int, ending: Ending) -> None:
    """A parent that is killed would else be missed only at the next call, which may never come."""
    while os.getppid() == parent:
        time.sleep(0.5)
    ending.stop(1)


class _Calls:
    """Reports each of a program's steps to `diff`, from any number of threads."""

    def __init__(self, script: Script, program: Program, parent: Connection) -> None:
        self._script, self._program, self._parent = script, program, parent
        self._driver = Driver(self._take)
        self._dropped_reads = 0
        self._sessions = SessionCalls()
        self._sweeper = Sweeper()
        self._turn = threading.Lock()

    def run(self) -> End:
        program = self._program
        options = HostOptions(checksums="ops" if self._script.is_repeated else "results")
        failure = program.run(self._on_step, options)
        end = End(unseen=program.ledger.unseen)
        if isinstance(failure, SystemExit):
            end.failure = f"exits with {failure.code!r}"
        elif failure is not None:
            end.failure = f"fails with {failure}"
        if elsewhere := program.ledger.calls:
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
            self._program.ledger.note_unseen(f"a call could not be compared. {refusal}")
            return returned
        returned = step.unwatched()
        with self._turn:
            results = step.real_results(returned)
            witness = self._sessions.checksums_of(run, results)
            call = Call(step.number, witness.summary())
            self._wait(call, lambda: run, witness, partial(check_replay, run, results))
        return returned

    def _report(self, step: Step) -> None:
        """Report a step that has run already."""
        assert step.witness is not None
        summary = replace(step.witness.summary(), is_spoiled=step.status == "nonfinite")
        with self._turn:
            if step.extent == "piece":
                self._dropped_reads += sum(summary.reads)
                return
            number = step.number if step.is_counted else None
            call = Call(number, summary, self._dropped_reads, step.labels())
            self._dropped_reads = 0
            start = partial(step.open, keep=False, memory_limit=self._script.memory_limit)
            self._wait(call, start, step.witness)

    def _wait(
        self,
        call: Call,
        start: Callable[[], Run],
        witness: Witness,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        """Report a call, and answer questions about it until the program may go on."""
        answer: Any = call
        while (order := self._exchange(answer)) is not Order.GO_ON:
            try:
                if order is Order.OUTLINE:
                    self._sweeper.sweep()
                    answer = Outline.of(start(), witness)
                else:
                    before_saving()
                    answer = self._save(start())
            except StepperError as error:
                answer = StepperError(str(error))

    def _runs_on(self) -> bool:
        return (self._program.ledger.folder / RUNS_ON).exists()

    def _exchange(self, message: object) -> Order:
        try:
            with deferred():
                self._parent.send(message)
                order: Order = self._parent.recv()
        except (EOFError, ConnectionError):
            if not self._runs_on():
                raise Quit from None
            return Order.GO_ON
        return order

    def _save(self, run: Run) -> Path:
        folder = self._program.ledger.folder / "call"
        shutil.rmtree(folder, ignore_errors=True)
        save_call(run, folder)
        return folder
