"""Finds the tensors in what a function takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from stepper.importers.torch.tensors import plain_parts

_PLAIN = (int, float, str)
# A longer sequence that begins with a number or a text is taken to hold no tensor.
_LONG = 16
# The bound also ends a structure that holds itself.
_MOST_DEPTH = 6


def named_tensors(name: str, value: Any, depth: int = 0) -> list[tuple[str, torch.Tensor]]:
    """The tensors in lists, tuples, mappings and dataclasses, each named by its way there."""
    if type(value) is torch.Tensor:
        return [(name, value)]
    if isinstance(value, torch.Tensor):
        return [(name, part) for part in plain_parts(value)]
    if isinstance(value, list | tuple) and len(value) > _LONG and isinstance(value[0], _PLAIN):
        return []
    items = items_of(value) if depth < _MOST_DEPTH else None
    return [
        named
        for key, item in items or ()
        for named in named_tensors(f"{name}_{key}".lstrip("_"), item, depth + 1)
    ]


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a list, a tuple, a mapping, a namespace or a dataclass holds, by key. Else None."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    return None
