"""Kernels for a call that runs on a CPU because its own device is missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stepper.errors import UnimplementedError
from stepper.graph import Kernel, Value


@dataclass(eq=False, slots=True)
class Masking:
    """Dropout, with the mask that another device's generator gave."""

    mask: torch.Tensor
    scale: float

    def __call__(self, value: Value) -> Sequence[Value]:
        return value * self.mask * self.scale, self.mask


@dataclass(eq=False, slots=True)
class Moved:
    """An op that ran well on another kind of device, so that its failure here is no finding."""

    compute: Kernel

    def __call__(self, *values: Value) -> Sequence[Value]:
        try:
            return self.compute(*values)
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise UnimplementedError(
                f"it ran on its own device, but not here: {reason:.200}"
            ) from error
