"""Measures each training step: its loss, and the norms of each module's weights and gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from stepper.engine.vitals import Vitals
from stepper.importers.torch import private
from stepper.importers.torch.recording.parts import Part, Parts, Trainer, weights_of
from stepper.importers.torch.recording.readings import Reading
from stepper.importers.torch.recording.recorder import Scene
from stepper.importers.torch.recording.screen import Norms
from stepper.importers.torch.recording.structures import named_tensors

# Calls that the prompt skips are measured for this share of the time, and can save up so much.
_SHARE_OF_TIME, _MOST_SECONDS = 0.01, 0.1


class _Measure(NamedTuple):
    """The norms of a trainer's weights, or of their gradients."""

    #: Whose each norm is, by the weight's id.
    weights: list[int]
    norms: Reading
    #: What a loss scaler had multiplied them by.
    scale: Reading | None = None

    def by_part(self, parts: Sequence[Part]) -> Iterator[tuple[Part, float]]:
        norms, scale = dict(zip(self.weights, self.norms.values, strict=True)), _value(self.scale)
        for part in parts:
            if found := [norms[key] for key in part.weights if key in norms]:
                yield part, math.hypot(*found) / scale


class Gauges:
    """Takes one thread's measurements on their device. Only `read` needs their values."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        #: By the trainer's id. Gradients wait here for their optimizer's step, in whichever call.
        self._gradients: dict[int, _Measure] = {}
        self._has_read = self._follows_a_gap = False
        self.begin(True)

    def begin(self, is_on: bool) -> None:
        """Start on the next call, which is to be measured or not."""
        self.is_on = is_on
        if not is_on:
            self._follows_a_gap, self._gradients = self._has_read, {}
            self._weights.clear()
            return
        #: Whether a loss scaler has skipped this call's step.
        self.is_skipped = False
        self._weights: dict[Trainer, _Measure] = {}
        #: The trainers that have taken their gradients, so that no later pass counts for them.
        self._served: set[int] = set()
        self._loss: Tensor | None = None
        self._loss_reading: Reading | None = None
        self._scale: Reading | None = None
        self._is_searching = self._has_searched = False

    def on_scale(self, scale: Tensor) -> None:
        """The losses that are differentiated from now on have been multiplied by this."""
        self._scale = Reading([scale.clone()])

    def after_backward(self, losses: Any, scene: Scene) -> None:
        """Measure the gradients now, since clipping would hide their growth."""
        if self._has_searched:
            return
        self._has_searched = self._is_searching
        self._add_losses(losses)
        self._gradients = {key: m for key, m in self._gradients.items() if key in self._served}
        optimizers = self._parts.optimizers()
        for trainer in optimizers or scene.outermost.values():
            if id(trainer) not in self._served:
                self._measure_gradients(trainer, scene, self._scale)
            if not optimizers:
                self.measure_weights(trainer)

    def _add_losses(self, losses: Any) -> None:
        """A call's loss is the sum of those that it differentiates, as its gradients are."""
        for _, loss in named_tensors("", losses):
            if loss.numel() == 1 and loss.is_floating_point() and not loss.is_meta:
                loss = loss.sum(dtype=torch.float32) if loss.itemsize < 4 else loss.sum()
                self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
                self._loss_reading = Reading([self._loss])

    def _measure_gradients(self, trainer: Trainer, scene: Scene, scale: Reading | None) -> None:
        found = {id(w): grad for w in weights_of(trainer) if (grad := w.grad) is not None}
        if found:
            # Its step may come in a later call, in which no module runs.
            self._parts.meet(trainer, scene)
            norms = Norms(found)
            self._gradients[id(trainer)] = _Measure([*norms.tensors], norms.reading, scale)

    def before_step(self, optimizer: Optimizer, has_closure: bool, scene: Scene) -> Norms:
        """Measure what an optimizer is about to change. Returns its weights' norms."""
        # It tries many weights in one step, of which only the first are those that are measured.
        self._is_searching |= isinstance(optimizer, LBFGS)
        if not has_closure:
            self._served.add(id(optimizer))
            if id(optimizer) not in self._gradients or private.running_gradient() is not None:
                self._measure_gradients(optimizer, scene, None)
        return self.measure_weights(optimizer)

    def measure_weights(self, trainer: Trainer) -> Norms:
        """The norms of a trainer's weights now. The call's first are those of its history."""
        norms = Norms({id(weight): weight for weight in weights_of(trainer)})
        self._weights.setdefault(trainer, _Measure([*norms.tensors], norms.reading))
        return norms

    def read(self, scene: Scene) -> Vitals | None:
        """What was measured of the call that has ended, if it was a step."""
        vitals = Vitals({}, self.is_skipped, self._follows_a_gap)
        values = vitals.values
        for trainer, weights in self._weights.items():
            parts = self._parts.of(trainer, weights.weights, scene)
            for part, norm in weights.by_part(parts):
                values["weights", part] = norm
            gradients = self._gradients.pop(id(trainer), None)
            for part, norm in gradients.by_part(parts) if gradients else ():
                # An overflow that the scaler skips is the scale's doing, and says nothing of size.
                if math.isfinite(norm) or not self.is_skipped:
                    values["gradients", part] = norm
        if values and self._loss_reading is not None:
            _, first = next(iter(values))
            values["loss", first] = self._loss_reading.values[0] / _value(self._scale)
        self._has_read |= bool(values)
        return vitals if values else None


def _value(scale: Reading | None) -> float:
    # A scale that has fallen to 0 leaves nothing to measure.
    return 1.0 if scale is None else scale.values[0] or math.nan


class Allowance:
    """Time to spend on measuring calls that are not recorded. It grows as the program runs."""

    def __init__(self) -> None:
        self._seconds, self._counted_at = _MOST_SECONDS, perf_counter()

    def is_left(self) -> bool:
        now = perf_counter()
        earned, self._counted_at = _SHARE_OF_TIME * (now - self._counted_at), now
        self._seconds = min(self._seconds + earned, _MOST_SECONDS)
        return self._seconds > 0

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds
