"""Measures each training step for the history: its loss, and its weight and gradient norms.

The norms are reported by module. They stay on their device until the step ends, and a module's name
is worked out only if it is shown.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from stepper.importers.torch import private
from stepper.importers.torch.monitor.names import LIBRARY_NAMERS, find_names
from stepper.importers.torch.monitor.observer import CallObjects
from stepper.importers.torch.screen import DeviceScalars, Norms
from stepper.importers.torch.structures import named_tensors
from stepper.text import abridged, unique
from stepper.training import StepStats

# Measuring the calls that the prompt skips may take 1% of the time, and at most 0.1 s in a burst.
_SHARE_OF_TIME, _MOST_SECONDS = 0.01, 0.1
#: What says which weights are trained: an optimizer or, where there is none, an outermost module.
WeightOwner: TypeAlias = Optimizer | Module


# Grouping weights by module


@dataclass(eq=False, slots=True)
class ModuleGroup:
    """The weights of one module that one optimizer trains, or one weight that is in no module."""

    owner: ref[WeightOwner]
    #: Ids, since torch will not swap the contents of a tensor that has a weak reference.
    weights: tuple[int, ...]

    @property
    def is_gone(self) -> bool:
        return self.owner() is None


def weights_of(owner: WeightOwner) -> list[Tensor]:
    """The weights that an optimizer or a module trains at present."""
    if isinstance(owner, Module):
        return [weight for weight in owner.parameters() if weight.requires_grad]
    return [w for group in owner.param_groups for w in group["params"] if w.requires_grad]


class ModuleGroups:
    """A program's optimizers, and their weights by module. It keeps none of them alive."""

    def __init__(self) -> None:
        self._by_owner: WeakKeyDictionary[WeightOwner, dict[tuple[int, ...], ModuleGroup]] = (
            WeakKeyDictionary()
        )
        self._groupings: WeakKeyDictionary[WeightOwner, tuple[list[int], list[ModuleGroup]]] = (
            WeakKeyDictionary()
        )
        #: The outermost modules that were called, in which the others have their paths.
        self._roots: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = None

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the program still has. Another thread may be adding one."""
        return [each for weak in self._optimizers.keyrefs() if (each := weak()) is not None]

    def register(self, owner: WeightOwner, objects: CallObjects) -> None:
        """Group a new owner's weights now, while this call's modules are at hand."""
        if owner not in self._groupings:
            self.of(owner, [*map(id, weights_of(owner))], objects)

    def of(self, owner: WeightOwner, ids: list[int], objects: CallObjects) -> list[ModuleGroup]:
        """The groups of an owner's weights, which are given by id. The answer is cached."""
        known = self._groupings.get(owner)
        if known is None or known[0] != ids:
            known = self._groupings[owner] = ids, [*self._split_by_module(owner, ids, objects)]
        return known[1]

    def _split_by_module(
        self, owner: WeightOwner, ids: Sequence[int], objects: CallObjects
    ) -> Iterator[ModuleGroup]:
        self._roots.update(objects.outermost)
        unplaced = dict.fromkeys(ids)
        for module, weights in _with_own_weights(
            [*objects.modules.values(), *self._roots.values()]
        ):
            own = dict.fromkeys(map(id, weights))
            if found := tuple(key for key in own if key in unplaced):
                yield self._interned(module, found)
                for key in found:
                    del unplaced[key]
        yield from (self._interned(owner, (key,)) for key in unplaced)

    def _interned(self, owner: WeightOwner, ids: tuple[int, ...]) -> ModuleGroup:
        """The one object for a group, since the history knows groups by their identity."""
        return self._by_owner.setdefault(owner, {}).setdefault(ids, ModuleGroup(ref(owner), ids))

    def names(self) -> dict[ModuleGroup, str]:
        """Each group's name, as a graph has it: its module's path, or else its weights' names."""
        owned = {owner: [*groups.values()] for owner, groups in self._by_owner.copy().items()}
        modules = {id(owner): owner for owner in owned if isinstance(owner, Module)}
        optimizers = {id(optimizer): optimizer for optimizer in self.optimizers()}
        found = find_names(CallObjects(modules, dict(self._roots), optimizers), ())
        weights = {id(named.tensor): named.name for named in found.tensors}
        names: dict[ModuleGroup, str] = {}
        taken: set[str] = set()
        for owner, groups in owned.items():
            path = found.modules.get(id(owner), "") if len(groups) == 1 else ""
            for group in groups:
                own = [weights[key] for key in group.weights if key in weights]
                name = path or abridged(own, most=4) or type(owner).__name__
                names[group] = unique(name, taken)
        return names


def _with_own_weights(modules: Sequence[Module]) -> Iterator[tuple[Module, Iterable[Tensor]]]:
    """These modules and their children, each with its own weights."""
    for library in LIBRARY_NAMERS:
        names = library(CallObjects({id(module): module for module in modules}))
        weights = defaultdict[str, list[Tensor]](list)
        for named in names.tensors:
            weights[named.module].append(named.tensor)
        yield from ((m, weights[names.modules[id(m)]]) for m in modules if id(m) in names.modules)
    seen: set[Module] = set()
    for module in modules:
        for _, child in module.named_modules(seen):
            yield child, private.own_parameters(child).values()


# Measuring a step


class _WeightNorms(NamedTuple):
    """The norm of each of an owner's weights, or of each of their gradients."""

    #: Whose each norm is, by the weight's id.
    weights: list[int]
    norms: DeviceScalars
    #: What a loss scaler had multiplied them by.
    scale: DeviceScalars | None = None

    def by_group(self, groups: Sequence[ModuleGroup]) -> Iterator[tuple[ModuleGroup, float]]:
        norms, scale = dict(zip(self.weights, self.norms.values, strict=True)), _value(self.scale)
        for group in groups:
            if found := [norms[key] for key in group.weights if key in norms]:
                yield group, math.hypot(*found) / scale


class StepMeter:
    """Measures one thread's steps on their device. Only `read` costs a sync."""

    def __init__(self, groups: ModuleGroups) -> None:
        self._groups = groups
        #: By the owner's id. Gradients wait here for their optimizer's step, in whichever call.
        self._gradients: dict[int, _WeightNorms] = {}
        #: Whether any step has been measured, and whether any has gone unmeasured since then.
        self._has_measured = self._follows_a_gap = False
        self.begin(True)

    def begin(self, is_on: bool) -> None:
        """Start on the next call, which is to be measured or not."""
        if not is_on:
            self._follows_a_gap, self._gradients = self._has_measured, {}
            self._weights.clear()
            return
        #: Whether a loss scaler has skipped this call's step.
        self._is_skipped = False
        self._weights: dict[WeightOwner, _WeightNorms] = {}
        #: The ids of the optimizers that have stepped. No later backward pass counts for them.
        self._stepped: set[int] = set()
        self._loss: Tensor | None = None
        self._loss_value: DeviceScalars | None = None
        self._scale: DeviceScalars | None = None
        #: L-BFGS runs many backward passes in one step, and only the first is measured.
        self._uses_line_search = self._ignores_backward = False

    def on_scale(self, scale: Tensor) -> None:
        """The losses that are differentiated from now on have been multiplied by this."""
        self._scale = DeviceScalars([scale.clone()])

    def after_backward(self, losses: Any, objects: CallObjects) -> None:
        """Measure the gradients now, since clipping would hide their growth."""
        if self._ignores_backward:
            return
        self._ignores_backward = self._uses_line_search
        self._add_losses(losses)
        self._gradients = {key: m for key, m in self._gradients.items() if key in self._stepped}
        optimizers = self._groups.optimizers()
        for owner in optimizers or objects.outermost.values():
            if id(owner) not in self._stepped:
                self._measure_gradients(owner, objects, self._scale)
            if not optimizers:
                self.measure_weights(owner)

    def _add_losses(self, losses: Any) -> None:
        """A call's loss is the sum of those that it differentiates, as its gradients are."""
        for _, loss in named_tensors("", losses):
            if loss.numel() == 1 and loss.is_floating_point() and not loss.is_meta:
                loss = loss.sum(dtype=torch.float32) if loss.itemsize < 4 else loss.sum()
                self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
                self._loss_value = DeviceScalars([self._loss])

    def _measure_gradients(
        self, owner: WeightOwner, objects: CallObjects, scale: DeviceScalars | None
    ) -> None:
        found = {id(w): grad for w in weights_of(owner) if (grad := w.grad) is not None}
        if found:
            # Its step may come in a later call, in which no module runs.
            self._groups.register(owner, objects)
            norms = Norms(found)
            self._gradients[id(owner)] = _WeightNorms([*norms.tensors], norms.scalars, scale)

    def before_step(self, optimizer: Optimizer, has_closure: bool, objects: CallObjects) -> Norms:
        """Measure what an optimizer is about to change. Returns its weights' norms."""
        self._uses_line_search |= isinstance(optimizer, LBFGS)
        if not has_closure:
            self._stepped.add(id(optimizer))
            if id(optimizer) not in self._gradients or private.running_grad_fn() is not None:
                self._measure_gradients(optimizer, objects, None)
        return self.measure_weights(optimizer)

    def on_skip(self, optimizer: Optimizer) -> None:
        """A loss scaler has skipped an optimizer's step, so `before_step` was not called."""
        self._is_skipped = True
        self.measure_weights(optimizer)

    def measure_weights(self, owner: WeightOwner) -> Norms:
        """The norms of an owner's weights now. The first in a call go into the history."""
        norms = Norms({id(weight): weight for weight in weights_of(owner)})
        self._weights.setdefault(owner, _WeightNorms([*norms.tensors], norms.scalars))
        return norms

    def read(self, objects: CallObjects) -> StepStats | None:
        """What was measured of the call that has ended, if it was a step."""
        stats = StepStats(
            is_skipped=self._is_skipped,
            follows_a_gap=self._follows_a_gap,
            find_names=self._groups.names,
        )
        for owner, weights in self._weights.items():
            groups = self._groups.of(owner, weights.weights, objects)
            for group, norm in weights.by_group(groups):
                stats.weight_norms[group] = norm
            gradients = self._gradients.pop(id(owner), None)
            for group, norm in gradients.by_group(groups) if gradients else ():
                # An overflow that the scaler skips is the scale's doing, and says nothing of size.
                if math.isfinite(norm) or not self._is_skipped:
                    stats.gradient_norms[group] = norm
        if not (stats.weight_norms or stats.gradient_norms):
            return None
        if self._loss_value is not None:
            stats.loss = self._loss_value.values[0] / _value(self._scale)
        self._has_measured = True
        return stats


def _value(scale: DeviceScalars | None) -> float:
    # A scale that has fallen to 0 leaves nothing to measure.
    return 1.0 if scale is None else scale.values[0] or math.nan


class TimeBudget:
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
