"""A program's call, as each framework's session makes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from stepper.errors import BadCallError, OpError, StepperError
from stepper.graph import Node
from stepper.importers import framework_of, open_model
from stepper.run import Run
from stepper.session import RunMetadata, Session
from stepper.values import dtype_name, map_nested


@dataclass
class Request:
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
    run_metadata: RunMetadata | None = None

    @classmethod
    def beside(cls, start: Callable[..., Run]) -> Request:
        """A copy of a call that the program makes itself. It is stepped, and always undone."""
        return cls(start, lambda: None, prefers_native=True, takes_results=False)

    def unwatched(self) -> Any:
        """Make the call as if there were no debugger."""
        return self.natively() if self.natively else self.finish(self.start(keep=False))

    def complete(self, run: Run) -> Any:
        """The program's results, from a run that has had no injection."""
        if self.natively is not None and self.prefers_native:
            return self.natively()
        return self.finish(run)

    def finish(self, run: Run) -> Any:
        return self.answer(run, run.finish())

    def answer(self, run: Run, results: Any) -> Any:
        """What the program gets, from the results of a run that has been finished."""
        if self.run_metadata is not None:
            self.run_metadata.fill(run)
        return self.deliver(results)

    def is_routine(self, error: OpError | None) -> bool:
        return error is not None and is_end_of_data(self.exception_for(error))

    def exception_for(self, error: OpError) -> BaseException:
        """What the program would have got without the debugger."""
        cause: BaseException = error
        while self.natively is not None and cause.__cause__ is not None:
            cause = cause.__cause__
        return cause


def is_end_of_data(error: BaseException) -> bool:
    """Whether an error is only TensorFlow's way of saying that a dataset has ended."""
    return type(error).__name__ == "OutOfRangeError"


class Host:
    """The program's own session. One of another framework is imported when first stepped."""

    def __init__(self, sess: Any) -> None:
        self.sess = sess
        self._framework = framework_of(sess)

    @cached_property
    def _session(self) -> Session:
        return Session(runtime=open_model(self.sess))

    def request(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Request:
        """The call `run(*args, **kwargs)`, where `run` is the session's own method."""
        natively = partial(run, *args, **kwargs)
        if self._framework == "onnx":
            return self._of_onnxruntime(natively, *args, **kwargs)
        return self._of_session(natively, *args, **kwargs)

    def _of_session(
        self,
        natively: Callable[[], Any],
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Request:
        if self._framework is None:
            return Request(partial(self.sess.start, fetches, feed_dict), run_metadata=run_metadata)

        def as_tensorflow_reads_it(key: Any) -> Any:
            # To TensorFlow an op's name means the op, which gives no value.
            found = self._session.runtime.resolve(key) if isinstance(key, str) else None
            return found if isinstance(found, Node) else key

        def start(**how: Any) -> Run:
            try:
                named = map_nested(as_tensorflow_reads_it, fetches)
            except StepperError as error:
                raise BadCallError(*error.args) from None
            return self._session.start(named, feed_dict, **how)

        return Request(start, natively)

    def _of_onnxruntime(
        self,
        natively: Callable[[], Any],
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> Request:
        def start(**how: Any) -> Run:
            feeds = {k: v.numpy() if framework_of(v) else v for k, v in input_feed.items()}
            self._refuse_as_onnxruntime_would(output_names or (), feeds)
            return self._session.start(list(output_names) if output_names else None, feeds, **how)

        return Request(start, natively, prefers_native=True, deliver=partial(map_nested, _as_array))

    def _refuse_as_onnxruntime_would(
        self, outputs: Sequence[str], feeds: Mapping[str, Any]
    ) -> None:
        """stepper would convert the dtype or fetch the tensor, and so show a run that never was."""
        graph = self._session.graph
        for name in set(outputs) - {tensor.name for tensor in graph.outputs}:
            raise BadCallError(f"{name} is not one of the model's outputs.")
        for tensor in graph.inputs:
            fed = feeds.get(tensor.name)
            if isinstance(fed, np.ndarray) and dtype_name(fed.dtype) != dtype_name(tensor.dtype):
                wanted = dtype_name(tensor.dtype)
                raise BadCallError(
                    f"{tensor.name} is fed {fed.dtype}, but the model takes {wanted}."
                )


def _as_array(value: Any) -> Any:
    if isinstance(value, str):
        return np.array(value, object)
    return np.asarray(value) if isinstance(value, np.generic) else value
