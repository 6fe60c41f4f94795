"""Finds the tensors and the plain values in what a function takes and returns."""

from __future__ import annotations

import dataclasses
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from stepper.errors import StepperError
from stepper.importers.torch.tensors import plain_parts
from stepper.values.dtypes import Array

# A longer sequence that begins with a number or a text is taken to hold no tensor.
_LONG = 16
# The bound also ends a structure that holds itself.
_MOST_DEPTH = 6
_PLAIN = (int, float, complex, str, bytes, np.ndarray, np.generic)
_COMPARED_AS_TEXT = (Enum, PurePath, range, slice, type)
# These hold nothing, or only describe tensors that are compared themselves.
_EMPTY = (type(None), torch.dtype, torch.device, np.dtype, weakref.ref)
# An object can lead to all of the program, and each call of a script pays for the walk.
_MOST_OBJECT_DEPTH, _MOST_VISITS = 32, 5000


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of `st.load` and its like, as a tuple and a dict."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise StepperError(
            f"args is a tuple or one tensor, not a {type(args).__name__}. "
            "Arguments that have names go in kwargs."
        )
    return tuple(args or ()), dict(kwargs or {})


def named_tensors(name: str, value: Any, depth: int = 0) -> list[tuple[str, torch.Tensor]]:
    """The tensors in nested containers, each named by its path, such as `batch_labels`."""
    if type(value) is torch.Tensor:
        return [(name, value)]
    if isinstance(value, torch.Tensor):
        return [(name, part) for part in plain_parts(value)]
    if (
        isinstance(value, list | tuple)
        and len(value) > _LONG
        and isinstance(value[0], int | float | str)
    ):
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


class ReturnValue:
    """What a function returned, taken apart. Each item has a path, such as `result[1].loc`.

    An object for which `took_part` is true, such as the model, is not looked into.
    """

    def __init__(self, result: Any, took_part: Callable[[Any], bool]) -> None:
        #: The tensors in lists, tuples, mappings and dataclasses, which are the graph's outputs.
        self.outputs = named_tensors("", result)
        #: The tensors within other objects, such as a cache or a distribution.
        self.attributes: dict[str, torch.Tensor] = {}
        #: What could not be looked into, each with its class.
        self.opaque: list[str] = []
        self._plain: dict[str, Any] = {}
        self._took_part, self._visits = took_part, 0
        self._output_ids = {id(tensor) for _, tensor in self.outputs}
        self._visit("result", result, (), in_object=False)

    def tensors(self) -> list[torch.Tensor]:
        """The outputs, and then the attributes."""
        return [*(tensor for _, tensor in self.outputs), *self.attributes.values()]

    def plain_values(self) -> dict[str, Array]:
        """The numbers, texts and numpy arrays."""
        arrays = {path: np.array(value) for path, value in self._plain.items()}
        # An integer of more than 64 bits has no dtype.
        return {path: a.astype(str) if a.dtype == object else a for path, a in arrays.items()}

    def _visit(self, path: str, value: Any, parents: tuple[int, ...], in_object: bool) -> None:
        if isinstance(value, _EMPTY) or id(value) in parents or self._took_part(value):
            return
        if parts := plain_parts(value):
            for number, part in enumerate(parts):
                if in_object or id(part) not in self._output_ids:
                    self.attributes[f"{path}[{number}]" if number else path] = part
        elif isinstance(value, _COMPARED_AS_TEXT):
            self._plain[path] = str(value)
        elif _is_plain(value):
            self._plain[path] = sorted(value) if isinstance(value, set | frozenset) else value
        elif len(parents) >= _MOST_OBJECT_DEPTH or not self._visit_inside(
            path, value, parents, in_object
        ):
            self.opaque.append(f"{path} ({type(value).__name__})")

    def _visit_inside(
        self, path: str, value: Any, parents: tuple[int, ...], in_object: bool
    ) -> bool:
        """Visit what a container or an object holds. Returns whether all of that was reached."""
        items = enumerate(value) if isinstance(value, deque) else items_of(value)
        children: Iterable[tuple[str, Any]]
        if items is not None:
            children = ((f"{path}[{_key(key, at)}]", item) for at, (key, item) in enumerate(items))
        elif (attributes := _attributes_of(value)) is not None:
            # A Normal and a Laplace have the same attributes.
            self._plain[f"type({path})"], in_object = type(value).__name__, True
            children = ((f"{path}.{name}", item) for name, item in attributes.items())
        else:
            return False
        for inner, item in children:
            self._visits += in_object
            if in_object and self._visits > _MOST_VISITS:
                return False
            self._visit(inner, item, (*parents, id(value)), in_object)
        return True


def _is_plain(value: Any) -> bool:
    """Whether numpy can hold a value as one array of numbers or of text."""
    if isinstance(value, list | set | frozenset):
        return any(all(isinstance(each, kind) for each in value) for kind in (int | float, str))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OMm" and not value.dtype.names
    return isinstance(value, _PLAIN)


def _key(key: Any, position: int) -> str:
    """A dict's key for a path, or its position if the key's text differs from run to run."""
    parts = key if isinstance(key, tuple) else (key,)
    is_stable = all(
        part is None or isinstance(part, (*_PLAIN, *_COMPARED_AS_TEXT)) for part in parts
    )
    return repr(key if is_stable else position)


def _attributes_of(value: Any) -> dict[str, Any] | None:
    """An object's attributes and slots, or None if they may not be all that it holds.

    No property is read, since that would run the program's code.
    """
    kinds = type(value).__mro__[:-1]
    is_native = any(isinstance(vars(kind).get("__new__"), BuiltinFunctionType) for kind in kinds)
    has_attributes = any("__dict__" in vars(kind) or "__slots__" in vars(kind) for kind in kinds)
    if is_native or not has_attributes or isinstance(value, Module | Optimizer):
        return None
    state: Any = object.__getstate__(value)
    found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    # A Categorical has its logits or its probs again as `_param`.
    public = {id(item) for name, item in found.items() if not name.startswith("_")}
    return {
        name: item
        for name, item in found.items()
        if not (name.startswith("_") and isinstance(item, torch.Tensor) and id(item) in public)
    }
