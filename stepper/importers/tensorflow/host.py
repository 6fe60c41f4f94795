"""Takes over the calls of TensorFlow's sessions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from stepper.engine.host import PendingCall, SessionHost, imported
from stepper.engine.run import Run
from stepper.errors import BadCallError, StepperError
from stepper.graph import Node
from stepper.importers import open_model
from stepper.values.arrays import map_nested


class TensorFlowHost(SessionHost):
    """A call that is stepped gives the program stepper's results, since a queue gives only once."""

    # The base that `Session` and `InteractiveSession` share.
    session_class = tf.compat.v1.Session.__base__

    def call(self, sess: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PendingCall:
        return PendingCall(
            partial(_start, sess, *args, **kwargs),
            partial(run, *args, **kwargs),
            is_end_of_data=lambda error: isinstance(error, tf.errors.OutOfRangeError),
        )

    def check_wrappable(self, sess: Any) -> None:
        if not hasattr(sess, "as_default"):
            raise StepperError(
                f"Cannot wrap TensorFlow's {type(sess).__name__}, since its hooks would be passed "
                "over. Run the script unmodified instead: python -m stepper SCRIPT.py"
            )

    def as_default(self, wrapper: Any) -> AbstractContextManager[object]:
        # TensorFlow's `eval` and `run` look in its own stack, which takes any object.
        entered: AbstractContextManager[object] = self.session_class.as_default(wrapper)
        return entered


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
