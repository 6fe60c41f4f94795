"""The Python interface: takes the user's own objects, and picks an importer for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepper import node_stepper
from stepper.importers import open_model
from stepper.run import Run
from stepper.session import BaseSession, Session


def load(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Session:
    """A session for a model file, or for an ONNX, PyTorch or TensorFlow object.

    `args` and `kwargs` are what a module or function is called with, and its default feeds.
    The options are `backward=True` for a PyTorch loss and `signature=NAME` for a SavedModel.
    """
    return Session(runtime=open_model(model, args, kwargs, **options))


class NodeStepper(node_stepper.NodeStepper):
    """Steps one call of a session: stepper's own, or TensorFlow's or onnxruntime's."""

    def __init__(
        self,
        sess: Any,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        restore_on_exit: bool = True,
        memory_limit: int | None = None,
    ) -> None:
        super().__init__(
            sess if isinstance(sess, BaseSession | Run) else load(sess),  # type: ignore[arg-type]
            fetches,
            feed_dict,
            restore_on_exit=restore_on_exit,
            memory_limit=memory_limit,
        )
