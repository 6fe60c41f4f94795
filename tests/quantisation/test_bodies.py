"""Quantised nodes within loops and branches."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model
from tests.quantisation.models import change_weight, native_snr, quantised, snr, weights

X = {"x": np.float32(np.random.default_rng(0).normal(size=(4, 16)))}
LAYERS = """[up] u = MatMul (h, w0)  [act] a = LeakyRelu <alpha = 0.2> (u)
    [down] d = MatMul (a, w1)  [skip] s = Add (d, h)  [squash] out = Tanh (s)"""
RESULT = "float[4, 16] out"


def _if(body, result):
    return f"""[branch] {result} = If (yes) <then_branch = t () => ({RESULT}) {{ {body} }},
        else_branch = e () => (float[4, 16] other) {{ other = Neg (x) }}>"""


def _loop(body, start):
    return f"""[loop] y = Loop (passes, yes, {start}) <body = b (int64 i, bool go, float[4, 16] h)
        => (bool on, float[4, 16] next) {{ on = Identity (go)  {body} }}>"""


BODIES = {
    "if": f"h = Sin (x)  {_if(LAYERS, 'y')}",
    "loop": _loop(f"{LAYERS}  next = Identity (out)", "x"),
    "if in a loop": _loop(_if(LAYERS, "next"), "x"),
}


def pair(kind, form, passes=3):
    text = f"g (float[4, 16] x) => (float[4, 16] y) {{ {BODIES[kind]} }}"
    arrays = weights(w0=(16, 16), w1=(16, 16)) | {"yes": True, "passes": passes}
    original = model(text, 21, **arrays)
    options = {"extra_options": {"EnableSubgraph": True}} if form == "dynamic" else {}
    return original, quantised(original, form, **options)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


@pytest.mark.parametrize("form", ["dynamic", "4 bits"])
@pytest.mark.parametrize("kind", BODIES)
def test_rounding_is_no_fault(kind, form):
    original, copy = pair(kind, form)
    report = st.diff(original, copy, X, min_snr=5)
    assert report.ok and report.quantised and not report.faults, report
    assert report.snr_db == pytest.approx(native_snr(original, copy, X), abs=0.01)


@pytest.mark.parametrize("kind", BODIES)
def test_a_wrong_attribute_is_found_though_the_outputs_reach_the_threshold(kind):
    original, copy = pair(kind, "dynamic")
    next(node for node in nodes_of(copy.graph) if node.name == "act").attribute[0].f = 0.25
    assert native_snr(original, copy, X) > 20
    report = st.diff(original, copy, X)
    assert (report.status, report.node, report.reference["node"]) == (1, "act", "act"), report
    assert "alpha" in report.cause
    assert [frame["node"] for frame in report.frames] == {
        "if": ["branch"],
        "loop": ["loop"],
        "if in a loop": ["loop", "branch"],
    }[kind]


def test_the_passes_of_a_loop_that_settles_are_not_mixed_up():
    report = st.diff(*pair("loop", "dynamic", passes=110), X, min_snr=-5)
    assert report.ok and not report.faults, report


def test_a_loop_that_rounding_ends_a_pass_early():
    def counting(start):
        text = f"""g (float[8] x) => (float[8] y) <float step = {{0.05}}, float end = {{0.99}}> {{
            y = Loop (passes, yes, x) <body = b (int64 i, bool go, float[8] h) => (bool on, n) {{
                {start}  n = Add (r, step)  top = ReduceMax <keepdims = 0> (n)  on = Less (top, end)
            }}> }}"""
        return model(text, yes=True, passes=9)

    copy = counting("q = QuantizeLinear (h, step)  r = DequantizeLinear (q, step)")
    report = st.diff(counting("r = Identity (h)"), copy, {"x": np.full(8, 0.88)})
    assert report.snr_db == pytest.approx(snr(1.03, 1.0), abs=0.01)
    assert report.ok and not report.faults, report


def test_a_wrong_weight_is_found():
    original, copy = pair("loop", "dynamic")
    change_weight(copy, "w1_quantized", lambda codes: codes - 2)
    report = st.diff(original, copy, X, min_snr=5)
    assert (report.status, report.reference["node"]) == (1, "down"), report
    assert "w1_quantized is shifted by -2 steps" in report.cause


def test_a_loop_too_long_to_write_out_is_not_called_right(monkeypatch):
    monkeypatch.setattr("stepper.analysis.diff.bodies._MOST_NODES", 10)
    report = st.diff(*pair("loop", "dynamic"), X)
    assert report.status == 2 and 'a fault within "loop" (Loop) might pass' in report.summary
