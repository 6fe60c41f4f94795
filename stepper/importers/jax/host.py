"""Takes over `jax.jit`, and the transformations that a program uses outside one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
from operator import getitem
from types import MethodType
from typing import Any, NoReturn

import jax
import numpy as np

from stepper.engine.host import Host, HostOptions, OnStep, Step
from stepper.engine.reads import NUMPY_WRITERS, READ_METHODS, ReadWatcher
from stepper.errors import StepperError
from stepper.importers.jax import jaxprs, private, values
from stepper.importers.jax.calls import EagerCall, JittedCall, through_logs
from stepper.importers.jax.recorder import Recording
from stepper.internal_errors import guard
from stepper.patches import Patch, around, patched, replaced
from stepper.sources import belongs_to, is_users

# These return a function. Outside any `jit`, each call of it is one of the program's.
_DERIVATIVES = ("grad", "value_and_grad", "jacfwd", "jacrev", "jacobian", "hessian", "pmap")
# These run a function, and have a number only if that is jitted or takes a gradient.
_LOOPS = ("scan", "while_loop", "fori_loop", "map", "cond", "switch")
# `np.asarray` takes an array's buffer, which has a method from Python 3.12 on.
_READS = (*READ_METHODS, "item", "tolist", *(["__buffer__"] if sys.version_info >= (3, 12) else []))


class JaxHost(Host):
    """Watches a JAX program. A screened copy of each call runs beside it, or in its place."""

    _watcher: _Watcher | None = None

    def as_one_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a library's function so that it counts as one call, although it is not jitted."""
        return function if self._watcher is None else _Watched(self._watcher.always, function)

    @contextmanager
    def watching(self, on_step: OnStep, options: HostOptions) -> Iterator[None]:
        watcher = _Watcher(on_step, options)
        is_on = not options.module_class
        with (
            replaced(self, "_watcher", watcher if is_on else None),
            patched(PATCHES if is_on else [], watcher),
        ):
            yield


class _Watcher:
    """Makes the program's calls. A method for a kind of call takes `function, args, kwargs`."""

    def __init__(self, on_step: OnStep, options: HostOptions) -> None:
        self._on_step = on_step
        self._options = options
        self._jitted_names: set[str] = set()
        self._reads = ReadWatcher("jax", "jax.jit", values.floats_in, options.note_unseen)

    def watching_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        return self._reads.wrap(read)

    def watching_jit(self, jit: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(jit)
        def watched_jit(*function: Any, **options: Any) -> Any:
            if not function:
                return partial(watched_jit, **options)
            jitted, maker = jit(*function, **options), sys._getframe(1).f_code
            if belongs_to(maker.co_filename, "jax"):
                return jitted
            if maker.co_name == "<module>" and not is_users(maker.co_filename):
                return _Jitted(partial(self._jitted, is_librarys=True), jitted)
            with guard:
                self._jitted_names.add(private.name_of(jitted))
            return _Jitted(self._jitted, jitted)

        return watched_jit

    def _jitted(self, jitted: Any, args: Any, kwargs: Any, is_librarys: bool = False) -> Any:
        if jax.config.jax_disable_jit:
            return (self.loop if is_librarys else self.always)(jitted, args, kwargs)
        call = JittedCall(jitted, args, kwargs, self._options)
        # What a library compiles as it is imported is mostly a helper, and not a step.
        is_helper = is_librarys and call.screening is not None and not call.screening.takes_gradient
        return call.hand_over(self._on_step, only_sets_up=True if is_helper else None)

    def always(self, function: Any, args: Any, kwargs: Any) -> Any:
        return EagerCall(function, args, kwargs, self._options).hand_over(self._on_step)

    def mapped(self, function: Any, args: Any, kwargs: Any) -> Any:
        call = EagerCall(function, args, kwargs, self._options)
        if not self._holds_a_call(call.recording):
            return call.recording.returned
        return call.hand_over(self._on_step)

    def loop(self, function: Any, args: Any, kwargs: Any) -> Any:
        call = EagerCall(function, args, kwargs, self._options)
        # JAX programs make their data with loops too.
        return call.hand_over(self._on_step, only_sets_up=not self._holds_a_call(call.recording))

    def _holds_a_call(self, recording: Recording) -> bool:
        return any(
            "jvp" in private.transforms_of(equation)
            or (equation.primitive.name == "jit" and equation.params["name"] in self._jitted_names)
            for equation in jaxprs.equations_in(recording.function.jaxpr.jaxpr)
        )

    def precompiled(self, call: Any, args: Any, kwargs: Any) -> Any:
        return self._on_step(
            Step(
                _refuse_precompiled,
                partial(call, *args, **kwargs),
                real_results=lambda returned: [*map(values.to_numpy, jax.tree.leaves(returned))],
            )
        )


class _Watched:
    """Stands in for a transformed function, with all its attributes, such as `lower`."""

    def __init__(self, make_call: Callable[..., Any], function: Any) -> None:
        update_wrapper(self, function, updated=())
        self._make_call, self._function = make_call, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if private.is_outermost():
            with guard:
                return self._make_call(self._function, args, kwargs)
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is to open without stepper, and a copy is to be watched like the original.
        return getitem, ([self._function], 0)

    def __deepcopy__(self, memo: object) -> _Watched:
        return self

    def __repr__(self) -> str:
        return repr(self._function)


class _Jitted(_Watched):
    """From Python 3.12, `isinstance(f, jax.stages.Wrapped)` looks for these in the class."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function.trace(*args, **kwargs)


def _runs(make_call: Callable[..., Any]) -> Callable[..., Any]:
    """The `wrap` for a function whose outermost calls go to this method of the `_Watcher`."""
    return lambda watcher, function: _Watched(partial(make_call, watcher), function)


def _returns(make_call: Callable[..., Any]) -> Callable[..., Any]:
    """The `wrap` for a transformation, such as `grad`, which returns such a function."""

    def transform(watcher: _Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _runs(make_call)(watcher, original(*args, **kwargs))

    return around(transform)


def _refuse_precompiled(**how: Any) -> NoReturn:
    raise StepperError("It was compiled ahead of time. Call the jitted function itself.")


_A_CALL, _A_READ = "hand over each call", "notice a NaN that no watched call made"
PATCHES = [
    Patch(jax, "jit", _Watcher.watching_jit, _A_CALL),
    *(Patch(jax, name, _returns(_Watcher.always), _A_CALL) for name in _DERIVATIVES),
    Patch(jax, "jvp", _runs(_Watcher.always), _A_CALL),
    Patch(jax, "vmap", _returns(_Watcher.mapped), "hand over a call around a jitted function"),
    *(Patch(jax.lax, name, _runs(_Watcher.loop), "check a loop outside jit") for name in _LOOPS),
    Patch(jax.stages.Compiled, "__call__", _runs(_Watcher.precompiled), "look at its results"),
    *(Patch(private.ARRAY, name, _Watcher.watching_read, _A_READ) for name in _READS),
    *(Patch(np, name, _Watcher.watching_read, _A_READ) for name in NUMPY_WRITERS),
    Patch(jax, "device_get", _Watcher.watching_read, _A_READ),
    Patch(
        private.CALLBACKS,
        "pure_callback_impl",
        lambda watcher, original: through_logs(original),
        "call a callback no more often than the program does",
    ),
]
HOST = JaxHost()
