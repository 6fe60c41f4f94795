"""Notices that ops outside any `tf.function` keep a program from being called clean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.engine.host import HostOptions
from stepper.engine.reads import READ_METHODS, ReadWatcher
from stepper.importers.tensorflow import private
from stepper.patches import replaced
from stepper.values.dtypes import Array


@contextmanager
def noticed(interest: HostOptions, is_in_a_call: Callable[[], bool]) -> Iterator[None]:
    """Within a `with` block, note a NaN that the program reads, and functions that run eagerly."""
    run_functions_eagerly = tf.config.run_functions_eagerly

    @wraps(run_functions_eagerly)
    def watched_switch(run_eagerly: bool) -> None:
        if run_eagerly:
            interest.note_unseen(
                "tf.config.run_functions_eagerly(True) has functions run op by op, which stepper "
                "does not see. Leave it out."
            )
        run_functions_eagerly(run_eagerly)

    def floats_in(arguments: Any) -> list[Array]:
        return [] if is_in_a_call() or not tf.executing_eagerly() else _floats_in(arguments)

    reads = ReadWatcher("tensorflow", "tf.function", floats_in, interest.note_unseen)
    changes: list[tuple[Any, tuple[str, ...], Callable[..., Any]]] = [
        (tf, ("print",), reads.wrap),
        (private.EagerTensor, ("numpy", *READ_METHODS), reads.wrap),
        (
            private.ResourceVariable,
            ("numpy", "__array__", "__float__", "__repr__"),
            partial(reads.wrap, may_be_bound=True),
        ),
    ]
    with ExitStack() as undo:
        undo.enter_context(replaced(tf.config, "run_functions_eagerly", watched_switch))
        for owner, names, wrap in changes:
            for name in names:
                undo.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
        yield


def _floats_in(structure: Any) -> list[Array]:
    kinds = private.EagerTensor | private.ResourceVariable
    tensors = (each for each in tf.nest.flatten(structure) if isinstance(each, kinds))
    return [np.asarray(t.numpy()) for t in tensors if t.dtype.is_floating or t.dtype.is_complex]
