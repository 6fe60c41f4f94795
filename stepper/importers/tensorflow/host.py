"""Takes over the calls of TensorFlow's sessions, and with `monitor` those of its functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from stepper.engine.host import HostOptions, OnStep, SessionHost, Step, imported
from stepper.engine.run import Run
from stepper.errors import BadCallError, StepperError
from stepper.graph import Node
from stepper.importers import open_model
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.monitor.calls import FunctionCalls
from stepper.patches import Patch, around, patched, replaced
from stepper.values.arrays import map_nested


class TensorFlowHost(SessionHost):
    """A call stepped at the prompt gives the program stepper's results: a queue gives only once."""

    # The base that `Session` and `InteractiveSession` share.
    session_class = tf.compat.v1.Session.__base__
    _functions: FunctionCalls | None = None

    @contextmanager
    def watching(self, on_step: OnStep, options: HostOptions) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(super().watching(on_step, options))
            if options.module_class is None:
                undo.enter_context(patched(PATCHES, on_step))
                functions = FunctionCalls(on_step, options)
                undo.enter_context(replaced(self, "_functions", functions))
                undo.enter_context(functions.taken_over())
            yield

    def finish(self, error: BaseException | None) -> None:
        if self._functions is not None:
            self._functions.finish(error)

    def call(self, sess: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step:
        return Step(
            partial(_start, sess, *args, **kwargs),
            partial(run, *args, **kwargs),
            real_results=partial(map_nested, _elements),
            is_end_of_data=lambda error: isinstance(error, tf.errors.OutOfRangeError),
        )

    def run_wrapped(self, sess: Any, on_step: OnStep, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(sess, private.Monitored):
            return super().run_wrapped(sess, on_step, *args, **kwargs)
        if (raw := private.session_within(sess)) is None:
            return sess.run(*args, **kwargs)
        own_run = raw.run

        def run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
            # The hooks add their fetches to the caller's. What they run by themselves goes by.
            if not (isinstance(fetches, dict) and private.CALLERS_FETCHES in fetches):
                return own_run(fetches, *args, **kwargs)
            return on_step(self.call(raw, own_run, fetches, *args, **kwargs))

        raw.run = run
        try:
            return sess.run(*args, **kwargs)
        finally:
            vars(raw).pop("run", None)

    def close_wrapped(self, sess: Any, error: BaseException | None) -> bool:
        if not isinstance(sess, private.Monitored):
            return super().close_wrapped(sess, error)
        is_open = private.session_within(sess) is not None
        return is_open and bool(sess.__exit__(error and type(error), error, None))

    def as_default(self, wrapper: Any) -> AbstractContextManager[object]:
        # TensorFlow's `eval` and `run` look in its own stack, which takes any object.
        entered: AbstractContextManager[object] = self.session_class.as_default(wrapper)
        return entered


def _make_callable(
    on_step: OnStep,
    original: Callable[..., Any],
    sess: Any,
    fetches: Any,
    feed_list: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    made = original(sess, fetches, feed_list, *args, **kwargs)
    # Only a callable that takes feeds goes through `run` by itself.
    return made if feed_list else lambda **options: sess.run(fetches, **options)


def _partial_run(
    on_step: OnStep, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    natively, real_results = partial(original, *args, **kwargs), partial(map_nested, _elements)
    return on_step(Step(_refuse_partial_run, natively, real_results=real_results))


def _elements(result: Any) -> Any:
    return (
        result.flat_values if isinstance(result, tf.compat.v1.ragged.RaggedTensorValue) else result
    )


def _refuse_partial_run(**how: Any) -> Run:
    raise BadCallError("stepper does not step Session.partial_run. Use Session.run.")


def _start(
    sess: Any,
    fetches: Any = None,
    feed_dict: Mapping[Any, Any] | None = None,
    options: Any = None,
    run_metadata: Any = None,
    **how: Any,
) -> Run:
    session = imported(sess, open_model)

    def as_tensorflow_reads_it(key: Any) -> Any:
        # To TensorFlow an op's name means the op, which gives no value.
        found = session.backend.resolve(key) if isinstance(key, str) else None
        return found if isinstance(found, Node) else key

    try:
        named = map_nested(as_tensorflow_reads_it, fetches)
    except StepperError as error:
        raise BadCallError(*error.args) from None
    return session.start(named, feed_dict, **how)


HOST = TensorFlowHost()
PATCHES = [
    Patch(HOST.session_class, "make_callable", around(_make_callable), "hand over each call"),
    Patch(HOST.session_class, "partial_run", around(_partial_run), "look at its results"),
]
