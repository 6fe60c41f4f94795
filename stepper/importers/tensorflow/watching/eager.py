"""Notices that ops outside any `tf.function` keep a program from being called clean."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.engine.host import Interest, replaced
from stepper.importers.tensorflow import private
from stepper.sources import SourceLine, is_users
from stepper.values.dtypes import widened

# The ways in which a program prints a tensor or a variable, or takes its numbers.
_READS = {
    private.EagerTensor: ("numpy", "__float__", "__format__", "__repr__", "__str__"),
    private.ResourceVariable: ("numpy", "__float__", "__repr__"),
}


@contextmanager
def noticed(interest: Interest, is_in_a_call: Callable[[], bool]) -> Iterator[None]:
    """Within a `with` block, note a NaN that the program reads, and functions that run eagerly."""
    run_functions_eagerly, has_read_a_nan = tf.config.run_functions_eagerly, False

    @wraps(run_functions_eagerly)
    def watched_switch(run_eagerly: bool) -> None:
        if run_eagerly:
            interest.note_unseen(
                "tf.config.run_functions_eagerly(True) has functions run op by op, which stepper "
                "does not see. Leave it out."
            )
        run_functions_eagerly(run_eagerly)

    def watching(read: Callable[..., Any]) -> Callable[..., Any]:
        # A call that gives a NaN is a finding, so this one was made outside any.
        @wraps(read)
        def watched_read(value: Any, /, *args: Any) -> Any:
            nonlocal has_read_a_nan
            frame = sys._getframe(1)
            is_watched = is_users(frame.f_code.co_filename) and not is_in_a_call()
            if is_watched and not has_read_a_nan and _holds_nan(value):
                has_read_a_nan = True
                interest.note_unseen(
                    "A NaN was made outside any tf.function, where ops are not watched, and is "
                    f"read at {SourceLine(frame.f_code.co_filename, frame.f_lineno)}\n"
                    "Put the code that computes it in a tf.function, or use Keras's predict."
                )
            return read(value, *args)

        return watched_read

    with ExitStack() as undo:
        undo.enter_context(replaced(tf.config, "run_functions_eagerly", watched_switch))
        for owner, names in _READS.items():
            for name in names:
                undo.enter_context(replaced(owner, name, watching(getattr(owner, name))))
        yield


def _holds_nan(value: Any) -> bool:
    if not ((value.dtype.is_floating or value.dtype.is_complex) and tf.executing_eagerly()):
        return False
    return bool(np.isnan(widened(np.asarray(value.numpy()))).any())
