"""Random ops, made pure: a node's numbers follow from its seed and its earlier draws."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import NodeProto, helper

from stepper.graph import Value
from stepper.importers.onnx.kernels import Kind
from stepper.values.dtypes import DType

_RANDOM_OPS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}

#: All of an input that decides how many numbers are drawn: a shape, or a ratio or a switch.
Outline: TypeAlias = tuple[tuple[int, ...], DType, object]
#: The earlier draws, as their inputs and how many times in a row those came.
Draws: TypeAlias = tuple[tuple[tuple[Outline, ...], int], ...]


def is_random(proto: NodeProto) -> bool:
    """Whether a node may draw random numbers."""
    may_train = proto.op_type == "Dropout" and any(proto.input[2:])
    return not proto.domain and (proto.op_type in _RANDOM_OPS or may_train)


class Stream:
    """onnxruntime's generator cannot be wound back, so a new one is wound forward instead."""

    def __init__(self, kind: Kind) -> None:
        if not any(attribute.name == "seed" for attribute in kind.proto.attribute):
            seed = secrets.randbelow(1 << 24)
            is_dropout = kind.proto.op_type == "Dropout"
            kind.proto.attribute.append(
                helper.make_attribute("seed", seed if is_dropout else 1.0 * seed)
            )
        self._kind = replace(kind, has_state=True)
        self._draws: Draws | None = ()

    def evaluate(self, arguments: Sequence[Value]) -> tuple[str, Sequence[Value]]:
        """Takes the node's inputs and its draws so far. Gives its outputs and its draws after."""
        *inputs, draws = arguments
        draws, position, self._draws = draws or (), self._draws, None
        if draws != position:
            self._kind = replace(self._kind)
            for outlines, times in draws:
                for _ in range(times):
                    self._kind.evaluate([np.full(s, fill, dtype) for s, dtype, fill in outlines])
        name, outputs = self._kind.evaluate(inputs)
        outline = tuple((x.shape, x.dtype, 0 if x.ndim else x.item()) for x in inputs)
        if draws and draws[-1][0] == outline:
            self._draws = (*draws[:-1], (outline, draws[-1][1] + 1))
        else:
            self._draws = (*draws, (outline, 1))
        return name, [*outputs, self._draws]
