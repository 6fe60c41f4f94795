"""Proves that an optimizer's step cannot make a NaN or Inf, so that it need not be recorded.

To record a step is to copy every parameter and all of the optimizer's state. Within the bounds
below, the largest number in a step of SGD or Adam is under 1e38, and nothing is divided by zero.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, optim

from stepper.importers.torch import private
from stepper.importers.torch.recording.readings import Reading
from stepper.importers.torch.recording.screen import Norms, are_usual

_KNOWN = (optim.SGD, optim.Adam, optim.AdamW)
_form_of = attrgetter("dtype", "shape", "device")
_LARGEST_VALUE = 1e9
#: The least and the most of each setting.
_SETTINGS = {
    **dict.fromkeys(("lr", "weight_decay", "momentum", "dampening"), (0, 1e3)),
    "betas": (0, 1 - 1e-6),
    "eps": (1e-16, 1e3),
}
# A root is taken of these.
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq")


class Bounds(NamedTuple):
    """The sizes of all that a step reads and writes. They stay on their device until asked."""

    tensors: list[Tensor]
    sizes: Reading
    weights: Reading

    @property
    def hold(self) -> bool:
        """Whether the step is sure to leave its tensors finite."""
        sizes = self.sizes.values + self.weights.values
        # Only the least of some squares, or a count of steps, can be below 0.
        return math.isfinite(sum(sizes)) and 0 <= min(sizes) <= max(sizes) <= _LARGEST_VALUE


def bounds_of(optimizer: optim.Optimizer, weights: Norms) -> Bounds | None:
    """The bounds of the next step, if it is of a known kind. `weights` are measured already."""
    if type(optimizer) not in _KNOWN or private.has_other_step_hooks(optimizer):
        return None
    groups, states = optimizer.param_groups, optimizer.state
    trained = [w for group in groups for w in group["params"] if w.grad is not None]
    signed = [weight for weight in trained if id(weight) not in weights.tensors]
    squares: list[Tensor] = []
    counts: list[Tensor] = []
    for weight in trained:
        state = {**states.get(weight, {}), None: weight.grad}
        if not are_usual([weight, *state.values()]):
            return None
        form = _form_of(weight)
        for key, value in state.items():
            if key == "step" and not value.ndim:
                counts.append(value)
            elif key != "step" and _form_of(value) == form and value.numel():
                (squares if key in _SQUARES else signed).append(value)
            else:
                return None
    if not (trained and all(map(_has_usual_settings, groups))):
        return None
    sizes = private.norms_of(signed) + counts
    for square in squares:
        sizes += square.aminmax()
    tensors = [*weights.tensors.values(), *signed, *squares, *counts]
    return Bounds(tensors, Reading(sizes), weights.reading)


def _has_usual_settings(group: Mapping[str, Any]) -> bool:
    for key, (low, high) in _SETTINGS.items():
        value = group.get(key, low)
        for setting in value if key == "betas" and key in group else (value,):
            if not (isinstance(setting, (int, float)) and low <= setting <= high):
                return False
    # These forms of the step divide by the learning rate.
    return not (group.get("capturable") or group.get("differentiable"))
