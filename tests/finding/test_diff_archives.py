"""`diff` where a side is tensors by name."""

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError
from tests.onnx_support import model, natively, onnx
from tests.support import stepper

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)


def net(activation="Relu", weight=W):
    text = f"""g (float[3, 4] x) => (float[3, 4] y) {{
        m = MatMul (x, w)  r = {activation} (m)  s = Sin (r)  e = Exp (s)  y = Neg (e)
    }}"""
    return model(text, w=weight)


def dumped(proto, names="mrsey"):
    """The tensors as onnxruntime computes them, and the input."""
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return {"x": X, **dict(zip(names, natively(proto, {"x": X}), strict=True))}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "net.onnx")
    np.savez("right.npz", **dumped(net()))
    np.savez("wrong.npz", **dumped(net("Abs")))


@pytest.mark.parametrize("order", [1, -1])
def test_either_side_may_be_a_file_which_has_the_inputs_too(files, order):
    assert stepper("diff", *["net.onnx", "right.npz"][::order]).status == 0
    report = st.diff(*["net.onnx", "wrong.npz"][::order])
    assert (report.kind, report.node, report.stretch) == ("mismatch", "r_node", ["r_node"])
    worst = (X @ W)[tuple(report.local_gap["index"])]
    gap = [float(report.local_gap[side]) for side in ("expected", "actual")]
    assert gap[::order] == pytest.approx([0, -worst])


def test_with_few_tensors_the_stretch_between_them_is_named():
    report = st.diff(net(), dumped(net("Abs"), "mey"))
    assert report.stretch == ["r_node", "s_node", "e_node"]
    assert "or in the 2 nodes before it" in report.summary


def test_flat_and_half_precision_tensors_agree():
    saved = {name: v.astype(np.float16).ravel() for name, v in dumped(net()).items()}
    assert st.diff(net(), saved | {"x": X}).ok


def test_a_name_that_the_runtime_used_for_a_fused_result_is_not_blamed():
    saved = dumped(net())
    saved |= {"m": saved["r"], "e": saved["e"] + 1, "y": saved["y"] - 1}
    assert st.diff(net(), saved).node == "e_node"


def test_another_weight_or_input_is_named():
    other = W + np.eye(4, dtype=np.float32)
    report = st.diff(net(), dumped(net(weight=other)) | {"w": other})
    assert (report.node, report.weight) == ("m_node", "w")
    assert st.diff(net(), dumped(net()), {"x": X + 1}).differing_inputs == ["x"]


def test_without_the_output_agreement_is_not_claimed():
    assert st.diff(net(), dumped(net(), "mr")).status == 2
    assert st.diff(net(), dumped(net("Abs"), "mr")).node == "r_node"


def test_two_files(files):
    assert stepper("diff", "right.npz", "right.npz").status == 0
    assert st.diff("right.npz", "wrong.npz").tensor == "r"
    assert st.diff({"a": [np.nan]}, {"a": [np.nan]}).status == 2


def test_two_dicts_are_called_that():
    assert st.diff({"y": [1.0]}, {"y": [2.0]}).summary == "The two dicts first differ in y."
    assert st.diff({"y": [1.0]}, {"y": [1.0]}).summary == "The two dicts agree on 1 tensor."


def test_a_dump_from_the_prompt_is_such_a_file(files):
    stepper("net.onnx", "-c", "run", "-c", "dump all.npz")
    onnx.save(net("Abs"), "other.onnx")
    result = stepper("diff", "all.npz", "other.onnx", "-c", "pt r")
    assert result.status == 1 and 'part at node "r_node"' in result.out, result.out


def test_inputs_are_never_made_up_and_strange_names_are_refused():
    with pytest.raises(StepperError, match="does not hold x"):
        st.diff(net(), {"y": X})
    with pytest.raises(StepperError, match=r"no tensor that the model computes.* holds x, arr_0"):
        st.diff(net(), {"x": X, "arr_0": X})
