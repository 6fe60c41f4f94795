"""The host seam: taking over a framework's calls in a running program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal, Protocol, TypeAlias

from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.engine.session import RunMetadata, Session
from stepper.engine.summary import Witness
from stepper.engine.vitals import Vitals
from stepper.errors import OpError
from stepper.graph import Tensor
from stepper.internal_errors import forward


@dataclass
class PendingCall:
    """One call that a program is waiting on."""

    #: Opens the call in the engine. Takes the keyword arguments of `Session.start`.
    start: Callable[..., Run]
    #: Has the program's own framework make the call, where that is not stepper.
    natively: Callable[[], Any] | None = None
    #: Whether the framework's results are to be preferred even after the call was stepped.
    prefers_native: bool = False
    #: Whether the program can take the stepper's results at all.
    takes_results: bool = True
    #: From the engine's results to the program's.
    deliver: Callable[[Any], Any] = lambda results: results
    #: From what `natively` returned to the call's real results, as nested numpy values.
    real_results: Callable[[Any], Any] = lambda returned: returned
    run_metadata: RunMetadata | None = None
    #: Whether an error is only the framework's way of saying that a data set has ended.
    is_end_of_data: Callable[[BaseException], bool] = lambda error: False
    #: Whether the program goes on when the user leaves the prompt.
    outlives_quit: bool = False
    #: Looks for a NaN or an Inf that could matter, far faster than stepping. True if there is none.
    looks_clean: Callable[[], bool] = lambda: False
    #: Whether it only makes weights or data, and so gets no number.
    only_sets_up: bool = False

    @classmethod
    def beside(cls, start: Callable[..., Run]) -> PendingCall:
        """A copy of a call that the program makes itself. It is stepped, and always undone."""
        return cls(
            start, lambda: None, prefers_native=True, takes_results=False, outlives_quit=True
        )

    def unwatched(self) -> Any:
        """Make the call as if there were no debugger."""
        return forward(self.natively or (lambda: self.finish(self.start(keep=False))))

    def complete(self, run: Run) -> Any:
        """The program's results, from a run that has had no injection."""
        if self.natively is not None and self.prefers_native:
            return self.unwatched()
        return self.finish(run)

    def finish(self, run: Run) -> Any:
        """Step a run to its end for real, and return what the program gets."""
        return self.answer(run, run.finish())

    def answer(self, run: Run, results: Any) -> Any:
        """What the program gets, from the results of a run that has been finished."""
        if self.run_metadata is not None:
            self.run_metadata.fill(run)
        return self.deliver(results)

    def is_routine(self, error: OpError | None) -> bool:
        """Whether a node's failure is one that the program expects, and so no finding."""
        return error is not None and self.is_end_of_data(self.exception_for(error))

    def exception_for(self, error: OpError) -> BaseException:
        """What the program would have got without the debugger."""
        cause: BaseException = error
        while self.natively is not None and cause.__cause__ is not None:
            cause = cause.__cause__
        return cause


@dataclass
class RecordedCall(PendingCall):
    """A call of an eager program, which has run already. `start` opens a replay of it."""

    #: A `whole` call has a number. A `piece` is a stretch of a very long one, and the `rest` is
    #: what followed the last. A `failed` one stands at an op whose result the program waits for.
    extent: Literal["whole", "piece", "rest", "failed"] = "whole"
    #: Whether it is what followed a repaired failure, and so has that call's number.
    continues: bool = False
    #: Whether the host saw no NaN or Inf that could matter, so that a check need not replay it.
    is_clean: bool = False
    #: Whether its real results held one that no mask accounts for.
    is_spoiled: bool = False
    #: Of the results of its replay, those that were finite in the call itself.
    finite_results: Callable[[Run], Set[Tensor]] = lambda run: frozenset()
    #: False if it is known to have raised no error, so that one in a replay is stepper's.
    has_error: bool = True
    #: What saw its real values, if `Interest.checksums` asked for that.
    witness: Witness | None = None
    #: More fields for a report on it.
    labels: Callable[[], dict[str, Any]] = dict
    #: What was measured of a training step, and the names of all parts measured so far.
    vitals: Vitals | None = None
    part_names: Callable[[], Mapping[Any, str]] = dict
    #: Takes what the injections changed back to the program, and gives the failed op's result.
    write_back: Callable[[Run], Any] = lambda run: None
    #: Called once a finding is shown, with whether it only came from another process.
    after_finding: Callable[[bool], None] = lambda was_received: None

    def answer(self, run: Run, results: Any) -> Any:
        return self.write_back(run)


@dataclass
class Interest:
    """What is wanted of a program's calls."""

    #: The class of module whose calls are the program's, if only one's are.
    module_class: str | None = None
    #: Whether the next call is only to be counted, and so need not be recorded.
    skips_next: Callable[[], bool] = lambda: False
    #: Whether someone will look at the values, so that each must be shown to be the real one.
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
OnCall: TypeAlias = Callable[[PendingCall], Any]


class Host(Protocol):
    """The `HOST` of an importer's `host` module, which is imported as soon as its framework is."""

    def watching(self, on_call: OnCall, interest: Interest) -> AbstractContextManager[object]:
        """Hand each of the program's calls to `on_call` for the length of a `with` block."""

    def finish(self, error: BaseException | None) -> None:
        """The program has ended, perhaps by an error. Hand over a call that it left unfinished."""
        return


class SessionHost(Host):
    """The host of a framework whose calls are a session's `run`. As it stands, it is stepper's."""

    session_class: type[Any] = Session

    def watching(self, on_call: OnCall, interest: Interest) -> AbstractContextManager[object]:
        original = self.session_class.run

        @wraps(original)
        def run(sess: Any, *args: Any, **kwargs: Any) -> Any:
            return on_call(self.call(sess, partial(original, sess), *args, **kwargs))

        return nullcontext() if interest.module_class else replaced(self.session_class, "run", run)

    def call(self, sess: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PendingCall:
        """The call `run(*args, **kwargs)`, where `run` is the session's own method."""
        run_metadata = kwargs.pop("run_metadata", None)
        return PendingCall(partial(sess.start, *args, **kwargs), run_metadata=run_metadata)

    def run_wrapped(self, sess: Any, on_call: OnCall, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapped session's `run(*args, **kwargs)`, with the call handed to `on_call`."""
        return on_call(self.call(sess, sess.run, *args, **kwargs))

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


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for the length of a `with` block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
