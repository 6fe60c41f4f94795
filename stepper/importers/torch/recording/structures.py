"""Finds the tensors and other values in what a function takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from stepper.importers.torch.recording.screen import plain_parts
from stepper.values.dtypes import Array

_PLAIN = (int, float, str)
# A longer sequence that begins with a number or a text is taken to hold no tensor.
_LONG = 16


def named_tensors(name: str, value: Any, depth: int = 0) -> list[tuple[str, torch.Tensor]]:
    """The tensors in lists, tuples, mappings and dataclasses, each named by its way there."""
    if type(value) is torch.Tensor:
        return [(name, value)]
    if isinstance(value, torch.Tensor):
        return [(name, part) for part in plain_parts(value)]
    if isinstance(value, list | tuple) and len(value) > _LONG and isinstance(value[0], _PLAIN):
        return []
    return [
        named
        for key, item in _items_of(value, depth)
        for named in named_tensors(f"{name}_{key}".lstrip("_"), item, depth + 1)
    ]


def plain_values(name: str, value: Any, depth: int = 0) -> dict[str, Array]:
    """The numbers, texts and numpy arrays in such a structure, each named by its way there."""
    is_row = isinstance(value, list) and any(
        all(isinstance(each, kind) for each in value) for kind in (int | float, str)
    )
    if is_row or isinstance(value, (*_PLAIN, np.ndarray, np.generic)):
        array = np.array(value)
        return {} if array.dtype.kind in "OMm" or array.dtype.names else {name: array}
    return {
        label: array
        for key, item in _items_of(value, depth)
        for label, array in plain_values(f"{name}[{key!r}]", item, depth + 1).items()
    }


def opaque_values(name: str, value: Any, depth: int = 0) -> list[str]:
    """The ways to the objects in such a structure that are of any other class, with its name."""
    if value is None or isinstance(value, (*_PLAIN, torch.Tensor, np.ndarray, np.generic)):
        return []
    if not (items := [*_items_of(value, depth)]):
        is_empty = isinstance(value, list | tuple | Mapping) and not value
        return [] if is_empty else [f"{name} ({type(value).__name__})"]
    return [
        way for key, item in items for way in opaque_values(f"{name}[{key!r}]", item, depth + 1)
    ]


def _items_of(value: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    """What a list, a tuple, a mapping, a namespace or a dataclass holds, by key."""
    # The bound also ends a structure that holds itself.
    if depth >= 6:
        return ()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    return ()
