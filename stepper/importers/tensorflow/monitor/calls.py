"""Takes over a program's outermost `tf.function` calls, and notices what runs outside any."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.reads import NUMPY_WRITERS, READ_METHODS, ReadWatcher
from stepper.errors import BadCallError, StepperError
from stepper.importers.tensorflow import gradients, private
from stepper.importers.tensorflow.monitor.execution import FinishedCall, WatchedFunction
from stepper.importers.tensorflow.monitor.replay import Replay, SessionCache
from stepper.importers.tensorflow.private import context, script_ops
from stepper.importers.tensorflow.values import from_eager
from stepper.internal_errors import forward, guard, raise_in_program
from stepper.patches import Patch, patched
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float, widened

_EAGER = (
    "A tf.GradientTape outside any tf.function runs op by op, which stepper does not see. Put "
    "@tf.function on the function that makes the training step, and leave out run_eagerly."
)


class _Known(NamedTuple):
    """What is kept on a concrete function, so that it lives as long."""

    watcher: FunctionCalls
    function: WatchedFunction
    sessions: SessionCache


class _Thread(threading.local):
    #: The concrete function that is about to run, and how many of its inputs are not captured.
    next_call: tuple[Any, int] | None = None
    #: Whether what runs now is part of another call, or stepper's own.
    is_inside = False


class FunctionCalls:
    """Hands each call to `on_step`, after TensorFlow has made it."""

    def __init__(self, on_step: OnStep, options: HostOptions) -> None:
        self._on_step, self._options = on_step, options
        self._thread = _Thread()
        self._has_told = False
        self._reads = ReadWatcher("tensorflow", "tf.function", self._floats_in, options.note_unseen)
        #: The last call that failed, which is a finding only if its error ends the program.
        self._failed: tuple[BaseException, Step] | None = None

    @contextmanager
    def taken_over(self) -> Iterator[None]:
        """Watch the calls for the length of a `with` block."""
        with gradients.noted(), patched(PATCHES, self):
            yield

    def finish(self, error: BaseException | None) -> None:
        """The program has ended. If a call's error did that, hand the call over."""
        failed, self._failed = self._failed, None
        while failed is not None and error is not None:
            if error is failed[0]:
                with suppress(type(error)):
                    self._call_inside(self._on_step, failed[1])
                return
            error = error.__cause__ or error.__context__
        self._count_failed(failed)

    def _count_failed(self, failed: tuple[BaseException, Step] | None) -> None:
        if failed is not None:
            self._on_step(Step(failed[1].open, lambda: None, "clean"))

    def _call_inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_inside, self._thread.is_inside = self._thread.is_inside, True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_inside = was_inside

    def _note_function(
        self, original: Callable[..., Any], concrete: Any, tensor_inputs: Any, captured_inputs: Any
    ) -> Any:
        self._thread.next_call = concrete, len(tensor_inputs)
        try:
            return original(concrete, tensor_inputs, captured_inputs)
        finally:
            self._thread.next_call = None

    def _call_function(
        self, original: Callable[..., Any], runtime: Any, name: bytes, inputs: Any, count: int
    ) -> Any:
        next_call, natively = (
            self._thread.next_call,
            partial(original, runtime, name, inputs, count),
        )
        if self._thread.is_inside or next_call is None:
            return natively()
        if name != next_call[0].name:
            # Under a tape it runs in another form, which returns all that its gradient needs.
            return natively() if self._has_told else self._pass_eager_step(natively, None)
        return self._call_inside(self._make_call, *next_call, inputs, natively) or None

    def _make_call(
        self, concrete: Any, count: int, inputs: Sequence[Any], natively: Callable[[], Any]
    ) -> Any:
        options = self._options
        known: _Known | None = vars(concrete).get("_stepper")
        if known is None or known.watcher is not self:
            screens = not (options.is_stepped or options.checksums)
            function = WatchedFunction(concrete, inputs, screens=screens)
            known = concrete._stepper = _Known(self, function, SessionCache())
        function, start = known.function, partial(known.sessions.start, concrete, inputs, count)
        if function.only_sets_up:
            return natively()
        if options.checksums:
            return self._on_step(Step(start, natively, real_results=_arrays))
        failed, self._failed = self._failed, None
        self._count_failed(failed)
        with function.lock if function.needs_lock else nullcontext():
            call = function.execute(inputs, is_skipped=options.skips_next())
            self._hand_over(concrete, function, call, Replay(function, call, start))
        if call.error is not None:
            raise_in_program(call.error)
        return call.outputs

    def _hand_over(
        self, concrete: Any, function: WatchedFunction, call: FinishedCall, replay: Replay
    ) -> None:
        has_run_out = _is_end_of_data(call.error)
        if has_run_out and not call.has_taken_data:
            return
        is_whole = call.error is None or has_run_out
        is_nonfinite = (
            is_whole
            and call.before is not None
            and not call.is_clean
            and _has_new_nan(call.outputs, call.before, function.updated.read(call.inputs))
        )
        recorded = Step(
            replay.start,
            replay.let_stand,
            "clean" if call.is_clean else "nonfinite" if is_nonfinite else "suspect",
            call.stats,
            prefers_native=True,
            extent="whole" if is_whole else "failed",
            has_error=call.error is not None,
            finite_results=replay.finite_results,
            is_end_of_data=_is_end_of_data,
            write_back=partial(replay.take, dtypes=[t.dtype for t in concrete.graph.outputs]),
        )
        if call.error is None or has_run_out or self._options.stops_at_errors:
            self._on_step(recorded)
        else:
            self._failed = call.error, recorded

    def _take_gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, *args: Any, **kwargs: Any
    ) -> Any:
        natively = partial(self._call_inside, original, tape, target, *args, **kwargs)
        if self._thread.is_inside or not tf.executing_eagerly():
            return original(tape, target, *args, **kwargs)
        return self._pass_eager_step(natively, target)

    def _pass_eager_step(self, natively: Callable[[], Any], loss: Any) -> Any:
        """It cannot be stepped, and is said to be so at once. Its loss is looked at."""
        has_told, self._has_told = self._has_told, True
        if self._options.is_stepped and has_told:
            return natively()
        if not (has_told or self._options.is_stepped):
            self._options.tell(_EAGER)
        return self._on_step(
            Step(self._refuse_eager_step, natively, real_results=lambda _: _arrays(loss))
        )

    def _refuse_eager_step(self, **how: Any) -> NoReturn:
        # The prompt lets a bad call go by, and so lives to see the program's other calls.
        raise (BadCallError if self._options.is_stepped else StepperError)(_EAGER)

    def _run_functions_eagerly(self, original: Callable[..., Any], run_eagerly: bool) -> None:
        if run_eagerly:
            self._options.note_unseen(
                "tf.config.run_functions_eagerly(True) has functions run op by op, which stepper "
                "does not see. Leave it out."
            )
        original(run_eagerly)

    def _watching_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        return self._reads.wrap(read)

    def _watching_variable_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        return self._reads.wrap(read, may_be_bound=True)

    def _floats_in(self, arguments: Any) -> list[Array]:
        """The float tensors among a read's arguments, unless the read is part of a call."""
        if self._thread.is_inside or not tf.executing_eagerly():
            return []
        kinds = private.EagerTensor | private.ResourceVariable
        tensors = (each for each in tf.nest.flatten(arguments) if isinstance(each, kinds))
        return [np.asarray(t.numpy()) for t in tensors if t.dtype.is_floating or t.dtype.is_complex]


def _through(hook: Callable[..., Any]) -> Callable[..., Any]:
    """As `around`, with an error in the hook told apart from one in the original."""

    def wrap(calls: FunctionCalls, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            with guard:
                return hook(calls, forwarded, *args, **kwargs)

        forwarded = partial(forward, original)
        return method

    return wrap


def _is_end_of_data(error: BaseException | None) -> bool:
    return isinstance(error, tf.errors.OutOfRangeError)


def _arrays(returned: Any) -> list[Any]:
    flat = tf.nest.flatten(returned, expand_composites=True)
    return [from_eager(tensor) for tensor in flat if isinstance(tensor, tf.Tensor)]


def _has_new_nan(outputs: Sequence[Any], before: Sequence[Any], after: Sequence[Any]) -> bool:
    """Whether a call gave a NaN, or added one to a variable, which may be unfilled in part."""
    changes = zip(map(_count_nans, before), map(_count_nans, after), strict=True)
    return bool(_count_nans(outputs)) or any(old < new for old, new in changes)


def _count_nans(tensors: Any) -> int:
    arrays = arrays_in(_arrays(tensors))
    return sum(int(np.isnan(widened(array)).sum()) for array in arrays if is_float(array.dtype))


_HOOKS: list[tuple[Any, str, Callable[..., Any], str]] = [
    (private.ConcreteFunction, private.CALL_FLAT, FunctionCalls._note_function, "find what runs"),
    (context.Context, "call_function", FunctionCalls._call_function, "hand over each call"),
    (script_ops.FuncRegistry, "__call__", FunctionCalls._call_inside, "know a py_function's calls"),
    (tf.GradientTape, "gradient", FunctionCalls._take_gradient, "notice training outside a call"),
    (tf.config, "run_functions_eagerly", FunctionCalls._run_functions_eagerly, "warn of it"),
]
_A_READ = "notice a NaN that no watched call made"
PATCHES = [
    *(Patch(owner, name, _through(hook), why) for owner, name, hook, why in _HOOKS),
    *(Patch(np, name, FunctionCalls._watching_read, _A_READ) for name in NUMPY_WRITERS),
    Patch(tf, "print", FunctionCalls._watching_read, _A_READ),
    *(
        Patch(private.EagerTensor, name, FunctionCalls._watching_read, _A_READ)
        for name in ("numpy", *READ_METHODS)
    ),
    *(
        Patch(private.ResourceVariable, name, FunctionCalls._watching_variable_read, _A_READ)
        for name in ("numpy", "__array__", "__float__", "__repr__")
    ),
]
