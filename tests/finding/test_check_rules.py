"""Decisions, overflows, chains of origins, and causes."""

import numpy as np
import onnx
import pytest

import stepper as st
from tests.onnx_support import model
from tests.support import stepper


def checked(body, x, output="float[N]", dtype="float", **weights):
    proto = model(f"g ({dtype}[N] x) => ({output} y) {{ {body} }}", **weights)
    return st.check(proto, feed_dict={"x": x})


K = {"k": np.float32(1e6), "n": np.int64([1]), "zero": np.float32(0)}


@pytest.mark.parametrize(
    ("body", "output", "x", "matters"),
    [
        ("s = Sqrt (x)  y = ArgMin (s)", "int64[1]", [-4, -9], True),
        ("s = Sqrt (x)  y = ArgMax (s)", "int64[1]", [-4, 9], True),
        # Even in float64 both are Inf, and the first is chosen only by luck.
        ("s = Exp (x)  y = ArgMax (s)", "int64[1]", [2000, 1000, 1], True),
        ("s = Exp (x)  v, y = TopK (s, n)", "int64[1]", [1, 900, 800], True),
        ("s = Exp (x)  y = ArgMax (s)", "int64[1]", [1, 2000, 3], False),
        ("s = Exp (x)  y = Greater (s, k)", "bool[N]", [1000, 2000], False),
        ("s = Exp (x)  r = Mul (s, k)  y = Less (s, r)", "bool[N]", [1000], True),
        ("s = Log (x)  y = Greater (s, k)", "bool[N]", [-1, 1], True),
        ("s = Log (x)  y = Equal (s, k)", "bool[N]", [-1, 1], True),
        ("s = Exp (x)  y = Cast <to = 6> (s)", "int32[N]", [1000], True),
        ("s = Exp (x)  y = Cast <to = 9> (s)", "bool[N]", [1000], False),
        ("s = Log (x)  y = Shape (s)", "int64[1]", [-1], False),
        (
            "s = Log (x)  g = Greater (s, k)  p = Greater (x, zero)  y = And (g, p)",
            "bool[N]",
            [-1, 1],
            False,
        ),
    ],
)
def test_a_decision_matters_if_its_other_outcome_would(body, output, x, matters):
    report = checked(body, x, output, **K)
    assert report.node == ("s_node" if matters else None), report


def test_a_choice_among_masked_elements_is_no_decision_on_an_origin():
    body = "l = Log (x)  p = Greater (x, zero)  w = Where (p, l, low)  v, y = TopK (w, n)"
    weights = {"zero": np.float32(0), "low": np.float32(-np.inf), "n": np.int64([3])}
    assert checked(body, [-1, 2, -3], "int64[3]", **weights).ok


def test_the_report_names_the_decision():
    report = checked("s = Log (x)  y = Greater (s, k)", [-1], "bool[N]", **K)
    assert report.decision == {"node": "y_node", "op": "Greater"}


@pytest.mark.parametrize(
    ("body", "x", "node"),
    [
        ("m = Neg (x)  e = Exp (m)  d = Add (e, one)  y = Div (x, d)", [-200, 3], None),
        ("m = Neg (x)  e = Exp (m)  d = Add (e, one)  y = Div (x, d)", [-6e4], None),
        ("e = Exp (x)  d = Add (e, one)  y = Log (d)", [20], "e_node"),
        ("e = Mul (x, x)  r = Sqrt (e)  y = Div (x, r)", [1000], "e_node"),
    ],
)
def test_an_overflow_is_judged_by_what_float64_gives(body, x, node):
    assert checked(body, x, "float16[N]", "float16", one=np.float16(1)).node == node


def test_an_overflow_is_blamed_although_the_next_one_gives_the_same_result():
    norm = "{1}_sq = Mul ({0}, {0})  {1}_r = Sqrt ({1}_sq)  {1} = Div ({0}, {1}_r)  ".format
    body = norm("x", "a") + "b = Mul (a, big)  c = Add (x, b)  " + norm("c", "y")
    report = checked(body, [300], "float16[N]", "float16", big=np.float16(-1000))
    assert report.node == "a_sq_node"
    assert [origin["node"] for origin in report.other_origins] == ["y_sq_node"]


def test_each_origin_that_matters_is_listed_and_what_follows_from_one_is_not(sess):
    x = st.constant([0.0, -1.0])
    hidden = st.where(x > 0, st.log(x, name="hidden"), x)
    chain = st.multiply(x, st.divide(1.0, x, name="first"), name="follows")
    report = st.check(sess, [hidden, chain, st.sqrt(x, name="second")])
    assert (report.node, report.becomes_nan["node"]) == ("first", "follows")
    assert [origin["node"] for origin in report.other_origins] == ["second"]
    assert report.harmless_nodes == ["hidden"]


def test_very_many_origins_are_not_all_tried(sess):
    x = st.constant([-1.0])
    report = st.check(sess, [st.sqrt(x) for _ in range(40)])
    assert 1 + len(report.other_origins) + report.untried_origins == 40


@pytest.mark.parametrize(("trainable", "node"), [(True, "w"), (False, None)])
def test_an_inf_is_a_mask_unless_it_is_in_a_trainable_weight(sess, trainable, node):
    y = st.tanh(st.Variable(np.inf, trainable=trainable, name="w"))
    sess.run(st.global_variables_initializer())
    assert st.check(sess, y).node == node


def test_a_mean_of_nothing(sess):
    report = st.check(sess, st.reduce_mean(st.constant([1.0])[:0]))
    assert report.cause == "the mean of an empty tensor"


def test_an_index_out_of_range_is_given_with_its_place():
    text = "g (float[2, 3] x, int64[2, 2] i) => (float[2, 2, 2] y) { y = Gather <axis = 1> (x, i) }"
    report = st.check(model(text), None, {"x": np.ones((2, 3)), "i": [[0, -3], [3, 1]]})
    assert (report.kind, report.tensor, report.index) == ("error", "i", [1, 0])
    assert report.cause == "index 3 at i[1, 0] is out of range: x has the size 3 on axis 1"


@pytest.mark.parametrize(
    ("signature", "op", "indices", "cause"),
    [
        ("int64[2, 2] i", "GatherND (x, i)", [[0, 7], [1, 9]], "9 at i[1, 1]"),
        ("int64[3, 1] i", "GatherND <batch_dims = 1> (x, i)", [[4], [9], [0]], "9 at i[1, 0]"),
        ("int64[3, 1] i", "ScatterElements <axis = 1> (x, i, u)", [[4], [9], [0]], "9 at i[1, 0]"),
        ("int64[3] i", "NegativeLogLikelihoodLoss (x, i)", [4, 9, 0], "9 at i[1]"),
    ],
)
def test_an_index_is_held_against_its_own_axis(signature, op, indices, cause):
    text = f"g (float[3, 9] x, {signature}) => (float[N] y) {{ y = {op} }}"
    proto = model(text, u=np.ones((3, 1), np.float32))
    report = st.check(proto, None, {"x": np.ones((3, 9)), "i": indices})
    assert report.cause == f"index {cause} is out of range: x has the size 9 on axis 1"


@pytest.mark.parametrize(
    ("body", "x", "cause"),
    [
        ("y = ReduceProd (x)", [1e30, 1e30], "overflows float32"),
        ("y = ReduceL2 (x)", [3e38, 3e38], "overflows float32"),
        ("y = ReduceLogSum (x)", [0, 0], None),
    ],
)
def test_any_op_is_said_to_overflow_if_float64_shows_it(body, x, cause):
    assert checked(body, x).cause == cause


def test_a_negative_stored_variance():
    text = "g (float[1, 2] x) => (float[1, 2] y) { y = BatchNormalization (x, s, b, m, v) }"
    weights = dict.fromkeys("sbm", np.float32([1, 1])) | {"v": np.float32([1, -1])}
    report = st.check(model(text, **weights), None, {"x": [[1, 2]]})
    assert report.cause == "the stored variance is negative"


def test_a_loss_whose_labels_are_all_ignored():
    text = (
        "g (float[1, 3] x) => (float y) { y = SoftmaxCrossEntropyLoss <ignore_index = 9> (x, t) }"
    )
    report = st.check(model(text, t=np.int64([9])), None, {"x": [[1, 2, 3]]})
    assert report.cause.startswith("every label is ignored")


def test_an_overflow_is_followed_in_float64_through_any_native_op(sess):
    x = st.constant(np.float16([1, -6e4]))
    assert st.check(sess, x[1] / st.reduce_sum(st.reshape(st.exp(-x), st.shape(x)))).ok


@pytest.mark.parametrize(("last", "results"), [("Div (x, r)", "other"), ("Identity (r)", "finite")])
def test_a_float16_overflow_that_a_cpu_hides_comes_with_both_facts(tmp_path, last, results):
    text = f"g (float16[1] x) => (float16[1] y) {{ e = Mul (x, x)  r = Sqrt (e)  y = {last} }}"
    onnx.save(model(text), tmp_path / "m.onnx")
    done = stepper("check", tmp_path / "m.onnx", "--feed", "x=[300]")
    assert f"The whole model's run gave {results} results.\nA CPU may keep" in done.out


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("y = ReduceMax (s)", "s_node"),
        ("n = Neg (s)  y = ReduceMin (n)", "s_node"),
        ("p = Greater (x, zero)  m = Max (s, x)  y = Where (p, m, x)", None),
    ],
)
def test_a_nan_that_a_maximum_passes_over_matters_unless_it_is_masked(body, node):
    assert checked(f"s = Sqrt (x)  {body}", [4e12, -1], zero=np.float32(0)).node == node


BRANCH = """{} = If (c) <then_branch = t () => (float16[N] z) {{ {} }},
    else_branch = u () => (float16[N] w) {{ w = Identity (x) }}>  """.format
SQUARED_TWICE = """e = Loop (two, c, x) <body = b (int64 i, bool k, float16[N] a)
    => (bool go, float16[N] z) { go = Identity (k)  z = Mul (a, a) }>  """


@pytest.mark.parametrize(
    ("body", "is_clean"),
    [
        ("e = Exp (x)  " + BRANCH("y", "z = Div (x, e)"), True),
        (BRANCH("e", "z = Exp (x)") + "y = Div (x, e)", True),
        (SQUARED_TWICE + "y = Div (x, e)", True),
        (BRANCH("e", "z = Mul (x, x)") + "r = Sqrt (e)  y = Div (x, r)", False),
    ],
)
def test_an_overflow_is_followed_in_float64_into_and_out_of_bodies(body, is_clean):
    weights = {"c": np.bool_(True), "two": np.int64(2)}
    assert checked(body, [6e4], "float16[N]", "float16", **weights).ok == is_clean


def test_a_kernels_message_comes_without_its_failed_assertion():
    report = checked("y = Add (x, w)", [1, 2], w=np.float32([1, 2, 3]))
    assert report.cause.startswith("Attempting to broadcast")
