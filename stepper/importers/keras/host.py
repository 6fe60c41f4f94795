"""Tells the importer of the framework beneath Keras what only Keras knows of its ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module

import keras

from stepper.engine.host import Host, Interest, OnCall
from stepper.importers.keras.places import is_marked, marked


@contextmanager
def described() -> Iterator[None]:
    """Within a `with` block, Keras's ops and variables have their layers, lines and names."""
    with ExitStack() as undo:
        if (name := keras.backend.backend()) in ("jax", "torch") and not is_marked():
            undo.enter_context(import_module(f"{__package__}.{name}_hooks").hooked())
        # These come last, since a marker looks at who has called it.
        undo.enter_context(marked())
        yield


class KerasHost(Host):
    """Keras makes no call of its own. Its steps are calls of TensorFlow, JAX or torch."""

    def watching(self, on_call: OnCall, interest: Interest) -> AbstractContextManager[object]:
        return described()


HOST = KerasHost()
