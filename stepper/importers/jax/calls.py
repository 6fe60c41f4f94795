"""A program's calls, as whoever watches it gets them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.importers.jax import jaxprs, private, values
from stepper.importers.jax.backend import JaxBackend
from stepper.importers.jax.builder import Builder
from stepper.importers.jax.callbacks import CallbackLog
from stepper.importers.jax.recorder import is_result, record
from stepper.importers.jax.screening import Screening
from stepper.importers.jax.signatures import Function, of_jitted
from stepper.importers.jax.tracing import noting_places
from stepper.internal_errors import forward

# So many functions, each with one set of shapes, keep their graphs and their screened forms.
_MOST_KEPT = 64


class Call(ABC):
    """One call. It is screened or stepped only if that is asked for."""

    function: Function

    def __init__(self, interest: HostOptions) -> None:
        self._interest = interest
        self._callbacks = CallbackLog()

    def hand_over(self, on_call: OnStep, only_sets_up: bool | None = None) -> Any:
        """What the program gets. Unless `only_sets_up` is given, the jaxpr decides that."""
        if only_sets_up is None:
            only_sets_up = self.screening is not None and self.screening.only_sets_up
        # The prompt opens at the first call that does more than set up.
        if only_sets_up and self._interest.is_stepped:
            return self._returned
        pending = Step(
            self._start,
            lambda: self._returned,
            prefers_native=self._is_repeatable,
            deliver=self._deliver,
            real_results=lambda returned: [*map(values.to_numpy, self._flatten(returned))],
            looks_clean=self._looks_clean,
            only_sets_up=only_sets_up,
        )
        with self._callbacks.reading():
            return on_call(pending)

    @property
    @abstractmethod
    def screening(self) -> Screening | None:
        """None if the function cannot be stepped."""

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
            results = self.screening.run(self._screened_arguments)
        except jax.errors.JaxRuntimeError:
            # It needs more memory than the program's own form, and stepping can do with less.
            return False
        return results is not None and self._is_borne_out(self.screening, results)

    def _is_borne_out(self, screening: Screening, results: Sequence[Any]) -> bool:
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


class JittedCall(Call):
    """A call of a function that was given to `jax.jit`. It has not run yet."""

    def __init__(
        self, jitted: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], interest: HostOptions
    ) -> None:
        super().__init__(interest)
        self._jitted, self._args, self._kwargs = jitted, args, kwargs
        with noting_places():
            self._staged = private.stage(jitted, args, kwargs)
        self.function, self._screening = _prepared(self._staged.jaxpr)
        self._donated = [*compress(self._staged.arguments, self._staged.donated)]
        self._calls_back = self.screening is not None and self.screening.calls_back
        self._is_open = False

    @property
    def screening(self) -> Screening | None:
        return self._screening

    def hand_over(self, on_call: OnStep, only_sets_up: bool | None = None) -> Any:
        returned = super().hand_over(on_call, only_sets_up)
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
        prints = self._interest.is_stepped or not self._is_repeatable
        return JaxBackend(self.function, staged.arguments, _built(staged.jaxpr, prints))

    def _is_borne_out(self, screening: Screening, results: Sequence[Any]) -> bool:
        if screening.stands_in:
            self._returned = self._unflatten(results)
            return True
        has_stood_in = screening.has_stood_in
        likeness = screening.compare(self._flatten(self._returned), results)
        if has_stood_in and not likeness.are_same:
            self._interest.tell(
                f"Watching has changed how {self.function.name} rounds in some recent calls. "
                "From here on it changes nothing, and is slower."
            )
        return likeness.are_as_finite

    @property
    def _screened_arguments(self) -> Sequence[Any]:
        return [*self._staged.arguments]

    def _flatten(self, returned: Any) -> Sequence[Any]:
        return [*self._staged.results_tree.flatten_up_to(returned)]

    def _unflatten(self, results: Sequence[Any]) -> Any:
        return self._staged.results_tree.unflatten(results)


class EagerCall(Call):
    """A call outside any `jit`, which has run and was recorded."""

    def __init__(self, function: Any, args: Any, kwargs: Any, interest: HostOptions) -> None:
        super().__init__(interest)
        with noting_places(), self._callbacks.writing():
            self.recording = record(function, args, kwargs)
            self.function = self.recording.function
            if jaxprs.calls_back(self.function.jaxpr.jaxpr):
                forward(jax.block_until_ready, self.recording.returned)

    @cached_property
    def screening(self) -> Screening | None:
        return _screening_like(_Shaped(self.recording.shape, self.function))

    def _make(self) -> Any:
        return self.recording.returned

    def _open(self) -> JaxBackend:
        built = Builder(self.function, prints=False)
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
def _prepared(jaxpr: ClosedJaxpr) -> tuple[Function, Screening | None]:
    function = of_jitted(jaxpr)
    return function, _screening(jaxpr, [argument.is_trained for argument in function.arguments])


@lru_cache(_MOST_KEPT)
def _built(jaxpr: ClosedJaxpr, prints: bool) -> Builder:
    return Builder(of_jitted(jaxpr), prints=prints)


@dataclass(frozen=True)
class _Shaped:
    shape: Hashable
    function: Function = field(compare=False)


@lru_cache(_MOST_KEPT)
def _screening_like(recorded: _Shaped) -> Screening | None:
    """A recording's numbers, such as a learning rate, change from call to call. So they go in."""
    jaxpr = recorded.function.jaxpr.jaxpr
    opened = private.new_jaxpr((), [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
    trained = [argument.is_trained for argument in recorded.function.arguments]
    return _screening(ClosedJaxpr(opened, ()), [False] * len(jaxpr.constvars) + trained)


def _screening(jaxpr: ClosedJaxpr, trained: Sequence[bool]) -> Screening | None:
    try:
        return Screening(jaxpr, trained)
    except StepperError:
        # Opening the call raises it again, for the user to see.
        return None
