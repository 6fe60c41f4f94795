"""Tells the host of the framework beneath Keras where its ops come from."""

from __future__ import annotations

from contextlib import AbstractContextManager

from stepper.engine.host import Host, Interest, OnCall
from stepper.importers.keras.places import marked


class KerasHost(Host):
    """Keras makes no call of its own. Its steps are calls of TensorFlow, JAX or torch."""

    def watching(self, on_call: OnCall, interest: Interest) -> AbstractContextManager[object]:
        return marked()


HOST = KerasHost()
