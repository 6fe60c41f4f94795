"""An encoder and a detector's head written once, so that every framework can have them.

A model is a list of steps. Each is a function of a framework's ops, the results so far and the
step's weights. TensorFlow and stepper's native graphs name their ops alike.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

TORCH_OPS = SimpleNamespace(
    matmul=torch.matmul,
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    exp=torch.exp,
    sqrt=torch.sqrt,
    reshape=torch.reshape,
    transpose=torch.permute,
    concat=torch.cat,
    reduce_mean=lambda x, axis, keepdims: x.mean(axis, keepdims),
    nn=SimpleNamespace(relu=torch.relu, softmax=lambda x: x.softmax(-1)),
)


class Step(NamedTuple):
    """One layer. Its name is also that of its scope or module."""

    name: str
    function: Callable
    inputs: tuple[str, ...]
    weights: tuple[np.ndarray, ...] = ()


def _dense(ops, x, weight, bias):
    return ops.matmul(x, weight) + bias


def _norm(ops, x, scale):
    centred = x - ops.reduce_mean(x, -1, keepdims=True)
    return centred / ops.sqrt(ops.reduce_mean(centred * centred, -1, keepdims=True) + 1e-5) * scale


def _heads(ops, x):
    return ops.transpose(ops.reshape(x, (10, 2, 8)), (1, 0, 2))


def _scores(ops, query, key):
    return ops.matmul(_heads(ops, query), ops.transpose(_heads(ops, key), (0, 2, 1))) * 8**-0.5


def _mix(ops, attention, value):
    return ops.reshape(
        ops.transpose(ops.matmul(attention, _heads(ops, value)), (1, 0, 2)), (10, 16)
    )


def written_out(family, seed=0):
    """A family's steps, and its input `x`."""
    random = np.random.default_rng(seed)

    def normal(*shape):
        return np.float32(random.standard_normal(shape))

    def dense(name, source, rows, columns):
        return Step(name, _dense, (source,), (normal(rows, columns) / rows**0.5, normal(columns)))

    if family == "encoder":
        return [
            *(dense(name, "x", 16, 16) for name in ("query", "key", "value")),
            Step("scores", _scores, ("query", "key")),
            Step("attention", lambda ops, x: ops.nn.softmax(x), ("scores",)),
            Step("mix", _mix, ("attention", "value")),
            Step("residual", lambda ops, a, b: a + b, ("x", "mix")),
            Step("norm", _norm, ("residual",), (1 + normal(16) / 10,)),
            dense("widen", "norm", 16, 24),
            Step("swish", lambda ops, x: x * ops.sigmoid(x), ("widen",)),
            dense("narrow", "swish", 24, 16),
        ], normal(10, 16)
    return [
        dense("stem", "x", 8, 12),
        Step("active", lambda ops, x: ops.nn.relu(x), ("stem",)),
        dense("offsets", "active", 12, 4),
        dense("classes", "active", 12, 5),
        Step("boxes", lambda ops, x, k: ops.exp(ops.tanh(x)) * k, ("offsets",), (normal(4) + 200,)),
        Step("scores", lambda ops, x: ops.sigmoid(x - 4.0), ("classes",)),
        Step("joined", lambda ops, a, b: ops.concat([a, b], 1), ("boxes", "scores")),
    ], normal(20, 8)


def compute(steps, x, call):
    """The last step's result, where `call(step, inputs)` gives each one's."""
    results = {"x": x}
    for step in steps:
        results[step.name] = call(step, [results[name] for name in step.inputs])
    return results[steps[-1].name]


class _Layer(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.function = step.function
        for at, weight in enumerate(step.weights):
            self.register_parameter(f"weight{at}", torch.nn.Parameter(torch.tensor(weight), False))

    def forward(self, *inputs):
        return self.function(TORCH_OPS, *inputs, *self.parameters())


class Module(torch.nn.Module):
    """Steps as a PyTorch module, with a submodule for each."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        for step in steps:
            self.add_module(step.name, _Layer(step))

    def forward(self, x):
        return (compute(self.steps, x, lambda step, inputs: getattr(self, step.name)(*inputs)),)
