"""Proves that an optimizer's step cannot make a NaN or Inf, so that it need not be recorded.

To record a step is to copy every parameter and all of the optimizer's state. Within the bounds
below, the largest number in a step of SGD or Adam is under 1e38, and nothing is divided by zero.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from stepper.importers.torch import private
from stepper.importers.torch.recording.screen import largest

_KNOWN = (optim.SGD, optim.Adam, optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_LARGEST_VALUE, _LARGEST_SETTING, _LARGEST_BETA, _SMALLEST_EPS = 1e9, 1e3, 1 - 1e-6, 1e-16
# A root is taken of these, or of one less a power with them.
_NEVER_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "step")


def bounded_tensors(optimizer: optim.Optimizer) -> list[Tensor] | None:
    """All that the next step reads and writes, if it is sure to leave them finite."""
    groups = optimizer.param_groups
    if type(optimizer) not in _KNOWN or private.has_other_step_hooks(optimizer):
        return None
    signed: list[Any] = []
    unsigned: list[Any] = []
    for parameter in (p for group in groups for p in group["params"]):
        if (gradient := parameter.grad) is not None:
            if not (_is_plain(parameter) and _is_plain(gradient) and _is_like(gradient, parameter)):
                return None
            signed += (parameter, gradient)
            for key, value in optimizer.state.get(parameter, {}).items():
                if not _is_plain(value) or (key != "step" and not _is_like(value, parameter)):
                    return None
                (unsigned if key in _NEVER_NEGATIVE else signed).append(value)
    tensors = signed + unsigned
    if not (signed and all(map(_has_usual_settings, groups))):
        return None
    # The root of a negative number is a NaN, which is within no bound.
    roots = private.roots_of([tensor.amin() if tensor.ndim else tensor for tensor in unsigned])
    return tensors if largest(private.norms_of(tensors) + roots) <= _LARGEST_VALUE else None


def _is_plain(value: Any) -> bool:
    is_wide = type(value) in _PLAIN and value.dtype in _WIDE and value.layout is torch.strided
    return is_wide and value.numel() > 0 and not value.is_meta


def _is_like(tensor: Tensor, parameter: Tensor) -> bool:
    is_alike = tensor.shape == parameter.shape and tensor.dtype is parameter.dtype
    return is_alike and tensor.device == parameter.device


def _has_usual_settings(group: Mapping[str, Any]) -> bool:
    settings = [group.get(key, 0) for key in ("lr", "weight_decay", "momentum", "dampening")]
    return (
        all(_is_between(0, setting, _LARGEST_SETTING) for setting in settings)
        and all(_is_between(0, beta, _LARGEST_BETA) for beta in group.get("betas", ()))
        and _is_between(_SMALLEST_EPS, group.get("eps", 1), _LARGEST_SETTING)
        # These forms of the step divide by the learning rate.
        and not (group.get("capturable") or group.get("differentiable"))
    )


def _is_between(low: float, setting: Any, high: float) -> bool:
    return isinstance(setting, int | float) and low <= setting <= high
