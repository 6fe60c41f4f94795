"""An optimizer's step that runs unrecorded, and is taken back and recorded only if it is wanted.

The step is often more than half of a call's ops. For torch's own optimizers it follows from the
parameters, their gradients and the state alone, so copies of those can stand in for a tape.
"""

from __future__ import annotations

import torch
from torch import optim

from stepper.importers.torch import private
from stepper.importers.torch.layouts import is_dense

_REPEATABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class DeferredStep:
    """What one step is about to change, as it is now."""

    def __init__(self, optimizer: optim.Optimizer, parameters: list[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self.parameters = parameters
        self._states = {p: dict(optimizer.state[p]) for p in parameters if p in optimizer.state}
        self._tensors = [*parameters, *self.state_tensors()]
        self._copies = private.copies_of(self._tensors)

    @classmethod
    def of(cls, optimizer: optim.Optimizer) -> DeferredStep | None:
        """A deferred step, unless this optimizer's might not be the same the second time."""
        groups = optimizer.param_groups
        if type(optimizer) not in _REPEATABLE or private.has_other_step_hooks(optimizer):
            return None
        # Nesterov's momentum may be added to the gradients in place.
        if any(group.get("nesterov") or group.get("differentiable") for group in groups):
            return None
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        is_plain = all(type(p) in _PLAIN and is_dense(p.grad) for p in parameters)
        return cls(optimizer, parameters) if is_plain else None

    def state_tensors(self) -> list[torch.Tensor]:
        """The optimizer's state for these parameters."""
        states = (self.optimizer.state.get(parameter, {}) for parameter in self.parameters)
        return [v for state in states for v in state.values() if isinstance(v, torch.Tensor)]

    def take_back(self) -> None:
        """Put the parameters and the state back as they were."""
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.data.copy_(copy)
        for parameter in self.parameters:
            if parameter in self._states:
                self.optimizer.state[parameter] = self._states[parameter]
            else:
                self.optimizer.state.pop(parameter, None)

    def repeat(self) -> None:
        """Take the step again, without its hooks."""
        type(self.optimizer).step.__wrapped__(self.optimizer)  # type: ignore[attr-defined]
