"""Takes over the calls of onnxruntime's sessions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from stepper.engine.host import PendingCall, SessionHost, imported
from stepper.engine.run import Run
from stepper.errors import BadCallError
from stepper.graph import Graph
from stepper.importers import open_model
from stepper.values.arrays import map_nested
from stepper.values.dtypes import dtype_name


class OnnxHost(SessionHost):
    """The program gets its own session's results, unless an injection stands."""

    session_class = onnxruntime.InferenceSession

    def call(self, sess: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PendingCall:
        start = partial(_start, sess, *args, **kwargs)
        natively, deliver = partial(run, *args, **kwargs), partial(map_nested, _as_array)
        return PendingCall(start, natively, prefers_native=True, deliver=deliver)


def _start(
    sess: Any,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    run_options: Any = None,
    **how: Any,
) -> Run:
    session = imported(sess, open_model)
    feeds = {
        k: v.numpy() if isinstance(v, onnxruntime.OrtValue) else v for k, v in input_feed.items()
    }
    _refuse_as_onnxruntime_would(session.graph, output_names or (), feeds)
    return session.start(list(output_names) if output_names else None, feeds, **how)


def _refuse_as_onnxruntime_would(
    graph: Graph, outputs: Sequence[str], feeds: Mapping[str, Any]
) -> None:
    """stepper would convert the dtype or fetch the tensor, and so show a run that never was."""
    for name in set(outputs) - {tensor.name for tensor in graph.outputs}:
        raise BadCallError(f"{name} is not one of the model's outputs.")
    for tensor in graph.inputs:
        fed, wanted = feeds.get(tensor.name), dtype_name(tensor.dtype)
        if isinstance(fed, np.ndarray) and dtype_name(fed.dtype) != wanted:
            raise BadCallError(f"{tensor.name} is fed {fed.dtype}, but the model takes {wanted}.")


def _as_array(value: Any) -> Any:
    if isinstance(value, str):
        return np.array(value, object)
    return np.asarray(value) if isinstance(value, np.generic) else value


HOST = OnnxHost()
