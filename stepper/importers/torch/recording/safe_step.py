"""Proves that an optimizer's step cannot make a NaN or Inf, so that it need not be recorded.

To record a step is to copy every parameter and all of the optimizer's state. Within the bounds
below, the largest number in a step of SGD or Adam is under 1e38, and nothing is divided by zero.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from stepper.importers.torch import private
from stepper.importers.torch.recording.readings import Reading
from stepper.importers.torch.recording.screen import Norms

_KNOWN = (optim.SGD, optim.Adam, optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_LARGEST_VALUE, _LARGEST_SETTING, _LARGEST_BETA, _SMALLEST_EPS = 1e9, 1e3, 1 - 1e-6, 1e-16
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
    signed: list[Tensor] = []
    squares: list[Tensor] = []
    counts: list[Tensor] = []
    measured, states = weights.tensors, optimizer.state
    for group in optimizer.param_groups:
        if not _has_usual_settings(group):
            return None
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            form = _form(weight)
            if form is None or _form(gradient) != form:
                return None
            signed += (gradient,) if id(weight) in measured else (gradient, weight)
            for key, value in states.get(weight, {}).items():
                if key == "step" and _is_count(value):
                    counts.append(value)
                elif key != "step" and _form(value) == form:
                    (squares if key in _SQUARES else signed).append(value)
                else:
                    return None
    if not signed:
        return None
    sizes = private.norms_of(signed) + counts
    for square in squares:
        sizes += square.aminmax()
    return Bounds([*measured.values(), *signed, *squares, *counts], Reading(sizes), weights.reading)


def _form(value: Any) -> tuple[Any, ...] | None:
    """What a weight shares with its gradient and its state, if it is plain and wide."""
    if type(value) not in _PLAIN or value.layout is not torch.strided or value.is_meta:
        return None
    dtype, shape = value.dtype, value.shape
    return (dtype, shape, value.device) if dtype in _WIDE and 0 not in shape else None


def _is_count(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in _WIDE and not (value.ndim or value.is_meta)


def _has_usual_settings(group: Mapping[str, Any]) -> bool:
    settings = [group.get(key, 0) for key in ("lr", "weight_decay", "momentum", "dampening")]
    return (
        _are_between(0, settings, _LARGEST_SETTING)
        and _are_between(0, group.get("betas", ()), _LARGEST_BETA)
        and _are_between(_SMALLEST_EPS, [group.get("eps", 1)], _LARGEST_SETTING)
        # These forms of the step divide by the learning rate.
        and not (group.get("capturable") or group.get("differentiable"))
    )


def _are_between(low: float, settings: Any, high: float) -> bool:
    return all(isinstance(each, (int, float)) and low <= each <= high for each in settings)
