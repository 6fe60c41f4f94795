"""Takes a program's calls one by one, and stops at the one that the user's last `run` asks for."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from stepper.analysis.filters import Filters
from stepper.analysis.report import Report
from stepper.analysis.training.history import Trend
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.host import Step
from stepper.engine.node_stepper import NodeStepper
from stepper.engine.run import Run
from stepper.errors import BadCallError, OpError, StepperError
from stepper.graph import FramePath, Node, Role, Tensor
from stepper.internal_errors import is_from_a_signal, raise_in_program
from stepper.programs.driver import Driver
from stepper.programs.interrupts import LongRun
from stepper.programs.shutdown import Quit as Quit
from stepper.prompt.calls import NextStop, StoppedCall
from stepper.prompt.render.progress import counting
from stepper.prompt.settings import Settings
from stepper.prompt.tracer import TensorTracer
from stepper.sharing.load import CHECKED

if TYPE_CHECKING:
    from stepper.importers.tensorflow.tensorboard import TensorBoardWriter
    from stepper.repl import Repl

#: Held while a call is being debugged. Other threads' calls, and the debugger's own, go by.
_busy = threading.Lock()


#: The tensors that have passed a filter, each with the pass that it was in.
Passing: TypeAlias = Sequence[tuple[FramePath, Tensor]]


class Debugger:
    """Lets each of a program's calls run through, or stops it and opens the prompt.

    `next_stop` says which. A call that runs through still stops for a filter, an error or Ctrl-C.
    """

    def __init__(
        self,
        commands: Iterable[str] = (),
        *,
        at_end_of_input: Literal["quit", "detach"] = "quit",
        reads_input: bool = True,
        announces: bool = True,
        fancy: bool = True,
        config_file_path: str | os.PathLike[str] | None = None,
        memory_limit: int | None = None,
        dump_root: str | None = None,
    ) -> None:
        self.filters = Filters()
        self.driver = Driver(self._take)
        #: The number of the call that is being debugged, or of the last that was.
        self.number = 0
        #: None once there is nobody at the prompt, so that no call stops.
        self.next_stop: NextStop | None = NextStop(at_start=True)
        self.board: TensorBoardWriter | None = None
        self.made_up: Sequence[str] = ()
        #: A finding to open the prompt at, in place of the call's start.
        self.finding: Report | None = None
        self._commands = commands
        self._at_end_of_input = at_end_of_input
        self._reads_input = reads_input
        self._announces = announces
        self._fancy = fancy
        self._settings = Settings(config_file_path)
        self._limits = {"memory_limit": memory_limit, "dump_root": dump_root}
        self._long_run = LongRun(lambda: self.number)

    @cached_property
    def repl(self) -> Repl:
        """The prompt, which is made only when it is needed, since cmd2 is slow to import."""
        from stepper.repl import Repl

        return Repl(
            self.filters,
            self._settings,
            self._commands,
            fancy=self._fancy,
            reads_input=self._reads_input,
        )

    @property
    def _tracer(self) -> TensorTracer | None:
        return self.repl.tracer if "repl" in vars(self) else None

    @property
    def failed(self) -> bool:
        """Whether a command failed with nobody there to see it, or one from -c was interrupted."""
        if "repl" not in vars(self):
            return False
        return self.repl.cut_short or (self.repl.failed and not self.repl.interactive)

    def close(self) -> None:
        """Finish the trace and the TensorBoard log, and give Ctrl-C back to the program."""
        self._long_run.end()
        if self._tracer is not None:
            self.repl.set_tracer(None)
        if self.board is not None:
            self.board.close()
            self.board = None

    def skips_next(self) -> bool:
        """Whether the next call is to go by with nothing looking at it."""
        next_stop = self.next_stop
        is_skipped = next_stop is None or (bool(next_stop.skip) and not self._may_break(next_stop))
        return self.driver.skips_next() or (is_skipped and not self._recorders())

    def _may_break(self, next_stop: NextStop) -> bool:
        """Whether a breakpoint may stop a call on the way, which must then be stepped."""
        return next_stop.breaks and bool(self.repl.breakpoints)

    def call(self, step: Step, *, nested: bool = False) -> Any:
        """Make one call for the program, and return its results. Raises `Quit` if the user does.

        While another call is being debugged, this one runs unwatched, unless it is `nested`.
        """
        acquired = _busy.acquire(blocking=False)
        if not acquired and not nested:
            return step.unwatched()
        try:
            return self.driver(step)
        finally:
            if acquired:
                _busy.release()

    def _take(self, step: Step) -> Any:
        is_leftover = step.extent == "rest" and not (step.is_counted or step.needs_replay)
        if step.number is None or step.extent == "piece" or is_leftover:
            return step.unwatched()
        self.number = step.number
        try:
            if self.driver.skips(step):
                return step.unwatched()
            if self._long_run.interrupted:
                self.next_stop = NextStop(at_start=True)
            next_stop = self.next_stop
            if next_stop is None:
                return self._pass_by(step, next_stop)
            if next_stop.skip or next_stop.passes:
                if self._may_break(next_stop):
                    return self._step_by(step, next_stop)
                return self._pass_by(step, next_stop)
            return self._stop(step, step.open(**self._limits), next_stop)
        except BadCallError as error:
            if step.natively is None:
                raise
            if self.next_stop is not None:
                self.repl.error(f"Run #{self.number} cannot be stepped. {error}")
            return step.unwatched()
        except Quit:
            # The program's own clean-up may make more calls.
            self.next_stop = None
            if not step.outlives_quit:
                raise
            # The program never needed the debugger's results, so it can go on without them.
            return None

    def borrow(self, stepper: NodeStepper) -> None:
        """Open the prompt on a stepper that the user opened, and will finalize or close."""
        stepper.check_open()
        breakpoints, observers = stepper.breakpoints, stepper.observers
        self.number = 1
        call = StoppedCall(self.number, stepper, kept_injections={*stepper.overrides()})
        self.repl.attach(call)
        stepper.breakpoints |= {self.repl.next_number(): each for each in breakpoints.values()}
        stepper.observers = [*observers, self._trace]
        try:
            if self._announces:
                self.repl.show_position()
            while (next_stop := self._ask_for_next_stop(call)) and not call.ended:
                if self._run_to_end(call, next_stop):
                    break
        finally:
            stepper.breakpoints, stepper.observers = breakpoints, observers

    # Calls that go by

    def _pass_by(self, step: Step, next_stop: NextStop | None) -> Any:
        """Make the call at full speed. It stops only for a filter, an error or Ctrl-C."""
        passing: list[tuple[FramePath, Tensor]] = []
        watchers = self._recorders()
        if next_stop is not None and next_stop.skip:
            next_stop.skip -= 1
        elif next_stop is not None:
            watchers.append(_filter_tensors(next_stop, passing))
        if step.natively is not None and not watchers:
            return self._pass_by_natively(step, next_stop)
        run = step.open(keep=False, **self._limits)
        try:
            self._advance(run, watchers)
        except (StepperError, KeyboardInterrupt) as trouble:
            if next_stop is None or (isinstance(trouble, OpError) and step.is_routine(trouble)):
                return self._fail(step, trouble)
            return self._stop(step, run, next_stop, trouble)
        if next_stop is not None and passing:
            return self._stop(step, run, next_stop, passing=passing)
        return step.complete(run)

    def _step_by(self, step: Step, next_stop: NextStop) -> Any:
        """Make the call node by node, so that a breakpoint can open the prompt."""
        with self._attached(step, step.open(**self._limits)) as call:
            call.stepper.observers += self._observers()
            try:
                return self._take_commands(step, call, next_stop)
            except OpError as error:
                failure = error
        return self._fail(step, failure)

    def _pass_by_natively(self, step: Step, next_stop: NextStop | None) -> Any:
        """Leave the call to its framework. If it fails there, step it to the failing node."""
        assert step.natively is not None
        try:
            return step.unwatched()
        except Exception as error:
            if next_stop is None or step.is_end_of_data(error) or is_from_a_signal(error):
                raise
            self.repl.say(f"Run #{self.number} failed: {type(error).__name__}: {error!s:.400}")
            run = _replayable(step, self._limits)
            if run is None:
                raise
        return self._stop(step, run, replace(next_stop, skip=0, at_start=False, passes=None))

    def _recorders(self) -> list[Stop]:
        """What logs each node that runs: the TensorBoard writer and the tracer, if on."""
        recorders: list[Stop] = [] if self.board is None else [self.board.observe]
        return recorders if self._tracer is None else [*recorders, self._trace]

    def _observers(self) -> list[Stop]:
        """What logs each node of a stopped call, in which the user may yet turn tracing on."""
        return [self._trace] if self.board is None else [self._trace, self.board.observe]

    def _trace(self, frame: Frame, node: Node) -> None:
        if self._tracer is not None:
            self._tracer.trace(self.number, frame, node)

    def _advance(self, run: Run, watchers: Sequence[Stop]) -> None:
        with self._recording(run):
            try:
                self._long_run.stoppable = True
                run.advance(in_turn(*watchers))
            finally:
                self._long_run.stoppable = False

    def _recording(self, run: Run) -> AbstractContextManager[object]:
        if self.board is None:
            return nullcontext()
        self.board.begin(run)
        recording = ExitStack()
        recording.callback(self.board.end)
        return recording

    def _fail(self, step: Step, trouble: BaseException) -> Any:  # noqa: RET503
        """Give the program what it would have got without the debugger."""
        if not isinstance(trouble, OpError):
            raise trouble
        exception = step.exception_for(trouble)
        # A missing feed is found by the engine, but the program expects its framework's error.
        is_unfed = trouble.op is not None and trouble.op.role is Role.PLACEHOLDER
        if step.natively is not None and (step.prefers_native or is_unfed):
            return step.unwatched()
        raise_in_program(exception)

    # Calls that stop

    def _stop(
        self,
        step: Step,
        run: Run,
        next_stop: NextStop,
        trouble: BaseException | None = None,
        passing: Passing = (),
    ) -> Any:
        """Open the prompt on a call: a fresh one, or one that went by until something happened."""
        self._long_run.end()
        with self._attached(step, run) as call:
            if trouble is not None or passing:
                self._move_to_stop(call, next_stop, trouble, passing)
            call.stepper.observers += self._observers()
            if self.finding is not None:
                self.repl.show_report(self.finding)
            elif trouble is None and not passing:
                if not next_stop.at_start:
                    self._run_to_end(call, next_stop)
                elif self._announces:
                    self.repl.show_start()
            self.finding = None
            try:
                return self._take_commands(step, call)
            except OpError as error:
                failure = error
        return self._fail(step, failure)

    @contextmanager
    def _attached(self, step: Step, run: Run) -> Iterator[StoppedCall]:
        """Open a stepper on a call, for the commands to work on."""
        with NodeStepper(run, copies=False) as stepper, self._recording(run):
            history = self._history_up_to(step, run)
            call = StoppedCall(self.number, stepper, self.made_up, history)
            self.repl.attach(call)
            yield call

    def _history_up_to(self, step: Step, run: Run) -> Callable[[], Trend | None]:
        finding = CHECKED.get(run.backend) if self.finding is None else self.finding
        if finding is None:
            return cache(partial(self.driver.trend, step))
        return lambda: finding.history

    def _move_to_stop(
        self,
        call: StoppedCall,
        next_stop: NextStop,
        trouble: BaseException | None,
        passing: Passing,
    ) -> None:
        """Move the prompt to where a running call was interrupted, failed or passed the filter."""
        if isinstance(trouble, KeyboardInterrupt):
            self.repl.say(f"Run #{call.number}: interrupted")
            self.repl.note_interruption()
            call.stepper.run.publish()
            self.repl.show_position()
            return
        # Its values were freed as it went. Nodes are pure and effects fire once, so it runs again.
        call.stepper.restart()
        self._run_to_end(call, replace(next_stop, passes=None), passing)
        if isinstance(trouble, StepperError) and not isinstance(trouble, OpError):
            self.repl.show_error(trouble)

    def _take_commands(
        self, step: Step, call: StoppedCall, standing: NextStop | None = None
    ) -> Any:
        """Take commands until the call is over, and return what the program gets.

        A `standing` stop, asked for at an earlier call, is run to before any command is read.
        """
        while True:
            if standing is None:
                self._long_run.end()
            next_stop, standing = standing or self._ask_for_next_stop(call), None
            self.next_stop = next_stop
            if next_stop is not None and (next_stop.skip or next_stop.passes):
                self._long_run.begin()
            if next_stop is None or call.ended:
                return self._results_for_program(step, call)
            if call.error is not None and not call.repaired:
                # Running on from an error, with nothing repaired, is asking for the exception.
                next_stop.skip = max(next_stop.skip - 1, 0)
                return self._results_for_program(step, call)
            if step.extent == "failed":
                # The rest of the call is still to run, and `next_stop` applies to that.
                if self._reach_end(call, breaks=next_stop.breaks):
                    return self._results_for_program(step, call)
            elif not next_stop.skip:
                if self._run_to_end(call, next_stop):
                    return self._results_for_program(step, call)
            elif (
                self._is_untouched(step, call) and not self._may_break(next_stop)
            ) or self._reach_end(call, breaks=next_stop.breaks):
                next_stop.skip -= 1
                return self._results_for_program(step, call)

    def _ask_for_next_stop(self, call: StoppedCall) -> NextStop | None:
        try:
            next_stop = self.repl.interact()
        except EOFError:
            if self._at_end_of_input == "detach":
                self.repl.say("stepper has no input to read, so the program runs on undebugged.")
                call.stepper.drop_overrides(keep=call.kept_injections)
                return None
            next_stop = None
        if next_stop is None:
            raise Quit(int(self.failed))
        return next_stop

    def _is_untouched(self, step: Step, call: StoppedCall) -> bool:
        """Whether the framework can still make the call itself, as if it had not been stepped."""
        stepper = call.stepper
        if step.natively is None or (step.takes_results and stepper.overrides()):
            return False
        return step.prefers_native or not (
            stepper.run.root.done or stepper.run.context.effects.nodes
        )

    def _results_for_program(self, step: Step, call: StoppedCall) -> Any:
        """Give the program the framework's own results where it can, and else the stepped ones."""
        stepper = call.stepper
        if step.natively is not None and self._is_untouched(step, call):
            if stepper.overrides():
                self.repl.say(
                    "The program does not take this call's results, so no injection lasts."
                )
            stepper.run.retract()
            return step.unwatched()
        return step.answer(stepper.run, stepper.finalize(keep_overrides=True))

    def _reach_end(self, call: StoppedCall, watchers: Sequence[Stop] = (), *, breaks: bool) -> bool:
        """Whether the call ran to its end. If not, the prompt has said why."""
        try:
            with counting(call.stepper, *watchers):
                self._long_run.stoppable = True
                call.stepper.run_to_end(breaks=breaks)
                if call.stepper.hit is None:
                    call.stepper.run.results()
        except StepperError as error:
            self._long_run.end()
            if isinstance(error, OpError):
                self.repl.say(f"Run #{call.number}: error")
            self.repl.show_error(error)
            return False
        except KeyboardInterrupt:
            self._long_run.end()
            self.repl.show_interruption()
            return False
        finally:
            self._long_run.stoppable = False
        call.error = None
        if call.stepper.hit is not None:
            self._long_run.end()
            self.repl.say(f"Run #{call.number}: breakpoint")
            self.repl.show_reached(call.stepper.reached)
            self.repl.after_move()
        return call.stepper.hit is None

    def _run_to_end(
        self,
        call: StoppedCall,
        next_stop: NextStop,
        passing: Passing = (),
    ) -> bool:
        """Stop at the call's end. Returns True instead if it has nothing that passes the filter."""
        call.scope, found = next_stop.scope, list(passing)
        watchers = [_free_tensors(next_stop)] if next_stop.scope else []
        breaks = self._may_break(next_stop)
        if next_stop.passes is not None:
            if breaks and call.stepper.run.root.has_begun:
                # Only what is still to run may stop it, or it would never get past a breakpoint.
                if not self._reach_end(call, breaks=True):
                    return False
                breaks = False
            # The filter sees the tensors that were stepped by hand too.
            call.stepper.restart()
            watchers.insert(0, _filter_tensors(next_stop, found))
        if not self._reach_end(call, watchers, breaks=breaks):
            return False
        if next_stop.passes is not None and not found:
            return True
        self._long_run.end()
        call.ended = True
        self.repl.show_end(next_stop, found)
        return False


def open_at_finding(
    report: Report,
    run: Run,
    commands: Iterable[str],
    reads_input: bool,
    memory_limit: int | None,
    call: Step | None = None,
) -> Any:
    """Print a finding and run commands at its node. With `reads_input`, the user's follow.

    With a `call` that stands at a failed op, `run` returns the result for the program.
    """
    debugger = Debugger(commands, reads_input=reads_input, memory_limit=memory_limit)
    debugger.finding, debugger.made_up = report, report.made_up
    debugger.driver.count = (report.run or 1) - 1
    with closing(debugger):
        if call is not None:
            return debugger.call(
                replace(call, open=lambda **how: run, continues=False), nested=True
            )
        with suppress(Quit, OpError):
            debugger.call(Step(lambda **how: run), nested=True)
    return None


def _replayable(step: Step, limits: dict[str, Any]) -> Run | None:
    """A run of a call that failed in its framework, if it has no effect and writes no variable."""
    try:
        run = step.open(**limits)
    except StepperError:
        return None
    return None if run.closure.effects or run.closure.updated_variables else run


def _filter_tensors(next_stop: NextStop, passing: list[tuple[FramePath, Tensor]]) -> Stop:
    """A callback for each node that adds the tensors that pass `run`'s filter to a list."""
    passes, excluded, scope = next_stop.passes, next_stop.excluded, next_stop.scope or None
    assert passes is not None

    def watch(frame: Frame, node: Node) -> None:
        if excluded is not None and excluded.match(node.name):
            return
        held, to_numpy = frame.handles.held, frame.context.backend.to_numpy
        for tensor in node.outputs:
            if tensor in held:
                value = held[tensor]
            elif frame.has_value(tensor):
                value = frame.value(tensor)
            else:
                continue
            if (scope is None or scope.includes(frame, tensor)) and passes(tensor, to_numpy(value)):
                passing.append((frame.path, tensor))

    return watch


def _free_tensors(next_stop: NextStop) -> Stop:
    """A callback for each node that frees tensors outside `run`'s scope after their last use."""

    def watch(frame: Frame, node: Node) -> None:
        *_, frees = frame.schedule.steps[node]
        for tensor in frees:
            if tensor in frame.handles.held and not next_stop.scope.includes(frame, tensor):
                frame.handles.drop(tensor)

    return watch
