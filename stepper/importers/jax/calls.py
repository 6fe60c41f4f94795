"""Turns each call of a watched JAX program into a `Step`, jitted or not.

A call can be run in three ways: by the program's own function, by its screened form, and node by
node. So that a `pure_callback` with state runs only as often as in the plain program, the program's
own run logs its results, and the other two read that log.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, wraps
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.importers.jax import jaxprs, private, values
from stepper.importers.jax.backend import JaxBackend
from stepper.importers.jax.builder import JaxprBuilder
from stepper.importers.jax.locations import noting_locations
from stepper.importers.jax.recorder import is_result, record
from stepper.importers.jax.screen import ScreenedFunction
from stepper.importers.jax.signatures import Argument, NamedJaxpr, of_jitted
from stepper.internal_errors import forward
from stepper.saving.kernels import CROSS_DEVICE_TOLERANCE, TOLERANCE, OpCall, StoredResults
from stepper.training import StepStats

# So many functions, each with one set of shapes, keep their graphs and their screened forms.
_MOST_KEPT = 64


class JaxCall(ABC):
    """One call. It is screened or stepped only if that is asked for."""

    function: NamedJaxpr

    def __init__(self, options: HostOptions) -> None:
        self._options = options
        self._callbacks = CallbackLog()
        self._stats = StepStats()

    def hand_over(self, on_step: OnStep, only_sets_up: bool | None = None) -> Any:
        """Give the call to `on_step`, and return what the program is to get.

        A call that `only_sets_up`, as an initializer does, gets no number. If that is None, the
        jaxpr decides.
        """
        if only_sets_up is None:
            only_sets_up = self.screening is not None and self.screening.only_sets_up
        # The prompt opens at the first call that does more than set up.
        if only_sets_up and self._options.is_stepped:
            return self._returned
        step = Step(
            self._start,
            lambda: self._returned,
            prefers_native=self._is_repeatable,
            deliver=self._deliver,
            real_results=lambda returned: [*map(values.to_numpy, self._flatten(returned))],
            looks_clean=self._looks_clean,
            stats=self._stats,
            only_sets_up=only_sets_up,
        )
        if self._options.is_stepped and self.screening is not None:
            # The prompt never screens a call, but its `trend` needs the history.
            with suppress(jax.errors.JaxRuntimeError):
                is_skipped = self._options.skips_next()
                self.screening.measure(self._screened_arguments, self._stats, is_skipped=is_skipped)
        with self._callbacks.reading():
            return on_step(step)

    @property
    @abstractmethod
    def screening(self) -> ScreenedFunction | None:
        """The function's screened form, or None if stepper cannot step the function."""

    @property
    def _is_repeatable(self) -> bool:
        return self.screening is None or self.screening.is_repeatable

    def _start(self, **how: Any) -> Run:
        return Session(self._backend).start(**how)

    def _deliver(self, results: Sequence[Any]) -> Any:
        outputs, kinds = self._backend.graph.outputs, self.function.jaxpr.out_avals
        return self._unflatten([*map(values.for_the_program, results, outputs, kinds)])

    def _looks_clean(self) -> bool:
        if self.screening is None or not self.screening.is_repeatable:
            return False
        try:
            results = self.screening.run(self._screened_arguments, self._stats)
        except jax.errors.JaxRuntimeError:
            # It needs more memory than the program's own form, and stepping can do with less.
            return False
        return results is not None and self._matches_own_run(self.screening, results)

    def _matches_own_run(self, screening: ScreenedFunction, results: Sequence[Any]) -> bool:
        """Whether the program's own results are as finite as those of the screened form."""
        return screening.compare(self._flatten(self._returned), results).are_as_finite

    @cached_property
    def _returned(self) -> Any:
        return self._make()

    @cached_property
    def _backend(self) -> JaxBackend:
        return self._open()

    @abstractmethod
    def _make(self) -> Any:
        """What the program's own call returns."""

    @abstractmethod
    def _open(self) -> JaxBackend: ...

    @property
    @abstractmethod
    def _screened_arguments(self) -> Sequence[Any]: ...

    @abstractmethod
    def _flatten(self, returned: Any) -> Sequence[Any]: ...

    @abstractmethod
    def _unflatten(self, results: Sequence[Any]) -> Any: ...


class JittedCall(JaxCall):
    """A call of a function that was given to `jax.jit`. It has not run yet."""

    def __init__(
        self, jitted: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], options: HostOptions
    ) -> None:
        super().__init__(options)
        self._jitted, self._args, self._kwargs = jitted, args, kwargs
        with noting_locations():
            self._staged = private.stage(jitted, args, kwargs)
        self.function, self._screening = _prepared(self._staged.jaxpr)
        self._donated = [*compress(self._staged.arguments, self._staged.donated)]
        self._calls_back = self.screening is not None and self.screening.calls_back
        self._is_open = False

    @property
    def screening(self) -> ScreenedFunction | None:
        return self._screening

    def hand_over(self, on_step: OnStep, only_sets_up: bool | None = None) -> Any:
        returned = super().hand_over(on_step, only_sets_up)
        # Not before, so that after a finding the program still has the state that it began with.
        values.donate(compress(self._donated, self.screening.deletes if self.screening else ()))
        return returned

    def _make(self) -> Any:
        args, kwargs, donated = self._args, self._kwargs, self._donated
        if donated and (self._is_open or self._calls_back):
            copies = {id(each): values.copy_of(each) for each in donated}
            args, kwargs = jax.tree.map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
            donated = [copies[id(each)] for each in donated]
        with self._callbacks.writing():
            returned = forward(self._jitted, *args, **kwargs)
            if self._calls_back:
                forward(jax.block_until_ready, returned)
        if self.screening is not None:
            self.screening.deletes = [not values.is_alive(each) for each in donated]
        return returned

    def _looks_clean(self) -> bool:
        if self._calls_back and self._is_repeatable:
            # The program's own run goes first, since it is the one to fill the log.
            _ = self._returned
        return super()._looks_clean()

    def _open(self) -> JaxBackend:
        self._is_open, staged = True, self._staged
        # Under `check` the program's own run does the printing, if there can be such a run.
        prints = self._options.is_stepped or not self._is_repeatable
        return JaxBackend(self.function, staged.arguments, _built(staged.jaxpr, prints))

    def _matches_own_run(self, screening: ScreenedFunction, results: Sequence[Any]) -> bool:
        if screening.stands_in:
            self._returned = self._unflatten(results)
            return True
        has_stood_in = screening.has_stood_in
        agreement = screening.compare(self._flatten(self._returned), results)
        if has_stood_in and not agreement.are_same:
            self._options.tell(
                f"Watching has changed how {self.function.name} rounds in some recent calls. "
                "From here on it changes nothing, and is slower."
            )
        return agreement.are_as_finite

    @property
    def _screened_arguments(self) -> Sequence[Any]:
        return [*self._staged.arguments]

    def _flatten(self, returned: Any) -> Sequence[Any]:
        return [*self._staged.results_tree.flatten_up_to(returned)]

    def _unflatten(self, results: Sequence[Any]) -> Any:
        return self._staged.results_tree.unflatten(results)


class EagerCall(JaxCall):
    """A call outside any `jit`, which has run and was recorded."""

    def __init__(self, function: Any, args: Any, kwargs: Any, options: HostOptions) -> None:
        super().__init__(options)
        with noting_locations(), self._callbacks.writing():
            self.recording = record(function, args, kwargs)
            self.function = self.recording.function
            if jaxprs.calls_back(self.function.jaxpr.jaxpr):
                forward(jax.block_until_ready, self.recording.returned)

    @cached_property
    def screening(self) -> ScreenedFunction | None:
        return _screening_like(_Shaped(self.recording.shape, self.function))

    def _make(self) -> Any:
        return self.recording.returned

    def _open(self) -> JaxBackend:
        built = JaxprBuilder(self.function, prints=False)
        return JaxBackend(self.function, self.recording.arguments, built)

    @property
    def _is_repeatable(self) -> bool:
        return True

    @property
    def _screened_arguments(self) -> Sequence[Any]:
        return [*self.function.jaxpr.consts, *self.recording.arguments]

    def _flatten(self, returned: Any) -> Sequence[Any]:
        return [*filter(is_result, jax.tree.leaves(returned))]

    def _unflatten(self, results: Sequence[Any]) -> Any:
        remaining = iter(results)
        return jax.tree.map(lambda old: next(remaining) if is_result(old) else old, self._returned)


@lru_cache(_MOST_KEPT)
def _prepared(jaxpr: ClosedJaxpr) -> tuple[NamedJaxpr, ScreenedFunction | None]:
    function = of_jitted(jaxpr)
    return function, _screening(function)


@lru_cache(_MOST_KEPT)
def _built(jaxpr: ClosedJaxpr, prints: bool) -> JaxprBuilder:
    return JaxprBuilder(of_jitted(jaxpr), prints=prints)


@dataclass(frozen=True)
class _Shaped:
    shape: Hashable
    function: NamedJaxpr = field(compare=False)


@lru_cache(_MOST_KEPT)
def _screening_like(recorded: _Shaped) -> ScreenedFunction | None:
    """The screened form for a recording, shared by all that differ only in their values.

    Scalars such as a learning rate change from call to call, so they become arguments.
    """
    jaxpr = recorded.function.jaxpr.jaxpr
    opened = private.new_jaxpr((), [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
    arguments = [*(Argument("number") for _ in jaxpr.constvars), *recorded.function.arguments]
    return _screening(
        recorded.function._replace(jaxpr=ClosedJaxpr(opened, ()), arguments=arguments)
    )


def _screening(function: NamedJaxpr) -> ScreenedFunction | None:
    try:
        return ScreenedFunction(function)
    except StepperError:
        # Opening the call raises it again, for the user to see.
        return None


# Callbacks run on XLA's threads, so these cannot be local to the caller's.
_writing: list[CallbackLog] = []
_reading: list[CallbackLog] = []


class CallbackLog:
    """The arguments and results of each `pure_callback` in one call. They run on XLA's threads."""

    def __init__(self) -> None:
        self.cases: dict[Any, list[OpCall]] = defaultdict(list)

    def writing(self) -> AbstractContextManager[None]:
        """A `with` block for the program's own run. Its callbacks must have ended with it."""
        return _listed(self, _writing)

    def reading(self) -> AbstractContextManager[None]:
        """A `with` block in which a callback is called only with arguments that are new."""
        return _listed(self, _reading)

    def recall(self, callback: Any, arguments: Sequence[Any]) -> OpCall | None:
        """The next logged call with these arguments, up to rounding, or None if there is none."""
        cases = self.cases.get(callback, [])
        lookup = StoredResults(cases, np.asarray)
        case = lookup.find(arguments, TOLERANCE) or lookup.find(arguments, CROSS_DEVICE_TOLERANCE)
        # A loop may pass the same arguments many times, and get another result each time.
        cases.sort(key=lambda each: each is case)
        return case


@contextmanager
def _listed(log: CallbackLog, logs: list[CallbackLog]) -> Iterator[None]:
    logs.append(log)
    try:
        yield
    finally:
        logs.remove(log)


def through_logs(run_callback: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function by which JAX runs every `pure_callback`."""

    @wraps(run_callback)
    def run_or_recall(*arguments: Any, callback: Any, **how: Any) -> Any:
        writing = [*_writing]
        for log in [] if writing else [*_reading]:
            if case := log.recall(callback, arguments):
                return case.results
        results = run_callback(*arguments, callback=callback, **how)
        for log in writing:
            # XLA uses the arguments' memory again.
            log.cases[callback].append(
                OpCall([*map(np.array, arguments)], [*map(np.array, results)])
            )
        return results

    return run_or_recall
