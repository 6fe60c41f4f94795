"""Takes over the calls of onnxruntime's sessions, whichever method makes them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from stepper.engine.host import HostOptions, OnStep, SessionHost, Step
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import BadCallError, StepperError
from stepper.graph import Graph, Value
from stepper.importers.onnx import formats, private, sessions
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.kernels import WOULD_CRASH
from stepper.importers.onnx.sessions import (
    MODELS,
    RUN_AS_A_SCRIPT,
    BoundBuffer,
    inputs_given_to,
    outputs_bound_to,
)
from stepper.importers.onnx.types import from_ortvalue, to_ortvalue, write_into
from stepper.patches import Patch, around, patched
from stepper.values.arrays import map_nested
from stepper.values.dtypes import dtype_name

#: One of a session's own methods.
Method: TypeAlias = Callable[..., Any]


class OnnxHost(SessionHost):
    """The program gets its own session's results, unless the user has injected a value."""

    session_class = InferenceSession

    @contextmanager
    def watching(self, on_step: OnStep, options: HostOptions) -> Iterator[None]:
        if options.module_class:
            yield
            return
        with (
            patched(sessions.PATCHES),
            super().watching(on_step, options),
            patched(PATCHES, on_step),
        ):
            yield

    def call(self, sess: Any, run: Method, /, *args: Any, **kwargs: Any) -> Step:
        return _plain_call(sess, run, *args, **kwargs)

    def check_wrappable(self, sess: Any) -> None:
        # This also reads the model while its file is most likely still there.
        _session_for(sess)


def _plain_call(
    sess: Any,
    run: Method,
    /,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    run_options: Any = None,
) -> Step:
    return Step(
        partial(_start, sess, output_names, input_feed, run_options),
        _natively(run, output_names, input_feed, run_options),
        prefers_native=True,
        deliver=partial(map_nested, _as_array),
    )


def _run_with_ort_values(
    on_step: OnStep,
    method: Method,
    sess: Any,
    /,
    output_names: Sequence[str] | None,
    input_dict_ort_values: Mapping[str, OrtValue],
    run_options: Any = None,
) -> Any:
    step = _plain_call(
        sess, partial(method, sess), output_names, input_dict_ort_values, run_options
    )
    step.deliver = lambda results: [*map(to_ortvalue, results)]
    step.real_results = _tensors_in
    return on_step(step)


def _run_with_iobinding(
    on_step: OnStep, method: Method, sess: Any, /, iobinding: Any, run_options: Any = None
) -> None:
    def deliver(results: Sequence[Value]) -> None:
        for name, bound, result in zip(names, _wrapped(outputs()), results, strict=True):
            if not _fill(bound, result):
                _fill(fresh := _empty_like(result), result)
                iobinding.bind_ortvalue_output(name, fresh)

    feeds, names = inputs_given_to(iobinding), outputs_bound_to(iobinding)
    outputs = iobinding.get_outputs_as_ortvaluevector
    on_step(
        Step(
            _starter_from_now(sess, names, feeds, run_options),
            _natively(method, sess, iobinding, run_options),
            prefers_native=True,
            deliver=deliver,
            real_results=lambda _: _tensors_in(_wrapped(outputs())),
        )
    )


def _run_with_ortvaluevector(
    on_step: OnStep,
    method: Method,
    sess: Any,
    /,
    run_options: Any,
    feed_names: Sequence[str],
    feeds: Any,
    fetch_names: Sequence[str],
    fetches: Any,
    fetch_devices: Any,
) -> None:
    def deliver(results: Sequence[Value]) -> None:
        if not len(fetches):
            for result in results:
                fetches.push_back(private.inner_value(_empty_like(result)))
        if not all(map(_fill, _wrapped(fetches), results)):
            raise StepperError("The results do not fit the values that the program gave for them.")

    named = dict(zip(feed_names, _wrapped(feeds), strict=False))
    on_step(
        Step(
            _starter_from_now(sess, fetch_names, named, run_options),
            _natively(
                method, sess, run_options, feed_names, feeds, fetch_names, fetches, fetch_devices
            ),
            prefers_native=True,
            deliver=deliver,
            real_results=lambda _: _tensors_in(_wrapped(fetches)),
        )
    )


class AsyncRunError(Exception):
    """A `run_async` failed. The program's callback is to get the message."""


def _run_async(
    on_step: OnStep,
    method: Method,
    sess: Any,
    /,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    callback: Callable[[Any, Any, str], None],
    user_data: Any,
    run_options: Any = None,
) -> None:
    """Waits for the call, so that it can be stopped at, and then runs the callback in a thread."""

    def run_and_wait(names: Any, feeds: Any, options: Any) -> Any:
        answers: SimpleQueue[tuple[Any, Any, str]] = SimpleQueue()
        method(sess, names, feeds, lambda *answer: answers.put(answer), None, options)
        results, _, error = answers.get()
        if error:
            raise AsyncRunError(error)
        return results

    try:
        step = _plain_call(sess, run_and_wait, output_names, input_feed, run_options)
        results, error = on_step(step), ""
    except AsyncRunError as failure:
        results, error = [], str(failure)
    threading.Thread(target=callback, args=(results, user_data, error)).start()


def _natively(run: Method, *args: Any) -> Callable[[], Any]:
    """The program's own call. If stepping it has shown that it would crash, it raises instead."""

    def call() -> Any:
        if reason := WOULD_CRASH.get():
            raise StepperError(f"onnxruntime would crash in this call: {reason}")
        return run(*args)

    WOULD_CRASH.set("")
    return call


def _starter_from_now(
    sess: Any, output_names: Sequence[str], feeds: Mapping[str, Any], run_options: Any
) -> Callable[..., Run]:
    """A `Step.open` on copies of the feeds, since the call may write its outputs over them."""

    def copied(value: Any) -> Any:
        if isinstance(value, BoundBuffer):
            return value.read(sess)
        if isinstance(value, OrtValue):
            return from_ortvalue(value) if value.is_tensor() else value
        return value.copy()

    copies = {name: copied(value) for name, value in feeds.items()}
    return partial(_start, sess, output_names, copies, run_options)


def _start(
    sess: Any,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    run_options: Any,
    **how: Any,
) -> Run:
    session, backend = _session_for(sess)
    backend.weights.check_unchanged()
    given = {**input_feed, **inputs_given_to(run_options)}
    if run_options is not None and sess not in MODELS:
        for name in {each.name for each in sess.get_overridable_initializers()} - given.keys():
            raise StepperError(
                f"An adapter in the run's options may replace {name}, which onnxruntime does not "
                f"show. {RUN_AS_A_SCRIPT}"
            )
    feeds = {k: from_ortvalue(v) if isinstance(v, OrtValue) else v for k, v in given.items()}
    _refuse_as_onnxruntime_would(session.graph, output_names or (), feeds)
    return session.start(list(output_names) if output_names else None, feeds, **how)


def _session_for(sess: Any) -> tuple[Session, OnnxBackend]:
    """stepper's session for onnxruntime's. It is kept on that one, so that it lives as long."""
    kept: tuple[Session, OnnxBackend] | None = vars(sess).get("_stepper_session")
    if kept is None or MODELS.get(sess, kept[1]) is not kept[1]:
        backend = formats.load(sess)
        kept = sess._stepper_session = Session(backend), backend
    return kept


def _refuse_as_onnxruntime_would(
    graph: Graph, outputs: Sequence[str], feeds: Mapping[str, Any]
) -> None:
    """Raise for an unknown output or a wrong dtype, which stepping alone would accept."""
    for name in set(outputs) - {tensor.name for tensor in graph.outputs}:
        raise BadCallError(f"{name} is not one of the model's outputs.")
    for tensor in graph.inputs:
        fed, wanted = feeds.get(tensor.name), dtype_name(tensor.dtype)
        if isinstance(fed, np.ndarray) and dtype_name(fed.dtype) != wanted:
            raise BadCallError(f"{tensor.name} is fed {fed.dtype}, but the model takes {wanted}.")


def _wrapped(vector: Any) -> list[OrtValue]:
    """The items of an `OrtValueVector`."""
    return [OrtValue(item) for item in vector]


def _tensors_in(values: Sequence[OrtValue]) -> list[Value]:
    """The values as arrays, with None for a sequence or a map, which an `OrtValue` hides."""
    return [from_ortvalue(value) if value.is_tensor() else None for value in values]


def _empty_like(result: Value) -> OrtValue:
    """An `OrtValue` of a result's shape and type, in memory that onnxruntime owns."""
    return OrtValue.ortvalue_from_shape_and_type(
        np.shape(result), to_ortvalue(result).element_type()
    )


def _fill(target: OrtValue, result: Value) -> bool:
    """Copy a result into memory that the program gave for it, if there is any and it fits."""
    form = to_ortvalue(result).element_type(), np.shape(result)
    fits = target.has_value() and (target.element_type(), tuple(target.shape())) == form
    if fits:
        write_into(target, np.asarray(result))
    return bool(fits)


def _as_array(value: Any) -> Any:
    if isinstance(value, str):
        return np.array(value, object)
    return np.asarray(value) if isinstance(value, np.generic) else value


_WHY = "hand over each call"
#: `SessionHost` patches `run` itself.
PATCHES = [
    Patch(InferenceSession, "run_async", around(_run_async), _WHY),
    Patch(InferenceSession, "run_with_iobinding", around(_run_with_iobinding), _WHY),
    Patch(InferenceSession, "run_with_ort_values", around(_run_with_ort_values), _WHY),
    Patch(InferenceSession, "run_with_ortvaluevector", around(_run_with_ortvaluevector), _WHY),
]
HOST = OnnxHost()
