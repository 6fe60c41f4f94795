"""Seeded faults. Each function plants one in a copy of a model, and says where it put it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch.utils._pytree import tree_map

from benchmarks.verdicts.conversions import Onnx, Torch


class Fault(NamedTuple):
    """A faulty model."""

    kind: str
    model: object
    #: Where the fault is, in words.
    place: str
    #: Whether a node with this name and module is the place.
    is_at: Callable[[str, str], bool]


class NoPlaceError(Exception):
    """The model has no node that this kind of fault fits."""


def kinds_for(model, command):
    """The kinds of fault that `check` or `diff` should find in a model."""
    family = ONNX if isinstance(model, Onnx) else TORCH if isinstance(model, Torch) else PORTABLE
    return family[command]


def plant(model, kinds, random):
    """A random fault of one of these kinds."""
    while True:
        kind = pick(random, kinds)
        try:
            return Fault(kind.__name__, *kind(model, random))
        except NoPlaceError:
            continue


def pick(random, options):
    if not options:
        raise NoPlaceError
    return options[random.integers(len(options))]


def perturbed(array, random):
    """An array with noise on one element, on ten or on all."""
    flat = array.astype(np.float32).flatten()
    places = random.permutation(flat.size)[: pick(random, [1, 10, flat.size])]
    size = pick(random, [0.1, 1, 3]) * (flat.std() or np.abs(flat).max())
    flat[places] += size * random.standard_normal(places.size)
    return flat.reshape(array.shape).astype(array.dtype)


def with_a_nan(array, random):
    array = array.copy()
    array.flat[random.integers(array.size)] = np.nan
    return array


# ONNX: the place is one node.

_OTHER_OP = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Tanh": "Sigmoid",
    "Sigmoid": "HardSigmoid",
    "Relu": "LeakyRelu",
    "Erf": "Tanh",
    "Softmax": "LogSoftmax",
    "Sqrt": "Abs",
    "Cos": "Sin",
    "Neg": "Abs",
    "Greater": "Less",
    "GlobalAveragePool": "GlobalMaxPool",
}
_OTHER_ATTRIBUTE = {
    "epsilon": lambda value: 0.1,
    "alpha": lambda value: value * 1.25,
    "axis": lambda value: -2 if value in (-1, 3) else -1,
    "perm": lambda value: [*value[:-2], value[-1], value[-2]],
    "pads": lambda value: [2 * value[0], *value[1:-2], 0, value[-1]],
    "scale": lambda value: np.multiply(value, 1.25).tolist(),
    "nodes_values": lambda value: np.add(value, 0.25).tolist(),
    "target_weights": lambda value: value[::-1],
}
_ARITHMETIC = ("MatMul", "FusedMatMul", "Gemm", "Conv", "FusedConv", "Softmax", "Scaler")
_ARITHMETIC += ("LayerNormalization", "BatchNormalization", "Sigmoid", "Tanh", "ReduceSum")


def _graphs(graph):
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def copied(model):
    """A copy of a model whose nodes all have new, meaningless names, and those nodes."""
    model = replace(model, proto=copy.deepcopy(model.proto))
    nodes = [node for graph in _graphs(model.proto.graph) for node in graph.node]
    for number, node in enumerate(nodes):
        node.name = f"n{number}"
    return model, nodes


def at_nodes(model, *things):
    names = [thing.name for thing in things]
    return model, " or ".join(names), lambda name, module: name in names


def change_a_weight(model, random, change):
    model, nodes = copied(model)
    weights = [w for graph in _graphs(model.proto.graph) for w in graph.initializer]
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    # A mask is no weight, and noise of its size would be another kind of fault.
    arrays = [(w, numpy_helper.to_array(w)) for w in weights if w.data_type in floats]
    weight, array = pick(random, [(w, a) for w, a in arrays if 0 < np.abs(a).max(initial=0) < 1e3])
    weight.CopyFrom(numpy_helper.from_array(change(array, random), weight.name))
    names = {weight.name} | {
        node.output[0] for node in nodes if node.op_type == "Identity" and weight.name in node.input
    }
    return model, weight, [node for node in nodes if names.intersection(node.input)]


def changed_weight(model, random):
    model, weight, users = change_a_weight(model, random, perturbed)
    return at_nodes(model, weight, *users)


def nan_in_a_weight(model, random):
    return at_nodes(*change_a_weight(model, random, with_a_nan)[:2])


def changed_attribute(model, random):
    model, nodes = copied(model)
    known = [(node, a) for node in nodes for a in node.attribute if a.name in _OTHER_ATTRIBUTE]
    node, attribute = pick(random, known)
    value = _OTHER_ATTRIBUTE[attribute.name](onnx.helper.get_attribute_value(attribute))
    attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
    return at_nodes(model, node)


def swapped_operands(model, random):
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type in ("Sub", "Div", "Where")])
    node.input[-2:] = node.input[-2:][::-1]
    return at_nodes(model, node)


def other_op(model, random):
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type in _OTHER_OP])
    node.op_type = _OTHER_OP[node.op_type]
    return at_nodes(model, node)


def _insert(model, random, ops):
    """Puts a chain of ops after a node. Returns the model and the new nodes."""
    model, _ = copied(model)
    graphs = _graphs(model.proto.graph)
    places = [(g, at) for g in graphs for at, n in enumerate(g.node) if n.op_type in _ARITHMETIC]
    graph, at = pick(random, places)
    names = [*(f"between{step}" for step in range(len(ops))), graph.node[at].output[0]]
    graph.node[at].output[0] = names[0]
    for step, op in enumerate(ops):
        node = onnx.helper.make_node(op, [names[step]], [names[step + 1]], f"added{step}")
        graph.node.insert(at + 1 + step, node)
    return model, graph.node[at + 1 : at + 1 + len(ops)]


def step_too_many(model, random):
    model, nodes = _insert(model, random, [pick(random, ["Tanh", "Relu", "Softsign"])])
    return at_nodes(model, *nodes)


def root_of_a_negative(model, random):
    model, nodes = _insert(model, random, ["Neg", "Sqrt"])
    return at_nodes(model, nodes[-1])


def overflow(model, random):
    # Whichever `Exp` first leaves the range is the origin.
    model, nodes = _insert(model, random, ["Abs", *["Exp"] * 5])
    return at_nodes(model, *nodes[1:])


ONNX = {
    "diff": [changed_weight, changed_attribute, swapped_operands, other_op, step_too_many],
    "check": [nan_in_a_weight, root_of_a_negative, overflow],
}


# PyTorch: the place is a module that has no submodules.


def in_a_layer(model, random, fits):
    model = replace(model, module=copy.deepcopy(model.module))
    layers = [(p, m) for p, m in model.module.named_modules() if not [*m.children()] and fits(m)]
    path, layer = pick(random, layers)
    # A weight that is tied is as wrong in its other layers.
    weights = {*layer.parameters()}
    tied = [p for p, m in model.module.named_modules() if weights & {*m.parameters(False)}]
    paths = {path, *tied}
    return layer, (
        model,
        path,
        lambda name, module: bool(paths & {module, name.rpartition(".")[0]}),
    )


def _has_weights(layer):
    return bool([*layer.parameters()])


def change_a_parameter(model, random, change):
    layer, fault = in_a_layer(model, random, _has_weights)
    weight = pick(random, [*layer.parameters()])
    weight.copy_(torch.from_numpy(change(weight.numpy(), random)))
    return fault


def end_a_layer_with(model, random, function):
    layer, fault = in_a_layer(model, random, _has_weights)
    forward = layer.forward
    layer.forward = lambda *inputs: tree_map(function, forward(*inputs))
    return fault


def changed_parameter(model, random):
    return change_a_parameter(model, random, perturbed)


def nan_in_a_parameter(model, random):
    return change_a_parameter(model, random, with_a_nan)


def changed_epsilon(model, random):
    names = {"eps", "variance_epsilon"}
    layer, fault = in_a_layer(model, random, lambda layer: names & vars(layer).keys())
    setattr(layer, *(names & vars(layer).keys()), 0.1)
    return fault


def clamped_layer(model, random):
    return end_a_layer_with(model, random, lambda x: x.clamp(-0.5, 0.5))


def root_in_a_layer(model, random):
    return end_a_layer_with(model, random, lambda x: (-x).sqrt())


def overflow_in_a_layer(model, random):
    return end_a_layer_with(model, random, lambda x: (x.abs() + 100).exp())


TORCH = {
    "diff": [changed_parameter, changed_epsilon, clamped_layer],
    "check": [nan_in_a_parameter, root_in_a_layer, overflow_in_a_layer],
}


# TensorFlow and native graphs: the place is a step's name scope.


def _with_step(model, old, **changes):
    steps = [step._replace(**changes) if step is old else step for step in model.steps]
    return replace(model, steps=steps), old.name, lambda name, _: name.startswith(f"{old.name}/")


def _change_a_constant(model, random, change):
    step = pick(random, [step for step in model.steps if step.weights])
    weights, at = [*step.weights], random.integers(len(step.weights))
    weights[at] = change(weights[at], random)
    return _with_step(model, step, weights=tuple(weights))


def _end_a_step_with(model, random, function):
    step = pick(random, model.steps)
    return _with_step(model, step, function=lambda ops, *x: function(ops, step.function(ops, *x)))


def changed_constant(model, random):
    return _change_a_constant(model, random, perturbed)


def nan_in_a_constant(model, random):
    return _change_a_constant(model, random, with_a_nan)


def scaled_step(model, random):
    return _end_a_step_with(model, random, lambda ops, x: x * 1.05)


def root_in_a_step(model, random):
    return _end_a_step_with(model, random, lambda ops, x: ops.sqrt(-x))


def overflow_in_a_step(model, random):
    return _end_a_step_with(model, random, lambda ops, x: ops.exp(x * x + 100.0))


PORTABLE = {
    "diff": [changed_constant, scaled_step],
    "check": [nan_in_a_constant, root_in_a_step, overflow_in_a_step],
}
