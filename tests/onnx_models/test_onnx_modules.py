"""The modules that an ONNX model's nodes and weights are put in."""

import numpy as np
import pytest

import stepper as st
from stepper.analysis.modules.tree import module_tree
from tests.onnx_support import model

TWO_LAYERS = "g (float[2] x) => (float[2] y) { h = Mul (x, first) \n y = Mul (h, second) }"


def modules(node_names, weight_names=("first", "second")):
    proto = model(TWO_LAYERS, **{name: np.ones(2, "f") for name in weight_names})
    for node, name, weight in zip(proto.graph.node, node_names, weight_names, strict=True):
        node.name, node.input[1] = name, weight
    nodes = st.load(proto).graph.nodes
    return [nodes[name].module for name in (*node_names, *weight_names)]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("/Mul", ""),
        ("Mul_3", ""),
        ("/h.0/attn/Mul_1", "h.0.attn"),
        ("/layer1/layer1.0/downsample/downsample.0/Mul", "layer1.0.downsample.0"),
        ("/conv/conv.0/conv.0.0/Mul", "conv.0.0"),
        ("model/dense/mul;model/other/add", "model.dense"),
    ],
)
def test_a_node_and_its_weight_go_by_the_nodes_name(name, path):
    assert modules([name, "/last/Mul"]) == [path, "last", path, "last"]


def test_numbered_nodes_go_by_their_weights():
    assert modules(["Mul_0", "Mul_1"], ["a.0.weight", "b.weight"]) == ["a.0", "b", "a.0", "b"]


def test_a_prefix_that_only_weights_have_makes_no_module():
    assert modules(["/a/Mul", "/b/Mul"], ["net.a.weight", "b.c.weight"]) == ["a", "b", "a", "b.c"]


def test_a_quantiser_goes_with_the_layer_that_it_feeds():
    body = "h = Relu (x) \n q, s, z = DynamicQuantizeLinear (h) \n y = DequantizeLinear (q, s, z)"
    proto = model(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    for node, name in zip(proto.graph.node, ("/a/Relu", "/a/Relu_Q", "/b/Mul"), strict=True):
        node.name = name
    assert st.load(proto).graph.nodes["/a/Relu_Q"].module == "b"


def test_minilm(minilm):
    graph = st.load(minilm).graph
    tree = module_tree(graph.nodes.values())
    assert [*tree.children] == ["embeddings", "encoder"]
    assert [*tree.children["encoder"].innermost().children] == [*"012345"]
    (query,) = tree.find("2/attention/self/query")
    assert query.path == "encoder.layer.2.attention.self.query"
    assert [node.op for node in query.nodes] == ["Initializer", "Initializer", "MatMul", "Add"]
    assert query.parameters() == 384 * 384 + 384
    assert len(tree.find("query")) == 6
    assert len(tree.all_nodes()) == len(graph.nodes)
