"""Names for a call's modules, parameters, buffers, gradients and optimizer state."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from stepper.importers.torch import ops
from stepper.importers.torch.monitor.observer import CallObjects
from stepper.importers.torch.tape.recording import NamedTensor, ProgramNames
from stepper.importers.torch.tensors import plain_parts
from stepper.sources import is_users
from stepper.text import unique

# What an optimizer's group holds besides the settings that decide its results.
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
#: The key under which a parameter group may name its optimizer, if that is not a torch class.
OPTIMIZER_NAME = "optimizer"

#: Each gives the names that a library on top of torch, such as Keras, has for its own things.
LIBRARY_NAMERS: list[Callable[[CallObjects], ProgramNames]] = []


def find_names(
    objects: CallObjects, leaves: Iterable[torch.Tensor], error: BaseException | None = None
) -> ProgramNames:
    """Name a call's modules and tensors as `state_dict` would, or else by the user's variables.

    `leaves` are the tensors that got a gradient. The frames of `error` are searched for names too.
    """
    scope = dict(_variables_in_scope(error))
    names = ProgramNames(
        locals={id(v): name for name, v in reversed(scope.items()) if isinstance(v, torch.Tensor)}
    )
    found: dict[int, NamedTensor] = {}
    taken: set[str] = set()

    def add(name: str, tensor: Any, kind: Any, module: str = "", **whose: Any) -> None:
        for part in plain_parts(tensor):
            if id(part) not in found and not torch.nn.parameter.is_lazy(part):
                name = unique(name, taken)
                found[id(part)] = NamedTensor(name, part, kind, module, **whose)

    def add_to(owner: NamedTensor, key: str, tensor: Any, kind: Any) -> None:
        add(f"{owner.name}.{key}", tensor, kind, owner.module, owner=owner.name, key=key)

    for given in (library(objects) for library in LIBRARY_NAMERS):
        names.modules |= given.modules
        for named in given.tensors:
            add(named.name, named.tensor, named.kind, named.module)
    for prefix, root in _roots(objects, scope):
        for path, module in root.named_modules(prefix=prefix):
            names.modules.setdefault(id(module), path)
            for kind, own in (
                ("parameter", module.named_parameters),
                ("buffer", module.named_buffers),
            ):
                for name, tensor in own(path, recurse=False):
                    add(name, tensor, kind, path)
    optimized = [
        p for o in objects.optimizers.values() for group in o.param_groups for p in group["params"]
    ]
    for tensor in optimized:
        add(names.locals.get(id(tensor), "parameter"), tensor, "parameter")
    for tensor in leaves:
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in names.locals:
            add(names.locals.get(id(tensor), "parameter"), tensor, "parameter")
    for optimizer in objects.optimizers.values():
        for parameter, state in optimizer.state.items():
            for key, value in (
                state.items() if id(parameter) in found and isinstance(state, Mapping) else ()
            ):
                add_to(found[id(parameter)], str(key), value, "state")
        for group in objects.groups.get(id(optimizer), ()):
            settings = {
                str(key): ops.plain(value)
                for key, value in group.items()
                if key not in _NO_SETTINGS
            }
            label = settings.pop(OPTIMIZER_NAME, type(optimizer).__name__)
            names.settings |= {
                found[id(p)].name: (label, settings) for p in group["params"] if id(p) in found
            }
    for leaf in (*leaves, *optimized):
        argument = objects.leaf_arguments.get(id(leaf), "input")
        owner = found.get(id(leaf)) or NamedTensor(argument, leaf, "parameter")
        gradient = objects.gradients.get(id(leaf)) if leaf.grad is None else leaf.grad
        add_to(owner, "grad", gradient, "gradient")
    names.tensors = list(found.values())
    return names


def _roots(objects: CallObjects, scope: Mapping[str, Any]) -> list[tuple[str, Module]]:
    """The fewest modules that contain all that ran, each with a prefix if their names clash."""
    in_scope = {name: value for name, value in scope.items() if isinstance(value, Module)}
    labels = {id(module): name for name, module in reversed(in_scope.items())}
    candidates = {
        id(m): m
        for m in (*objects.outermost.values(), *in_scope.values(), *objects.modules.values())
    }
    inside = {key: {id(child) for child in module.modules()} for key, module in candidates.items()}
    roots: list[Module] = []
    unplaced = set(objects.modules)
    optimized = {
        id(p)
        for o in objects.optimizers.values()
        for group in o.param_groups
        for p in group["params"]
    }
    placed: set[int] = set()
    for key in sorted(candidates, key=lambda key: -len(inside[key])):
        is_trained = key not in placed and not optimized.isdisjoint(
            map(id, candidates[key].parameters())
        )
        if inside[key] & unplaced or is_trained:
            roots.append(candidates[key])
            unplaced -= inside[key]
            placed |= inside[key]
    paths = [
        name for root in roots for name, _ in (*root.named_parameters(), *root.named_buffers())
    ]
    if len(set(paths)) == len(paths):
        return [("", root) for root in roots]
    taken: set[str] = set()
    return [(unique(labels.get(id(root), type(root).__name__), taken), root) for root in roots]


def _variables_in_scope(error: BaseException | None) -> Iterator[tuple[str, Any]]:
    """The names and values of the user's globals and locals, on the stack and in a traceback.

    The innermost frame comes last, so that its names win in a dict made from these.
    """
    frames = [frame for frame, _ in traceback.walk_stack(None)][::-1]
    frames += [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    own = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    for scope in (
        vars(sys.modules["__main__"]),
        *(f.f_globals for f in own),
        *(f.f_locals for f in own),
    ):
        yield from (
            (name, value) for name, value in list(scope.items()) if not name.startswith("_")
        )
