"""The host seam: how an importer takes over its framework's calls in a running program.

A host hands each call over as a `Step`. `programs/driver.py` numbers the steps, and passes them on
to `check`, the prompt or `diff`, which say in `HostOptions` what they need of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.engine.session import RunMetadata, Session
from stepper.errors import OpError
from stepper.graph import Tensor
from stepper.internal_errors import forward
from stepper.patches import Patch, around, patched
from stepper.training import StepStats

#: What a host knows of a step's numbers when it hands the step over.
#:
#: - `pending`: nothing, since the step has not run. The program is waiting for its results.
#: - `clean`: it has run, with no NaN or Inf that could matter, so `check` need not open it.
#: - `suspect`: it has run, and only a replay can tell whether something in it went wrong.
#: - `nonfinite`: it has run, and its real results hold a NaN or an Inf that is no mask.
#: - `unseen`: it has run unwatched, as `HostOptions.skips_next` asked, and cannot be opened.
StepStatus: TypeAlias = Literal["pending", "clean", "suspect", "nonfinite", "unseen"]


@dataclass(slots=True)
class Step:
    """One call of a watched program, such as a training step or a session's `run`.

    It is cheap to make, since no graph is built until `open` is called.
    """

    #: Opens it in the engine, or a replay of it if it has run. Takes the keyword arguments of
    #: `Session.start`.
    open: Callable[..., Run]
    #: Has the program's own framework make the call, where that is not stepper. For a step that
    #: has run, it gives the program what the step gave.
    natively: Callable[[], Any] | None = None
    status: StepStatus = "pending"
    #: What was measured of a training step. The host of a pending one fills it in as it runs.
    stats: StepStats | None = None

    # How it is numbered

    #: The driver sets these two. A step that is not counted has the number of the call that it
    #: belongs or leads to, or none if it only sets up.
    number: int | None = None
    is_counted: bool = False
    #: A `whole` step is one call. A `piece` is a stretch of a very long one, and the `rest` is
    #: what followed the last. A `failed` one stands at an op whose result the program waits for.
    extent: Literal["whole", "piece", "rest", "failed"] = "whole"
    #: Whether it is what followed a repaired failure, and so has that call's number.
    continues: bool = False
    #: Whether it only makes weights or data.
    only_sets_up: bool = False
    #: Whether it may only initialize a session's variables, which only its graph can show.
    may_initialize: bool = False

    # How it is checked

    #: Screens a pending step far faster than stepping. True if no NaN or Inf could matter.
    looks_clean: Callable[[], bool] = lambda: False
    #: From what `natively` returned to the call's real results, as nested numpy values.
    real_results: Callable[[Any], Any] = lambda returned: returned
    #: Of the results of a replay, those that were finite in the program's own run.
    finite_results: Callable[[Run], Set[Tensor]] = lambda run: frozenset()
    #: False if it is known to have raised no error, so that one in a replay is stepper's.
    has_error: bool = True
    #: Whether an error is only the framework's way of saying that a data set has ended.
    is_end_of_data: Callable[[BaseException], bool] = lambda error: False
    #: The checksums of its real values, if `HostOptions.checksums` asked for them.
    call_checksums: CallChecksums | None = None
    #: More fields for a report on it, such as its rank.
    labels: Callable[[], dict[str, Any]] = dict
    #: Called once a finding is shown, with whether the fault began in another process.
    after_finding: Callable[[bool], None] = lambda was_received: None

    # What the program gets

    #: Whether the framework's results are to be preferred even after the call was stepped.
    prefers_native: bool = False
    #: Whether the program can take the stepper's results at all.
    takes_results: bool = True
    #: From the engine's results to the program's.
    deliver: Callable[[Any], Any] = lambda results: results
    #: In place of `deliver` for a step that has run: writes what injections changed into the
    #: program's own tensors, and gives the result of the op that failed.
    write_back: Callable[[Run], Any] | None = None
    run_metadata: RunMetadata | None = None
    #: Whether the program goes on when the user leaves the prompt.
    outlives_quit: bool = False

    @classmethod
    def beside(cls, open: Callable[..., Run]) -> Step:
        """A copy of a call that the program makes itself. It is stepped, and always undone."""
        return cls(open, lambda: None, prefers_native=True, takes_results=False, outlives_quit=True)

    @property
    def needs_replay(self) -> bool:
        """Whether it has run, and its host saw something in it that may be a fault."""
        return self.status in ("suspect", "nonfinite")

    def unwatched(self) -> Any:
        """Make the call as if there were no debugger."""
        return forward(self.natively or (lambda: self.finish(self.open(keep=False))))

    def complete(self, run: Run) -> Any:
        """What the program gets, after a run with no injection: the framework's results if best."""
        if self.natively is not None and self.prefers_native:
            return self.unwatched()
        return self.finish(run)

    def finish(self, run: Run) -> Any:
        """Step a run to its end for real, and return what the program gets."""
        return self.answer(run, run.finish())

    def answer(self, run: Run, results: Any) -> Any:
        """What the program gets, from the results of a run that has been finished."""
        if self.write_back is not None:
            return self.write_back(run)
        if self.run_metadata is not None:
            self.run_metadata.fill(run)
        return self.deliver(results)

    def is_routine(self, error: OpError | None) -> bool:
        """Whether a node's failure is one that the program expects, and so no finding."""
        return error is not None and self.is_end_of_data(self.exception_for(error))

    def exception_for(self, error: OpError) -> BaseException:
        """The exception that the program would have got for a node's error, without stepper."""
        cause: BaseException = error
        while self.natively is not None and cause.__cause__ is not None:
            cause = cause.__cause__
        return cause


@dataclass
class ResultChecksums:
    """The checksums of a call's real results."""

    #: Its outputs and losses, in order.
    outputs: list[int]
    #: Its gradients and all that it wrote, sorted, since a refactor may change their order.
    updates: list[int] = field(default_factory=list)
    #: The values that Python read.
    reads: list[int] = field(default_factory=list)
    #: The objects that it returned and that could not be looked into.
    opaque: list[str] = field(default_factory=list)
    is_training: bool = False
    #: Whether its results hold a NaN that no mask or loss scaler accounts for.
    is_nonfinite: bool = False
    #: Whether the program ended in it with an error, and whether that was an op's.
    is_cut_short: bool = False
    has_failed_op: bool = False


class ValueOrigin(NamedTuple):
    """How a value came to be, in the program's own run."""

    #: The random op that it follows from or, if there is none, the op that made it.
    op: str = ""
    source: str = ""
    #: For a random op, the checksum of its generator's state.
    draw: int | None = None
    #: Whether the model computed it in an earlier call, so that it holds that call's rounding.
    is_carried: bool = False


class CallChecksums(Protocol):
    """Checksums of what a call really computed, which `diff` compares with another process's."""

    def summary(self) -> ResultChecksums:
        """The checksums of the call's results. Every call is asked for these, so they are cheap."""

    def checksums(self, run: Run) -> Mapping[Tensor, int]:
        """The checksums of the real values of a replay's tensors, as far as they were taken."""

    def origins(self, run: Run) -> Mapping[Tensor, ValueOrigin]:
        """The origins of a replay's inputs, variables and random numbers, as far as known."""


@dataclass
class HostOptions:
    """What `check`, the prompt or `diff` asks of the hosts, and how a host tells of trouble."""

    #: The class of module whose calls are the program's, if only one's are.
    module_class: str | None = None
    #: Whether the next call is only to be counted, and so need not be recorded.
    skips_next: Callable[[], bool] = lambda: False
    #: Whether the prompt may open on a call, so that its replay must show the real values.
    is_stepped: bool = False
    #: Whether an op that fails is to be handed over at once, while the program is still alive.
    stops_at_errors: bool = False
    #: Which real values are to be held against another process's: the calls' results, or all.
    checksums: Literal["results", "ops"] | None = None
    #: Says why the program cannot be called clean, whatever its calls show.
    note_unseen: Callable[[str], None] = lambda reason: None
    #: Tells the user one line.
    tell: Callable[[str], None] = lambda line: None


#: Makes a call for the program, and returns what the program is to get.
OnStep: TypeAlias = Callable[[Step], Any]


class Host(Protocol):
    """The `HOST` of an importer's `host` module, which is imported as soon as its framework is."""

    def watching(self, on_step: OnStep, options: HostOptions) -> AbstractContextManager[object]:
        """Hand each of the program's calls to `on_step` for the length of a `with` block."""

    def finish(self, error: BaseException | None) -> None:
        """The program has ended, perhaps by an error. Hand over a call that it left unfinished."""
        return


class SessionHost(Host):
    """Patches `session_class.run`, so that each call of it goes to the debugger as a `Step`.

    As it is, it serves stepper's own sessions. A framework that has sessions subclasses it.
    """

    session_class: type[Any] = Session

    def watching(self, on_step: OnStep, options: HostOptions) -> AbstractContextManager[object]:
        def run(original: Callable[..., Any], sess: Any, /, *args: Any, **kwargs: Any) -> Any:
            step = self.call(sess, partial(original, sess), *args, **kwargs)
            step.may_initialize = True
            return on_step(step)

        patch = Patch(self.session_class, "run", around(run), "hand over each call")
        return patched([] if options.module_class else [patch])

    def call(self, sess: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step:
        """The call `run(*args, **kwargs)`, where `run` is the session's own method."""
        run_metadata = kwargs.pop("run_metadata", None)
        return Step(partial(sess.start, *args, **kwargs), run_metadata=run_metadata)

    def run_wrapped(self, sess: Any, on_step: OnStep, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapped session's `run(*args, **kwargs)`, with the call handed to `on_step`."""
        return on_step(self.call(sess, sess.run, *args, **kwargs))

    def close_wrapped(self, sess: Any, error: BaseException | None) -> bool:
        """Close a wrapped session. Returns whether it swallows the error that ended its `with`."""
        if hasattr(sess, "close"):
            sess.close()
        return False

    def check_wrappable(self, sess: Any) -> None:
        """Raise a `StepperError` if a wrapper could not stand in for this session."""

    def as_default(self, wrapper: Any) -> AbstractContextManager[object]:
        """Make a wrapper the framework's own default session, if it has such a thing."""
        return nullcontext()


def imported(sess: Any, load: Callable[[Any], Backend]) -> Session:
    """stepper's session for a framework's. It is kept on that one, so that it lives as long."""
    if "_stepper_session" not in vars(sess):
        sess._stepper_session = Session(load(sess))
    session: Session = sess._stepper_session
    return session
