"""Which nodes are kept, and why."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import stepper as st
from benchmarks.converters import in_float16
from stepper.values.narrow_floats import clamped, rounded
from tests.onnx_support import model, natively
from tests.precision.models import W, X, is_close, norm, one_large, reasons, stepped

SIGNATURE = "g (float[4, 16] x) => (float[4, 16] y)"
F = np.float32


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_is_that_of_a_cast(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(F)
    anything = np.random.default_rng(0).integers(0, 1 << 32, 200_000, np.uint32).view(F)
    with np.errstate(all="ignore"):
        ties = (halves[:-1] + halves[1:]) / 2
        values = np.concatenate([halves, ties, np.nextafter(ties, F(0)), anything, F([65520])])
        expected = values.astype(dtype).astype(F)
    actual, is_number = rounded(values, np.dtype(dtype)), ~np.isnan(values)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


def test_constants_become_neither_inf_nor_zero():
    values = F([-3.4e38, 1e-12, 0, -np.inf, 1.5])
    assert clamped(values, np.dtype("f2")).tolist() == [-65504, 2**-24, 0, -np.inf, 1.5]


# Each is a model, its feeds, and the nodes that arithmetic says must stay, with their reason.
CASES = {
    "nothing": (norm(), {"x": X}, "", None),
    "one square": (norm(), one_large(), "square mean", "overflow"),
    "whole rows": (norm(), {"x": X * 1000}, "square mean root", "overflow"),
    "tiny rows": (norm(), {"x": X * 1e-4}, "square mean root", "underflow"),
    "cancelling": (
        model(f"{SIGNATURE} {{ up = Add (x, k)  down = Sub (up, k)  y = Tanh (down) }}", k=F(4096)),
        {"x": X},
        "up down",
        "lost accuracy",
    ),
    "a large weight": (
        model(f"{SIGNATURE} {{ a = Relu (x)  y = Div (a, k) }}", k=F(1e5)),
        {"x": X * 100},
        "y",
        "overflow",
    ),
    "a large constant": (
        model(f"{SIGNATURE} {{ k = Constant <value = float {{1e5}}> ()  y = Div (x, k) }}"),
        {"x": X * 100},
        "k y",
        "overflow",
    ),
    "a shared weight": (
        model(f"{SIGNATURE} {{ a = Div (x, k)  b = Clip (a, , k)  y = Neg (b) }}", k=F(1e5)),
        {"x": X * 100},
        "a b",
        "overflow",
    ),
    "an output that is small all over": (
        model(f"{SIGNATURE} {{ a = Tanh (x)  y = Mul (a, k) }}", k=F(2**-24)),
        {"x": X},
        "y",
        "underflow",
    ),
    "whole numbers past 2,048": (
        model("""g (int64[2] n) => (int64[2] y) {
            f = Cast <to = 1> (n)  g = Neg (f)  y = Cast <to = 7> (g) }"""),
        {"n": np.int64([3, 2049])},
        "f g y",
        "lost accuracy",
    ),
    "a mask": (
        model(
            """g (float[4, 16] x, float[16] hide) => (float[4, 16] y) {
                mask = Mul (hide, lowest)  scores = Add (x, mask)  y = Softmax (scores) }""",
            lowest=np.finfo(F).min,
        ),
        {"x": X, "hide": F(np.arange(16) > 11)},
        "",
        None,
    ),
    "a harmless overflow": (
        model(
            f"{SIGNATURE} {{ n = Neg (x)  e = Exp (n)  d = Add (e, one)  y = Div (x, d) }}",
            one=F(1),
        ),
        {"x": X * 10},
        "",
        None,
    ),
    "a score beside a box": (
        model(
            """g (float[1, 4] box, float[1, 1] x) => (float[1, 5] y) {
                square = Mul (x, x)  score = Div (k, square)
                y = Concat <axis = 1> (box, score) }""",
            k=F(60000),
        ),
        {"box": F([[100, 200, 500, 600]]), "x": F([[300]])},
        "square score",
        "overflow",
    ),
}


@pytest.mark.parametrize("memory_limit", [None, 1])
@pytest.mark.parametrize("case", CASES)
def test_the_plan(case, memory_limit):
    proto, feeds, names, reason = CASES[case]
    report = st.precision(proto, feeds, memory_limit=memory_limit)
    assert report.ok and report.to_dict()["keep"] == [f"{name}_node" for name in names.split()]
    assert reasons(report) == dict.fromkeys(report.keep, reason)


@pytest.mark.parametrize("case", CASES)
def test_onnxruntimes_converter_needs_just_these_nodes(case):
    proto, feeds, *_ = CASES[case]
    report = st.precision(proto, feeds)
    keep = report.keep

    def agrees(block_list):
        got, want = stepped(in_float16(proto, block_list), feeds), natively(proto, feeds)
        if case == "a score beside a box":
            got, want = [got[0][:, 4]], [want[0][:, 4]]
        return is_close(got, want, rtol=1e-2 * (want[0].dtype == F))

    assert agrees(keep)
    # It merges the model's own casts with those that it adds, whether they are blocked or not.
    for name in (row["node"] for row in report.kept if row["op"] != "Cast"):
        assert not agrees([other for other in keep if other != name])


def test_a_small_channel_of_one_op_has_its_own_scale():
    text = "g (float[16, 4] x) => (float[16, 4] y) { square = Mul (x, x)  y = Div (k, square) }"
    x = np.tile(F([10, 11, 12, 300]), (16, 1))
    assert st.precision(model(text, k=F(60000)), {"x": x}).keep == ["square_node", "y_node"]


def test_bfloat16_has_the_range_but_not_the_digits():
    assert st.precision(norm(), {"x": X * 1000}, to="bfloat16").keep == []
    shift = model(f"{SIGNATURE} {{ up = Add (x, k)  y = Sub (up, k) }}", k=F(64))
    assert st.precision(shift, {"x": X * 4}).keep == []
    report = st.precision(shift, {"x": X}, to="bfloat16")
    assert reasons(report) == {"up_node": "lost accuracy", "y_node": "lost accuracy"}


def test_a_few_nodes_are_found_among_many():
    lines = [f"t{i + 1} = {'Neg' if i % 2 else 'Identity'} (t{i})" for i in range(120)]
    lines[70:72] = ["t71 = Add (t70, k)", "t72 = Sub (t71, k)"]
    deep = model(f"g (float[4, 16] t0) => (float[4, 16] t120) {{ {' '.join(lines)} }}", k=F(4096))
    assert st.precision(deep, {"t0": X}).keep == ["t71_node", "t72_node"]


def test_the_plan_holds_for_every_feed():
    report = st.precision(norm(), [{"x": X}, one_large(), {"x": X * 1000}, {"x": -X}])
    assert report.keep == ["square_node", "mean_node", "root_node"]
    assert (report.checked, report.kept[-1]["feed"]) == (4, "feed 2")


def test_a_tolerance_of_the_users():
    assert st.precision(norm(), {"x": X}, rtol=0, atol=0).keep == [
        n.name for n in norm().graph.node
    ]


def test_a_loop_that_would_never_end():
    text = """g (float[1] x) => (float[1] y) <float one = {1}, float end = {2100}, bool yes = {1}> {
        y = Loop ("", yes, x) <body = body (int64 i, bool go, float[1] n) => (bool[1] on, float[1] next) {
            next = Add (n, one)
            on = Less (next, end)
        }>
    }"""  # noqa: E501
    report = st.precision(model(text), {"x": F([2040])})
    assert report.keep == ["y_node", "next_node"]
    assert report.kept[1]["failure"] == "a loop does not end"


def test_nodes_without_names_are_pointed_out():
    proto = norm()
    proto.graph.node[0].name = ""
    report = st.precision(proto, one_large())
    assert (report.keep, report.unnamed) == (["Mul", "mean_node"], ["Mul"])


@pytest.mark.parametrize(
    ("proto", "x", "words"),
    [
        (norm(), np.zeros_like(X), 'y is not finite. NaN starts at node "unit_node"'),
        (in_float16(norm(), []), X, "16 bits already"),
        (model("g (float[N] x) => (float[N] y) { y = Neg (x) }"), F([]), "outputs are empty"),
        (model("g (double[1] x) => (double[1] y) { y = Neg (x) }"), [1.0], "nothing in float32"),
    ],
)
def test_what_proves_nothing(proto, x, words):
    report = st.precision(proto, {"x": x})
    assert report.status == 2 and words in report.summary and report.keep is None


@pytest.mark.parametrize(
    ("feeds", "options", "words"),
    [
        ({"x": X}, {"to": "half"}, "not 'half'"),
        (None, {}, "x is not fed"),
        ([X], {}, "a list of them"),
        ({"x": X, "w": W}, {}, "w is not an input"),
    ],
)
def test_a_wrong_call(feeds, options, words):
    with pytest.raises(st.errors.StepperError, match=words):
        st.precision(norm(), feeds, **options)


@pytest.mark.parametrize("feeds", [{"x": X}, [one_large()]])
def test_the_report_is_data(feeds):
    report = st.precision(norm(), feeds)
    assert st.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))) == report
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_native_graph_keeps_its_variables(sess):
    x = st.Variable(F([300, 2]), name="x")
    y = st.sqrt(st.multiply(x, x, name="square"), name="root")
    sess.run(st.global_variables_initializer())
    assert st.precision(sess).keep == ["square", "root"]
    assert sess.run(y).tolist() == [300, 2]


def test_errors_that_cancel_by_luck_do_not_pass():
    # Rounded, k and x each lose 0.375. A fused run rounds only k.
    proto = model("g (float[1] x) => (float[1] y) { y = Sub (x, k) }", k=F(1024.375))
    feeds = {"x": F([1025.375])}
    assert stepped(in_float16(proto, []), feeds) == natively(proto, feeds) == [1]
    assert st.precision(proto, feeds).keep == ["y_node"]
    text = "k = Constant <value = float {1024.375}> ()  y = Sub (x, k)"
    proto = model(f"g (float[1] x) => (float[1] y) {{ {text} }}")
    assert st.precision(proto, feeds).keep == ["k_node", "y_node"]
