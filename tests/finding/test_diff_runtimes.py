"""`diff` against another runtime, which is given cuts of the model."""

import importlib.util
import json
import signal
from functools import partial

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError
from tests.onnx_support import model, natively, onnx
from tests.support import python, stepper

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.normal(size=(3, 4)).astype(np.float32)}


def layers(count=6, planted=3):
    """Layers of MatMul, Add and Tanh. One has Relu, and a side branch is listed inside it."""
    lines, weights, last = [], {}, "x"
    for i in range(count):
        weights[f"w{i}"] = np.random.default_rng(i).normal(size=(4, 4)).astype(np.float32) / 2
        weights[f"b{i}"] = np.full(4, 0.3, np.float32)
        lines += [
            f"m{i} = MatMul ({last}, w{i})  s{i} = Sin ({last})  a{i} = Add (m{i}, b{i})",
            f"c{i} = Cos (s{i})  t{i} = {'Relu' if i == planted else 'Tanh'} (a{i})",
            f"h{i} = Add (t{i}, c{i})",
        ]
        last = f"h{i}"
    body = "\n".join([*lines, f"y = Identity ({last})"])
    return model(f"g (float[N, 4] x) => (float[N, 4] y) {{ {body} }}", **weights)


def with_wrong(op, instead):
    def run(proto, feeds):
        for node in proto.graph.node:
            node.op_type = instead if node.op_type == op else node.op_type
        return natively(proto, feeds)

    return run


def fusing_badly(proto, feeds):
    """Loses the bias of MatMul, Add and Relu, if nothing else needs what is between them."""
    made = {node.output[0]: node for node in proto.graph.node}
    outputs = {output.name for output in proto.graph.output}
    for relu in (node for node in proto.graph.node if node.op_type == "Relu"):
        add = made.get(relu.input[0])
        if add and add.input[0] in made and outputs.isdisjoint([*add.input, *add.output]):
            relu.input[0] = add.input[0]
    return natively(proto, feeds)


def test_a_right_runtime_agrees():
    assert str(st.diff(layers(), feed_dict=X, runner=natively)) == (
        "Stepping and the runner agree on 1 output."
    )


@pytest.mark.parametrize("planted", range(6))
def test_a_wrong_kernel_is_named(planted):
    report = st.diff(layers(planted=planted), feed_dict=X, runner=with_wrong("Relu", "Abs"))
    assert (report.kind, report.stretch) == ("mismatch", [f"t{planted}_node"]), report
    assert (report.node, report.differs_later) == (f"t{planted}_node", None)


@pytest.mark.parametrize("planted", range(6))
def test_a_fault_that_shows_only_while_nodes_are_fused(planted):
    report = st.diff(layers(planted=planted), feed_dict=X, runner=fusing_badly)
    assert report.stretch == [f"{name}{planted}_node" for name in "mat"], report
    assert "may be fused" in report.cause


def test_the_first_of_many_faults_is_named_in_few_cuts():
    calls, wrong = [], with_wrong("Cos", "Cosh")
    report = st.diff(layers(60), feed_dict=X, runner=lambda *a: calls.append(1) or wrong(*a))
    assert (report.op, report.differs_later) == ("Cos", True)
    assert len(calls) < 30


def test_a_difference_that_does_not_reach_the_output_is_not_blamed():
    text = """g (float[3, 4] x) => (float[3, 4] y) {
        e = Exp (x)  positive = Sign (e)  r = Relu (x)  y = Mul (r, positive)
    }"""

    def run(proto, feeds):
        return with_wrong("Relu", "Abs")(proto, feeds) and with_wrong("Exp", "Cosh")(proto, feeds)

    assert st.diff(model(text), feed_dict=X, runner=run).node == "r_node"


def test_small_scores_beside_large_boxes():
    text = """g (float[8, 4] b, float[8, 1] x) => (float[8, 5] y) <float k = {0.001}> {
        big = Relu (b)  s = Sigmoid (x)  p = Mul (s, k)  y = Concat <axis = 1> (big, p)
    }"""
    feeds = {"b": np.full((8, 4), 640), "x": np.full((8, 1), 0.3)}
    report = st.diff(model(text), feed_dict=feeds, runner=with_wrong("Sigmoid", "Tanh"))
    assert report.stretch == ["s_node"], report


def test_an_op_that_the_runtime_refuses_is_named():
    report = st.diff(layers(), feed_dict=X, runner=with_wrong("Relu", "NoSuchOp"))
    assert (report.kind, report.node) == ("error", "t3_node")
    assert "NoSuchOp" in report.cause


def test_a_runner_that_runs_nothing_is_an_error_and_no_finding():
    with pytest.raises(StepperError, match=r"cannot be run by the runner: ZeroDivisionError"):
        st.diff(layers(), feed_dict=X, runner=lambda proto, feeds: 1 / 0)
    with pytest.raises(StepperError, match="a list of the model's 1 output, not a dict"):
        st.diff(layers(), feed_dict=X, runner=lambda proto, feeds: {})


@pytest.mark.parametrize("ignores_feeds", [True, False])
def test_a_runner_that_ignores_the_cut_places_nothing(ignores_feeds):
    def run(proto, feeds):
        return with_wrong("Relu", "Abs")(layers(), X if ignores_feeds else feeds)

    report = st.diff(layers(), feed_dict=X, runner=run)
    assert report.kind == "mismatch" and "or before" in report.summary, report


def test_a_runner_may_spoil_its_feeds_and_reuse_its_buffers():
    def run(proto, feeds):
        results = with_wrong("Relu", "Abs")(proto, feeds)
        for value in feeds.values():
            value[...] = 0
        return results

    assert st.diff(layers(), feed_dict=X, runner=run).stretch == ["t3_node"]


def test_onnxruntimes_own_run_is_cut_too():
    # Its whole run keeps float32 between Add and Sub, where float16 loses the small number.
    text = """g (float16[4] x) => (float16[4] y) <float16 big = {26624}> {
        n = Neg (x)  a = Add (n, big)  s = Sub (a, big)  y = Abs (s)
    }"""
    report = st.diff(model(text), feed_dict={"x": [0.1, 0.2, 0.3, 0.4]})
    assert report.stretch == ["a_node", "s_node"], report


def test_a_crash_of_onnxruntime_is_a_finding(tmp_path):
    # A float16 LSTM's end, and the Linear after it.
    text = """g (float16[6, 1, 2, 16] x) => (float16[2, 6, 4] y) <int64[1] axis = {1}> {
        s = Squeeze (x, axis)  t = Transpose <perm = [1, 0, 2]> (s)  y = MatMul (t, w) }"""
    onnx.save(model(text, w=np.full((16, 4), 0.5, np.float16)), tmp_path / "m.onnx")
    opening = "import onnxruntime; onnxruntime.InferenceSession('m.onnx')"
    if python("-c", opening, cwd=tmp_path).returncode == 0:
        pytest.skip("this onnxruntime opens the model")
    report = st.diff(tmp_path / "m.onnx", feed_dict={"x": np.ones((6, 1, 2, 16))})
    assert (report.status, report.cause) == (1, "it crashes its process with SIGSEGV")
    assert "y_node" in report.stretch and "The fewest nodes" in str(report)
    assert st.diff(layers(), feed_dict=X).ok


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (
            partial(signal.raise_signal, signal.SIGABRT),
            "it crashes its process with SIGABRT",
        ),
        (partial(signal.raise_signal, signal.SIGTERM), "was killed"),
    ],
)
def test_how_the_other_process_ended_is_told(work, words):
    from stepper.importers.onnx.runners import in_child

    with pytest.raises(StepperError, match=words):
        in_child("it", work)


@pytest.mark.parametrize("last", ["Relu", "Shape"])
def test_outputs_in_the_wrong_order_are_no_fault_of_a_node(last):
    text = f"""g (float[3, 4] x) => (y, z) {{ n = Neg (x)  y = Exp (n)  z = {last} (n) }}"""
    with pytest.raises(StepperError, match="out of order: it gave y in the place of z"):
        st.diff(model(text), feed_dict=X, runner=lambda *given: natively(*given)[::-1])


def test_outputs_in_the_wrong_order_do_not_move_the_blame_for_a_real_fault():
    wrong = with_wrong("Relu", "Abs")
    with pytest.raises(StepperError, match="out of order"):
        st.diff(layers(), feed_dict=X, runner=lambda *given: wrong(*given)[::-1])


def test_a_node_that_swaps_its_own_outputs_is_a_fault():
    def run(proto, feeds):
        for node in proto.graph.node:
            node.output.reverse()
        return natively(proto, feeds)

    text = """g (float[3, 4] x) => (float[3, 2] y, float[3, 2] z) {
        n = Neg (x)  y, z = Split <axis = 1, num_outputs = 2> (n) }"""
    assert st.diff(model(text), feed_dict=X, runner=run).stretch == ["y_node"]


@pytest.mark.parametrize("has_a_fault", [False, True])
def test_a_runtime_that_rounds_less_often(has_a_fault):
    text = """g (float[3, 4] x) => (float[3, 4] y) <float step = {0.1}, int8 zero = {0}> {
        q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)  s = Add (d, x)
        p = QuantizeLinear (s, step, zero)  r = DequantizeLinear (p, step, zero)  y = Relu (r)
    }"""

    def run(proto, feeds):
        if {"q_node", "d_node", "s_node", "p_node"} <= {node.name for node in proto.graph.node}:
            proto.graph.node[2].input[0] = "x"
        return with_wrong("Relu", "Abs" if has_a_fault else "Relu")(proto, feeds)

    report = st.diff(model(text), feed_dict={"x": np.linspace(-1, 1, 12).reshape(3, 4)}, runner=run)
    assert report.stretch[-1] == ("y_node" if has_a_fault else "p_node")
    assert ("one step off" in report.cause) != has_a_fault


def test_only_one_onnx_model_can_have_a_runner(g):
    with pytest.raises(StepperError, match="one model"):
        st.diff(layers(), layers(), X, runner=natively)
    with pytest.raises(StepperError, match="Only an ONNX model"):
        st.diff(st.NodeStepper(g.sess, g.e), runner=natively)


class TestOpenVino:
    @pytest.fixture(autouse=True)
    def needs_it(self):
        if importlib.util.find_spec("openvino") is None:
            pytest.skip("needs the openvino extra")

    def test_it_agrees_on_plain_layers(self, tmp_path):
        onnx.save(layers(), tmp_path / "m.onnx")
        result = stepper("diff", tmp_path / "m.onnx", "--runtime", "OpenVINO", "--json")
        assert json.loads(result.out)["summary"] == "Stepping and OpenVINO agree on 1 output."

    def test_its_narrow_integers_are_found(self):
        # Its CPU plugin computes int64 in 32 bits.
        text = """g (int64[2] x) => (float[2] y) {
            n = Neg (x)  s = Mul (n, n)  f = Cast <to = 1> (s)  y = Sqrt (f)
        }"""
        report = st.diff(model(text), feed_dict={"x": [3, 100_000]}, runner="openvino")
        assert report.stretch == ["s_node"], report

    def test_its_telemetry_is_not_loaded(self, tmp_path):
        (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('loaded')")
        onnx.save(layers(1), tmp_path / "m.onnx")
        result = python("-m", "stepper", "diff", "m.onnx", "--runtime", "openvino", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
