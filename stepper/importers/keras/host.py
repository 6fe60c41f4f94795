"""Tells the importer of the framework beneath Keras what only Keras knows of its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

import keras

from stepper.engine.host import Host, HostOptions, OnStep
from stepper.importers.keras.markers import is_marked, marked
from stepper.patches import replaced

_STEP_MAKERS = ("make_train_function", "make_test_function", "make_predict_function")


@contextmanager
def described() -> Iterator[None]:
    """Within a `with` block, Keras's ops and variables have their layers, lines and names."""
    with ExitStack() as undo:
        if (name := keras.backend.backend()) in ("jax", "torch") and not is_marked():
            undo.enter_context(import_module(f"{__package__}.on_{name}").hooked())
        # These come last, since a marker looks at who has called it.
        undo.enter_context(marked())
        yield


class KerasHost(Host):
    """Keras makes no call of its own. Its steps are calls of TensorFlow, JAX or torch."""

    @contextmanager
    def watching(self, on_step: OnStep, options: HostOptions) -> Iterator[None]:
        with described(), ExitStack() as undo:
            for name in _STEP_MAKERS if keras.backend.backend() == "tensorflow" else ():
                noting = _noting_eager(getattr(keras.Model, name), options)
                undo.enter_context(replaced(keras.Model, name, noting))
            yield


def _noting_eager(make_step: Callable[..., Any], options: HostOptions) -> Callable[..., Any]:
    @wraps(make_step)
    def note_eager(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model.run_eagerly:
            options.note_unseen(
                "With run_eagerly=True, TensorFlow runs a model op by op, which stepper does not "
                "see. Leave it out."
            )
        return make_step(model, *args, **kwargs)

    return note_eager


HOST = KerasHost()
