"""Where states live: in the user's own tensors, and in torch's random generators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass
class VariableStore:
    tensor: Callable[[], torch.Tensor]
    #: Whether the graph updates it. Only then does a read need a copy.
    updated: bool

    def read(self) -> torch.Tensor:
        value = self.tensor().data
        return value.clone() if self.updated else value

    def write(self, value: torch.Tensor) -> None:
        # In place, as a native call would, so that views of the tensor follow. Going through
        # `data` spares the version counter, and so any backward pass that is still to come.
        with torch.inference_mode():
            self.tensor().data.copy_(value)


@dataclass(frozen=True)
class GeneratorStore:
    """A generator of the model's own, or the default one of a device."""

    source: torch.Generator | torch.device

    def read(self) -> torch.Tensor:
        if isinstance(self.source, torch.Generator):
            return self.source.get_state()
        state: torch.Tensor = torch.get_device_module(self.source).get_rng_state(self.source)
        return state

    def write(self, value: torch.Tensor) -> None:
        if isinstance(self.source, torch.Generator):
            self.source.set_state(value)
        else:
            torch.get_device_module(self.source).set_rng_state(value, self.source)

    @classmethod
    def default(cls, device: torch.device) -> GeneratorStore:
        return cls(torch.default_generator if device.type == "cpu" else device)
