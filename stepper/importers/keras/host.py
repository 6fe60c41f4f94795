"""Tells the importer of the framework beneath Keras what only Keras knows of its ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import keras

from stepper.engine.host import Host, HostOptions, OnStep
from stepper.importers.keras.markers import is_marked, marked
from stepper.patches import Patch, around, patched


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
        is_tensorflow = keras.backend.backend() == "tensorflow"
        with described(), patched(PATCHES if is_tensorflow else [], options):
            yield


def _note_eager(options: HostOptions, make: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if model.run_eagerly:
        options.note_unseen(
            "With run_eagerly=True, TensorFlow runs a model op by op, which stepper does not "
            "see. Leave it out."
        )
    return make(model, *args, **kwargs)


PATCHES = [
    Patch(keras.Model, f"make_{kind}_function", around(_note_eager), "warn of run_eagerly")
    for kind in ("train", "test", "predict")
]
HOST = KerasHost()
