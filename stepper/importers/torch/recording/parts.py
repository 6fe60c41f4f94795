"""Sorts the weights that a program trains into modules, and names those when asked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stepper.importers.torch import private
from stepper.importers.torch.recording.names import LIBRARIES, find_names
from stepper.importers.torch.recording.recorder import Scene
from stepper.text import abridged, unique

#: What says which weights are trained: an optimizer or, where there is none, an outermost module.
Trainer: TypeAlias = Optimizer | Module


@dataclass(eq=False, slots=True)
class Part:
    """Those of a module's own weights that one trainer has, or one weight that is no module's."""

    owner: ref[Trainer]
    #: Ids, since torch will not swap the contents of a tensor that has a weak reference.
    weights: tuple[int, ...]

    @property
    def is_gone(self) -> bool:
        return self.owner() is None


def weights_of(trainer: Trainer) -> list[Tensor]:
    """The weights that it trains at present."""
    if isinstance(trainer, Module):
        return [weight for weight in trainer.parameters() if weight.requires_grad]
    return [w for group in trainer.param_groups for w in group["params"] if w.requires_grad]


class Parts:
    """The parts of a program. It keeps none of the program's objects alive."""

    def __init__(self) -> None:
        self._by_owner: WeakKeyDictionary[Trainer, dict[tuple[int, ...], Part]] = (
            WeakKeyDictionary()
        )
        self._groupings: WeakKeyDictionary[Trainer, tuple[list[int], list[Part]]] = (
            WeakKeyDictionary()
        )
        #: The outermost modules that were called, in which the others have their paths.
        self._roots: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = None

    def optimizers(self) -> list[Optimizer]:
        """Those that the program still has. Another thread may be adding one."""
        return [each for weak in self._optimizers.keyrefs() if (each := weak()) is not None]

    def meet(self, trainer: Trainer, scene: Scene) -> None:
        """Find a new trainer's modules among those of this call."""
        if trainer not in self._groupings:
            self.of(trainer, [*map(id, weights_of(trainer))], scene)

    def of(self, trainer: Trainer, ids: list[int], scene: Scene) -> list[Part]:
        """The parts of a trainer's weights, worked out again only if those are other ones."""
        known = self._groupings.get(trainer)
        if known is None or known[0] != ids:
            known = self._groupings[trainer] = ids, [*self._group(trainer, ids, scene)]
        return known[1]

    def _group(self, trainer: Trainer, ids: Sequence[int], scene: Scene) -> Iterator[Part]:
        self._roots.update(scene.outermost)
        unplaced = dict.fromkeys(ids)
        for module, weights in _with_own_weights([*scene.modules.values(), *self._roots.values()]):
            own = dict.fromkeys(map(id, weights))
            if found := tuple(key for key in own if key in unplaced):
                yield self._part(module, found)
                for key in found:
                    del unplaced[key]
        yield from (self._part(trainer, (key,)) for key in unplaced)

    def _part(self, owner: Trainer, ids: tuple[int, ...]) -> Part:
        return self._by_owner.setdefault(owner, {}).setdefault(ids, Part(ref(owner), ids))

    def names(self) -> dict[Part, str]:
        """What a call's graph calls each: its module's path, or else its weights' names."""
        owned = {owner: [*parts.values()] for owner, parts in self._by_owner.copy().items()}
        modules = {id(owner): owner for owner in owned if isinstance(owner, Module)}
        optimizers = {id(optimizer): optimizer for optimizer in self.optimizers()}
        found = find_names(Scene(modules, dict(self._roots), optimizers), ())
        weights = {id(named.tensor): named.name for named in found.tensors}
        names: dict[Part, str] = {}
        taken: set[str] = set()
        for owner, parts in owned.items():
            path = found.modules.get(id(owner), "") if len(parts) == 1 else ""
            for part in parts:
                own = [weights[key] for key in part.weights if key in weights]
                name = path or abridged(own, most=4) or type(owner).__name__
                names[part] = unique(name, taken)
        return names


def _with_own_weights(modules: Sequence[Module]) -> Iterator[tuple[Module, Iterable[Tensor]]]:
    """These modules and their children, each with its own weights."""
    for library in LIBRARIES:
        names = library(Scene({id(module): module for module in modules}))
        weights = defaultdict[str, list[Tensor]](list)
        for named in names.tensors:
            weights[named.module].append(named.tensor)
        yield from ((m, weights[names.modules[id(m)]]) for m in modules if id(m) in names.modules)
    seen: set[Module] = set()
    for module in modules:
        for _, child in module.named_modules(seen):
            yield child, private.own_parameters(child).values()
