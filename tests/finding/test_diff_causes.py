"""Places and causes where the two models are laid out differently."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model

X = {"x": np.float32(np.random.default_rng(0).standard_normal((4, 4)))}
W = np.float32(np.random.default_rng(1).standard_normal((4, 4)) / 2)


def net(body, opset=18, **changes):
    numbers = {"low": -0.5, "high": 0.5, "two": 2, "eps": 1e-5, "w": W, "ones": np.ones(4)}
    weights = {name: np.float32(value) for name, value in (numbers | changes).items()}
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}"
    return model(text, opset, last=np.int64([-1]), **weights)


@pytest.mark.parametrize(
    ("weight", "value", "node"),
    [("low", -0.2, "s"), ("low", -9, "s"), ("high", 0.2, "c"), ("high", 9, "c")],
)
def test_a_wrong_bound_of_a_clip_that_is_split_in_two(weight, value, node):
    body = "m = MatMul (x, w)  %s  a = Add (c, x)  y = Tanh (a)"
    split = net(body % "s = Max (m, low)  c = Min (s, high)", **{weight: value})
    report = st.diff(net(body % "c = Clip (m, low, high)"), split, X)
    assert (report.node, report.weight) == (f"{node}_node", weight), report


@pytest.mark.parametrize(
    ("extra", "stretch"),
    [
        ("c = Clip (m, low, high)", []),
        ("s = Max (m, low)  c = Min (s, high)", ["s_node", "c_node"]),
    ],
)
def test_an_inserted_clip(extra, stretch):
    body = "m = MatMul (x, w)  %s  r = Relu (%s)  n = Mul (r, two)  a = Add (n, x)  y = Tanh (a)"
    report = st.diff(net(body % ("", "m")), net(body % (extra, "c")), X)
    assert (report.node, report.stretch) == ("c_node", stretch)
    assert report.cause.startswith("the reference has no such step")


def test_a_stretch_is_given_as_data():
    candidate = net("e = Exp (x)  t = ReduceMean (e, last)  p = Div (e, t)  y = MatMul (p, w)")
    report = st.diff(net("p = Softmax (x)  y = MatMul (p, w)"), candidate, X)
    assert report.to_dict()["stretch"] == ["e_node", "t_node", "p_node"]
    assert report.reference_stretch == ["p_node"]


def test_an_identity_that_was_added_is_passed_over():
    reference = net("a = Tanh (x)  y = MatMul (a, w)")
    for body, node in {
        "t = Sigmoid (x)  a = Identity (t)  y = MatMul (a, w)": "t_node",
        "a = Tanh (x)  m = MatMul (w, a)  y = Identity (m)": "m_node",
        "a = Tanh (x)  i = Identity (a)  y = MatMul (w, i)": "y_node",
    }.items():
        assert st.diff(reference, net(body), X).node == node


def test_an_epsilon_in_a_fused_node_and_in_its_parts():
    parts = """m = ReduceMean (x, last)  d = Sub (x, m)  s = Pow (d, two)  v = ReduceMean (s, last)
        e = Add (v, eps)  r = Sqrt (e)  n = Div (d, r)  y = MatMul (n, w)"""
    fused = "n = LayerNormalization %s (x, ones)  y = MatMul (n, w)"
    report = st.diff(net(parts), net(fused % "<epsilon = 0.01>"), X)
    assert (report.node, report.cause) == ("n_node", "its attribute epsilon is 0.01, not 1e-05")
    report = st.diff(net(fused % ""), net(parts, eps=0.01), X)
    assert (report.node, report.weight) == ("e_node", "eps")
    assert report.cause.endswith("is 0.01, not 1e-05, which is the reference's epsilon")


def test_another_way_to_mask_is_not_taken_for_the_fault():
    body = """k = Less (x, low)  f = Cast <to = 1> (k)  m = Mul (f, lowest)  a = Add (x, m)
        y = Softmax <axis = %d> (a)"""
    report = st.diff(net(body % 1, lowest=-3e38), net(body % 0, lowest=-1e4), X)
    assert (report.node, report.cause) == ("y_node", "its attribute axis is 0, not 1")


def test_the_heads_of_a_fused_attention():
    def attention(heads):
        text = f"""g (float[1, 5, 8] x) => (float[1, 5, 8] y) {{
            y = com.microsoft.MultiHeadAttention <num_heads = {heads}> (x, x, x)
        }}"""
        return model(text)

    report = st.diff(attention(2), attention(4), {"x": np.resize(X["x"], (1, 5, 8))})
    assert report.cause == "its attribute num_heads is 4, not 2"


# Each of these is: three times, h = op(h @ w + x).
RECURRENCES = {
    "loop": """n = Constant <value_int = 3> ()
        y = Loop (n, "", x) <body = b (int64 i, bool go, float[4, 4] h)
                => (bool on, float[4, 4] g) {
            on = Identity (go)  m = MatMul (h, w)  a = Add (m, x)  g = %s (a)
        }>""",
    "other_order": """n = Constant <value_int = 3> ()
        kept, z = Loop (n, "", x, x) <body = b (int64 i, bool go, float[4, 4] k, float[4, 4] h)
                => (bool on, float[4, 4] same, float[4, 4] g) {
            on = Identity (go)  same = Identity (k)  a = Gemm (h, w, k)  g = %s (a)
        }>
        y = Identity (z)""",
    "scan": """n = Constant <value_ints = [3, 4, 4]> ()  xs = Expand (x, n)
        z, all = Scan (x, xs) <num_scan_inputs = 1, body = b (float[4, 4] h, float[4, 4] each)
                => (float[4, 4] g, float[4, 4] out) {
            m = MatMul (h, w)  a = Add (each, m)  g = %s (a)  out = Identity (g)
        }>
        end = Constant <value_int = 2> ()  y = Gather (all, end)""",
    "unrolled": """a = Gemm (x, w, x)  g = %s (a)  a2 = Gemm (g, w, x)  g2 = Tanh (a2)
        a3 = Gemm (g2, w, x)  y = Tanh (a3)""",
}


@pytest.mark.parametrize("theirs", RECURRENCES)
@pytest.mark.parametrize("ours", RECURRENCES)
def test_loops_that_are_laid_out_differently_are_entered(theirs, ours):
    reference = net(RECURRENCES[theirs] % "Tanh")
    st.testing.assert_same(reference, net(RECURRENCES[ours] % "Tanh"), X)
    report = st.diff(reference, net(RECURRENCES[ours] % "Softsign"), X)
    passes = [frame["iteration"] for frame in report.frames]
    assert (report.node, passes) == ("g_node", [] if ours == "unrolled" else [0]), report
    assert report.cause == "it is Softsign where the reference has Tanh"


def test_a_loops_weight_is_named_inside_and_its_trip_count_outside():
    loop = RECURRENCES["loop"] % "Tanh"
    report = st.diff(net(RECURRENCES["scan"] % "Tanh"), net(loop, w=W + np.eye(4) / 2), X)
    assert (report.node, report.weight, len(report.frames)) == ("m_node", "w", 1)
    report = st.diff(net(loop), net(loop.replace("= 3", "= 4")), X)
    assert (report.node, report.cause) == ("y_node", "the weight n is 4, not 3")


def test_a_fault_whose_error_is_thinned_and_then_grows_again():
    body = "m = MatMul (x, w)  a = Add (m, big)  s = Sub (a, big)  y = Add (s, %s)"
    for last in ("x", "m"):
        report = st.diff(net(body % last, big=2000), net(body % last, big=2000, w=W * 1.02), X)
        assert (report.node, report.weight) == ("m_node", "w"), report
