"""A real fault in a quantised model is not passed off as rounding."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, onnx
from tests.quantisation.models import (
    attention,
    change_weight,
    convnet,
    feeds_for,
    node_of,
    pair,
    quantised,
    renamed,
    weights,
)

FORMS = ["qdq", "qoperator per channel", "dynamic"]


def swap_weights(proto, first, second):
    """Swaps two weights, with their scales and zero points."""
    for weight in proto.graph.initializer:
        other = {first: second, second: first}.get(weight.name[:2])
        weight.name = other + weight.name[2:] if other else weight.name


def blamed(original, copy, feeds):
    # Under so low a threshold, rounding alone would pass.
    report = st.diff(original, copy, feeds, min_snr=-20)
    assert report.status == 1 and report.faults[0]["node"] == report.node and not report.keep
    return report.reference["node"], report.cause


@pytest.mark.parametrize("naming", [lambda proto: proto, renamed], ids=["named", "renamed"])
@pytest.mark.parametrize("form", FORMS)
class TestEachForm:
    def test_a_wrong_op(self, form, naming):
        original, copy, feeds = pair(convnet, form)
        node = node_of(copy, "gate")
        node.op_type = op = {"Sigmoid": "Tanh", "QLinearSigmoid": "QLinearLeakyRelu"}[node.op_type]
        cause = f"it is {op} where the reference has Sigmoid"
        assert blamed(original, naming(copy), feeds) == ("gate", cause)

    def test_a_wrong_attribute(self, form, naming):
        original, copy, feeds = pair(convnet, form)
        node_of(copy, "act").attribute[0].f = 0.3
        cause = "its attribute alpha is 0.3, not 0.2"
        assert blamed(original, naming(copy), feeds) == ("act", cause)

    def test_swapped_weights(self, form, naming):
        original, copy, feeds = pair(convnet, form)
        swap_weights(copy, "w1", "w2")
        node, cause = blamed(original, naming(copy), feeds)
        assert node == "first" and cause.startswith("the weight w1_quantized is")

    def test_a_transposed_weight(self, form, naming):
        original, copy, feeds = pair(convnet, form)
        change_weight(copy, "w1_quantized", lambda codes: codes.swapaxes(2, 3))
        cause = "the weight w1_quantized is the reference's w1, transposed"
        assert blamed(original, naming(copy), feeds) == ("first", cause)

    def test_a_weights_wrong_zero_point(self, form, naming):
        original, copy, feeds = pair(attention, form)
        change_weight(copy, "w4_zero_point", lambda zero: zero + 2)
        node, cause = blamed(original, naming(copy), feeds)
        assert node == "down" and "-2 steps" in cause and "zero point" in cause


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_codes_that_are_read_with_another_zero_point(form):
    original, copy, feeds = pair(convnet, form)
    reader = [node for node in copy.graph.node if "d_zero_point" in node.input][-1]
    reader.input[2] = "wrong"
    (right,) = (w for w in copy.graph.initializer if w.name == "d_zero_point")
    right = int(onnx.numpy_helper.to_array(right))
    copy.graph.initializer.append(onnx.numpy_helper.from_array(np.uint8(right + 1), "wrong"))
    report = st.diff(original, copy, feeds)
    assert report.snr_db > 20 and (report.status, report.node) == (1, reader.name)
    assert report.cause.endswith(f"zero point {right + 1}, but that was written with {right}")


@pytest.mark.parametrize("form", ["4 bits", "4 bits qdq", "bnb4", "qoperator"])
def test_the_weights_of_two_branches_are_swapped(form):
    original, copy, feeds = pair(attention, form)
    swap_weights(copy, "w0", "w2")
    assert blamed(original, copy, feeds)[0] == "query"


def test_without_names_swapped_branches_show_where_they_meet():
    original, copy, feeds = pair(attention, "dynamic")
    swap_weights(copy, "w0", "w2")
    node, cause = blamed(original, renamed(copy), feeds)
    assert node == "score" and "the value of the reference's v" in cause


@pytest.mark.parametrize("form", ["qdq", "qoperator per channel"])
def test_a_wrong_bias(form):
    original, copy, feeds = pair(convnet, form)
    change_weight(copy, "b1_quantized", lambda bias: 0.7 * bias)
    node, cause = blamed(original, copy, feeds)
    assert node == "first" and cause.startswith("the weight b1_quantized is")


def test_a_fault_that_is_lost_in_the_rounding_is_still_told():
    original, copy, feeds = pair(convnet, "qdq")
    node_of(copy, "act").attribute[0].f = 0.201
    report = st.diff(original, copy, feeds)
    assert report.ok and [fault["node"] for fault in report.faults] == ["act"]
    assert "act is further off than rounding explains" in str(report)


def test_a_node_that_fails():
    original, copy, feeds = pair(convnet, "qdq")
    node_of(copy, "pool").attribute[1].ints[:] = [1, 1]
    report = st.diff(original, copy, feeds)
    assert (report.kind, report.node) == ("error", "head")


def test_an_output_of_another_shape():
    original, copy, feeds = pair(convnet, "dynamic")
    copy.graph.node[-1].output[0] = "scores"
    copy.graph.node.append(onnx.helper.make_node("Transpose", ["scores"], ["y"], "turn"))
    copy.graph.output[0].type.tensor_type.ClearField("shape")
    report = st.diff(original, copy, feeds)
    assert (report.status, report.node) == (1, "turn")


def test_scores_that_a_mask_swamps_are_no_fault():
    text = """g (float[2, 2, 4, 4] x) => (float[2, 2, 4, 4] y) {
        [masked] a = Add (x, mask)  [soft] p = Softmax (a)  [mix] y = MatMul (p, x) }"""
    mask = np.triu(np.full((4, 4), np.finfo(np.float32).min), 1)
    original = model(text, mask=mask)
    copy = quantised(original, "qoperator")
    if any(np.isinf(onnx.numpy_helper.to_array(w)).any() for w in copy.graph.initializer):
        pytest.skip("this onnxruntime cannot quantise a mask: it gives it an infinite scale")
    report = st.diff(original, copy, feeds_for(original))
    assert (report.reference["node"], report.faults) == ("masked", [])


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_inputs_far_beyond_the_calibrated_range_show_no_fault(form):
    original, copy, feeds = pair(convnet, form)
    report = st.diff(original, copy, {"x": 10 * feeds["x"]})
    assert not report.faults and "is clipped" in report.cause


@pytest.mark.parametrize("last", ["Add (k, e)", "Neg (k)"], ids=["rows used in float too", "not"])
def test_a_product_of_looked_up_rows_is_not_named_after_the_table(last):
    text = """g (int64[12] ids) => (float[12, 32] y) {
        [table] e = Gather (w0, ids)  [key] k = MatMul (e, w1)  [out] y = %s }"""
    original = model(text % last, **weights(w0=(20, 32), w1=(32, 32)))
    copy, feeds = quantised(original, "dynamic"), {"ids": np.arange(12)}
    layers = {row["reference"] for row in st.diff(original, copy, feeds).ranking}
    assert layers == ({"table", "key"} if "e)" in last else {"key"})
    change_weight(copy, "w1_quantized", np.transpose)
    assert blamed(original, copy, feeds)[0] == "key"


def test_a_node_with_several_outputs_is_listed_once():
    text = """g (float[6, 2, 8] x) => (float[6, 1, 2, 16] y) {
        [cell] y, h, c = LSTM <hidden_size = 16> (x, w0, w1) }"""
    original = model(text, **weights(w0=(1, 64, 8), w1=(1, 64, 16)))
    copy = quantised(original, "dynamic")
    change_weight(copy, "w0_quantized", lambda codes: np.roll(codes, 16, -1))
    report = st.diff(original, copy, feeds_for(original))
    assert [row["node"] for row in (*report.faults, *report.ranking)] == ["cell_quant"] * 2
