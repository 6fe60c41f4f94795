import numpy as np
import pytest
from hypothesis import given, settings, strategies as some

import stepper as st
from tests.onnx_support import model, natively, onnxruntime, tokens

RANDOM = np.random.default_rng(0)
W, V, B = (RANDOM.standard_normal(shape).astype(np.float32) for shape in ((4, 4), (4, 4), 4))
X = {"x": RANDOM.standard_normal((4, 4)).astype(np.float32)}
BODY = """
    m = MatMul (x, w)
    a = Add (m, b)
    r = LeakyRelu <alpha = 0.1> (a)
    t = Transpose <perm = [1, 0]> (r)
    d = Sub (t, x)
    p = MatMul (d, v)
    y = Tanh (p)
"""


def net(body=BODY, **changes):
    weights = {"w": W, "v": V, "b": B, "k": np.float32(1.1)} | changes
    return model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", **weights)


def scramble(proto):
    """Every tensor takes the name of another, so that names mislead."""
    graph = proto.graph
    names = sorted({n for node in graph.node for n in (*node.input, *node.output)})
    new = dict(zip(names, names[1:] + names[:1], strict=True))
    for node in graph.node:
        node.input[:], node.output[:] = map(new.get, node.input), map(new.get, node.output)
    for named in (*graph.input, *graph.output, *graph.initializer):
        named.name = new.get(named.name, f"unused {named.name}")
    return proto


@pytest.mark.parametrize("rename", [lambda proto: proto, scramble])
@pytest.mark.parametrize(
    ("old", "new", "node", "cause"),
    [
        ("alpha = 0.1", "alpha = 0.2", "r_node", "its attribute alpha is 0.2"),
        ("Sub (t, x)", "Sub (x, t)", "d_node", "its operands are swapped"),
        ("[1, 0]", "[0, 1]", "t_node", "its attribute perm is [0, 1], not [1, 0]"),
        ("Tanh", "Sigmoid", "y_node", "it is Sigmoid where the reference has Tanh"),
        ("LeakyRelu <alpha = 0.1>", "Identity", "r_node", "it is Identity"),
        ("d = Sub (t, x)", "s = Mul (t, k)  d = Sub (s, x)", "s_node", "has no such step"),
        ("MatMul (d, v)", "MatMul (t, v)", "p_node", "where the reference takes"),
    ],
)
def test_a_changed_node_is_named(old, new, node, cause, rename):
    report = st.diff(net(), rename(net(BODY.replace(old, new))), X)
    assert (report.ok, report.kind, report.node) == (False, "mismatch", node), report
    assert cause in (report.cause or "")


@pytest.mark.parametrize(("weight", "node"), [("w", "m_node"), ("b", "a_node"), ("v", "p_node")])
def test_a_changed_weight_is_named_at_its_node_even_where_the_reference_fuses(weight, node):
    changed = {"w": W, "b": B, "v": V}[weight].copy()
    changed.flat[1] += 0.05
    fused = BODY.replace("m = MatMul (x, w)", "").replace("Add (m, b)", "Gemm (x, w, b)")
    for reference in (net(), net(fused)):
        report = st.diff(reference, net(**{weight: changed}), X)
        assert (report.node, report.weight) == (node, weight), report


def test_renamed_fused_and_narrowed_copies_agree():
    fused = BODY.replace("m = MatMul (x, w)", "").replace("Add (m, b)", "Gemm (x, w, b)")
    half = BODY.replace("(x, w)", "(h, w)").replace("(t, x)", "(t, h)").replace("y =", "z =")
    halves = {name: value.astype(np.float16) for name, value in (("w", W), ("v", V), ("b", B))}
    st.testing.assert_same(net(), scramble(net(fused)), X)
    st.testing.assert_same(
        net(), net(f"h = Cast <to = 10> (x) {half} y = Cast <to = 1> (z)", **halves), X
    )
    assert "1 could not be paired" in str(st.diff(net(fused), net(), X))


def test_rounding_that_piles_up_is_not_blamed_on_a_node():
    def chain(nudge):
        steps = "".join(
            f"s{i + 1} = Mul (t{i}, three)  t{i + 1} = Sin (s{i + 1}) " for i in range(40)
        )
        return net(
            f"t0 = Mul (x, k) {steps} y = Identity (t40)",
            k=np.float32(1 + nudge),
            three=np.float32(3),
        )

    report = st.diff(chain(0), chain(2e-7), X)
    assert not report.ok
    assert report.summary.startswith("No single node is wrong, but the outputs differ.")


def test_tolerances_follow_the_scale_and_can_be_set():
    def shifted(offset):
        return model(
            "g (float[3] x) => (float[3] y) { y = Add (x, b) }", b=np.float32([0, offset, 0])
        )

    feeds = {"x": np.float32([100, 1e-6, -50])}
    assert st.diff(shifted(0), shifted(1e-4), feeds).ok
    assert not st.diff(shifted(0), shifted(1e-4), feeds, rtol=0, atol=1e-6).ok
    assert not st.diff(shifted(0), shifted(0.5), {"x": np.float32([1, 1, -3e38])}).ok


def test_a_fault_that_makes_a_later_node_fail():
    text = """g (float[2, 3] x) => (float[3, 3] y) {
        t = Transpose <perm = [1, 0]> (x)
        y = MatMul (t, x)
    }"""
    report = st.diff(model(text), model(text.replace("[1, 0]", "[0, 1]")), {"x": X["x"][:2, :3]})
    assert report.node == "t_node"
    assert 'Later, node "y_node" (MatMul) fails' in str(report)


def test_models_whose_outputs_differ_are_never_the_same():
    text = "g (float[4, 4] x) => (float[4, 4] y, float[4, 4] z) { y = Neg (x)  z = Abs (x) }"
    assert not st.diff(model(text), net("y = Neg (x)"), X).ok
    assert not st.diff(net("y = Identity (x)"), net("y = Transpose (x)"), X).ok
    with pytest.raises(AssertionError, match="The models part at node"):
        st.testing.assert_same(net(), net("y = Cos (x)"), X)


def test_native_graphs_too():
    def session(slope):
        with st.Graph().as_default():
            x = st.placeholder(st.float32, name="x")
            st.tanh(st.multiply(x, st.Variable(slope, name="slope"), name="scaled"))
            sess = st.Session()
            sess.run(st.global_variables_initializer())
        return sess

    report = st.diff(session(1.0), session(1.5), X)
    assert (report.node, report.weight) == ("scaled", "slope:0")


def test_one_model_against_its_own_whole_run():
    assert st.diff(net(), feed_dict=X).ok
    half = model("g (float16[1] x) => (float16[1] y) { s = Mul (x, x)  y = Div (s, x) }")
    report = st.diff(half, feed_dict={"x": [300]})
    assert (report.kind, report.node) == ("mismatch", "s_node")
    assert "is inf, not 300.0" in str(report)


def test_no_alarm_on_minilm_or_its_optimised_copy(minilm, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(minilm, options)
    for path in (minilm, tmp_path / "optimised.onnx"):
        st.testing.assert_finite(path, None, tokens())
        st.testing.assert_same(minilm, path, tokens())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(some.data())
def test_one_changed_op_in_a_random_graph_is_named(data):
    unary, binary = ["Relu", "Neg", "Abs", "Tanh", "Identity", "Transpose"], ["Add", "Sub", "Mul"]
    ops = data.draw(some.lists(some.sampled_from(unary + binary), min_size=2, max_size=10))
    names = ["x", *(f"t{i}" for i in range(len(ops) - 1)), "y"]
    inputs = [
        f"{names[i]}, {data.draw(some.sampled_from(names[: i + 1]))}" if op in binary else names[i]
        for i, op in enumerate(ops)
    ]

    def built(ops):
        return net(" ".join(map("{} = {} ({})".format, names[1:], ops, inputs)))

    at = data.draw(some.integers(0, len(ops) - 1))
    other = data.draw(some.sampled_from(binary if ops[at] in binary else unary))
    changed = built([*ops[:at], other, *ops[at + 1 :]])
    gap = np.abs(natively(built(ops), X)[0] - natively(changed, X)[0]).max()
    report = st.diff(built(ops), scramble(changed) if data.draw(some.booleans()) else changed, X)
    if gap == 0 or gap > 0.1:
        assert report.node == (f"{names[at + 1]}_node" if gap else None), report


def test_a_wrong_value_that_the_reference_has_elsewhere():
    body = "a = Add (x, k)  c = Add (a, j)  d = Add (c, k)  y = Add (d, k)"
    one, two = np.float32(1), np.float32(2)
    report = st.diff(net(body, k=one, j=one), net(body, k=one, j=two), X)
    assert (report.node, report.weight) == ("c_node", "j")


def test_a_tensor_that_is_small_all_over_is_still_compared():
    tiny = np.float32(1e-8)
    assert not st.diff(net("y = Mul (x, k)", k=tiny), net("y = Mul (x, k)", k=-tiny), X).ok


def test_a_float16_side_input_does_not_excuse_a_float32_node():
    body = "m = Mul (x, k)  h = Cast <to = 10> (x)  f = Cast <to = 1> (h)  y = Add (m, f)"
    assert st.diff(net(body), net(body, k=np.float32(1.11)), X).node == "m_node"


def test_a_model_with_random_numbers_agrees_with_itself():
    body = "r = RandomNormalLike (x)  y = Add (r, w)"
    assert st.diff(net(body), net(body), X).ok
    assert st.diff(net(body), net(body, w=V), X).weight == "w"


def test_a_value_that_was_dropped_is_computed_from_the_references_inputs():
    body = "a = %s (x)  n = Neg (a)  r = Relu (n)  y = Add (r, a)"
    assert st.diff(net(body % "Abs"), net(body % "Relu"), X).node == "a_node"
