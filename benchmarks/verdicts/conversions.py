"""A model in each framework, and the real converters that lead from one to another."""

import copy
import io
import tempfile
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16

import stepper as st
from benchmarks.verdicts import portable


@dataclass
class Torch:
    """A PyTorch module and its inputs. stepper records its call or, if asked, exports it."""

    framework: ClassVar = "PyTorch"
    module: torch.nn.Module
    inputs: tuple
    is_exported: bool = False

    def run(self):
        """The framework's own outputs."""
        torch.manual_seed(0)
        return [output.numpy() for output in self.module(*self.inputs)]

    @cached_property
    def opened(self):
        """The same call, for stepper."""
        torch.manual_seed(0)
        opened = st.load if self.is_exported else st.record
        return st.NodeStepper(opened(self.module, self.inputs))


@dataclass
class Onnx:
    """An ONNX model and its inputs."""

    framework: ClassVar = "ONNX"
    proto: onnx.ModelProto
    inputs: list

    @property
    def feeds(self):
        return dict(zip((each.name for each in self.proto.graph.input), self.inputs, strict=True))

    def run(self):
        """The framework's own outputs."""
        onnxruntime.set_seed(1)
        return _session(self.proto, "ORT_DISABLE_ALL").run(None, self.feeds)

    @cached_property
    def opened(self):
        """The same call, for stepper."""
        return st.NodeStepper(st.load(self.proto), None, self.feeds)


@dataclass
class Native:
    """Portable steps as a graph of stepper's own."""

    framework: ClassVar = "native"
    steps: list
    x: np.ndarray

    def library(self):
        return st

    def call(self):
        """A session, its fetches and its feeds."""
        ops = self.library()

        def scoped(step, inputs):
            with ops.name_scope(step.name):
                return step.function(ops, *inputs, *map(ops.constant, step.weights))

        with ops.Graph().as_default() as graph:
            x = ops.placeholder(ops.float32, self.x.shape, name="x")
            return ops.Session(graph=graph), [portable.compute(self.steps, x, scoped)], {x: self.x}

    def run(self):
        """The framework's own outputs."""
        session, fetches, feeds = self.call()
        with np.errstate(all="ignore"):
            return session.run(fetches, feeds)

    @cached_property
    def opened(self):
        """The same call, for stepper."""
        return st.NodeStepper(*self.call())


class TensorFlow(Native):
    """Portable steps as a TensorFlow graph."""

    framework: ClassVar = "TensorFlow"

    def library(self):
        import tensorflow as tf

        return tf.compat.v1


def _session(proto, level, save_to=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = save_to, 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def by_dynamo(model):
    """What torch's exporter makes of a module."""
    program = torch.onnx.export(model.module, model.inputs, verbose=False)
    return Onnx(program.model_proto, [each.numpy() for each in model.inputs])


def by_torchscript(model, *, scripted=False):
    """What torch's older exporter makes of a module. Scripting keeps its loops."""
    module, file = torch.jit.script(model.module) if scripted else model.module, io.BytesIO()
    torch.onnx.export(module, model.inputs, file, dynamo=False, opset_version=17)
    return Onnx(onnx.load_from_string(file.getvalue()), [each.numpy() for each in model.inputs])


def optimised(model):
    """What onnxruntime's optimiser saves, with its fused ops."""
    with tempfile.TemporaryDirectory() as folder:
        _session(model.proto, "ORT_ENABLE_EXTENDED", f"{folder}/model.onnx")
        return Onnx(onnx.load(f"{folder}/model.onnx"), model.inputs)


def in_float16(model):
    """A module after `.half()`, or an ONNX model after onnxruntime's converter."""
    if isinstance(model, Onnx):
        proto = convert_float_to_float16(copy.deepcopy(model.proto), keep_io_types=True)
        return Onnx(proto, model.inputs)
    inputs = tuple(x.half() if x.is_floating_point() else x for x in model.inputs)
    return Torch(copy.deepcopy(model.module).half(), inputs)


def as_tree_ensemble(model):
    """The trees as converters of scikit-learn write them: a `Scaler` and one node for them all."""
    trees, make = model.module, onnx.helper
    places = [(tree, node) for tree in range(trees.COUNT) for node in range(2 * trees.FORKS + 1)]
    leaves = [(t, node, target) for t, node in places if node >= trees.FORKS for target in range(3)]

    def at_forks(value, at_leaves):
        return [value(t * trees.FORKS + n, n) if n < trees.FORKS else at_leaves for t, n in places]

    norm = trees.scale
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    scaler = {"offset": (norm.running_mean - norm.bias / scale).tolist(), "scale": scale.tolist()}
    forest = {
        "n_targets": 3,
        "nodes_treeids": [tree for tree, _ in places],
        "nodes_nodeids": [node for _, node in places],
        "nodes_modes": at_forks(lambda fork, _: "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": at_forks(lambda fork, _: trees.features[fork].item(), 0),
        "nodes_values": at_forks(lambda fork, _: trees.thresholds[fork].item(), 0.0),
        "nodes_truenodeids": at_forks(lambda _, node: 2 * node + 1, 0),
        "nodes_falsenodeids": at_forks(lambda _, node: 2 * node + 2, 0),
        "target_treeids": [tree for tree, _, _ in leaves],
        "target_nodeids": [node for _, node, _ in leaves],
        "target_ids": [target for _, _, target in leaves],
        "target_weights": trees.leaves.weight.flatten().tolist(),
    }
    domain = "ai.onnx.ml"
    nodes = [
        make.make_node("Scaler", ["rows"], ["scaled"], "scaler", domain=domain, **scaler),
        make.make_node("TreeEnsembleRegressor", ["scaled"], ["y"], "all", domain=domain, **forest),
    ]
    rows, y = (make.make_tensor_value_info(n, 1, [None, None]) for n in ("rows", "y"))
    opsets = [make.make_opsetid("", 17), make.make_opsetid(domain, 3)]
    graph = make.make_graph(nodes, "trees", [rows], [y])
    proto = make.make_model(graph, ir_version=10, opset_imports=opsets)
    return Onnx(proto, [model.inputs[0].numpy()])
