"""Values where onnxruntime has no kernel, a file is unusual, or a kernel would crash."""

import subprocess
import sys

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively, needs_opset, onnx
from tests.support import ROOT, stepper

ml_dtypes = pytest.importorskip("ml_dtypes")


def test_a_weight_that_says_it_is_not_external(tmp_path):
    w = np.arange(5000, dtype=np.float32)
    proto = model("g (float[1] x) => (float[5000] y) { y = Mul (x, w) }", w=w)
    onnx.save(proto, tmp_path / "a.onnx", save_as_external_data=True, location="a.bin")
    onnx.save(onnx.load(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    (tmp_path / "a.bin").unlink()
    np.testing.assert_array_equal(st.load(tmp_path / "b.onnx").run("y", {"x": [2]}), 2 * w)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("ReduceSum (x)", 4096),
        ("ReduceMean (x)", 1),
        ("ReduceL2 (x)", 64),
        ("ReduceSumSquare (x)", 4096),
        ("CumSum (x, zero)", 4096),
        ("MatMul (x, x)", 4096),
        ('Einsum <equation = "i->"> (x)', 4096),
        ("Softmax (x)", 1 / 4096),
    ],
)
def test_a_long_bfloat16_sum_is_rounded_once(node, expected):
    if "Einsum" in node:
        needs_opset(28)
    sess = st.load(model(f"g (bfloat16[N] x) => (y) {{ y = {node} }}", 28, zero=np.int64(0)))
    y = np.ravel(sess.run("y", {"x": np.ones(4096)}))
    assert (y.dtype, float(y[-1])) == (ml_dtypes.bfloat16, expected)


@pytest.mark.parametrize(
    ("op", "ufunc"), [("Sub", np.subtract), ("Pow", np.power), ("Less", np.less)]
)
@pytest.mark.parametrize(
    ("axis", "aligned"), [(0, (2, 1, 1)), (1, (2, 1)), (0, (2, 2, 1)), (2, (2,))]
)
def test_broadcasting_from_an_axis_before_opset_7(op, ufunc, axis, aligned):
    a = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    b = np.arange(2, 2 + np.prod(aligned), dtype=np.float32).reshape(aligned)
    node = f"y = {op} <broadcast = 1, axis = {axis}> (a, b)"
    text = f"g (float[2, 2, 2] a, float[] b) => (y) {{ {node} }}"
    y = st.load(model(text, 6)).run("y", {"a": a, "b": b.squeeze()})
    np.testing.assert_array_equal(y, ufunc(a, b), strict=True)


def test_a_slope_for_each_channel_before_opset_7():
    sess = st.load(model("g (float[] x) => (y) { y = PRelu (x, s) }", 6, s=np.float32([2, 3])))
    assert sess.run("y", {"x": -np.ones((1, 2, 2))}).tolist() == [[[-2, -2], [-3, -3]]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "node",
    [
        "AveragePool <kernel_shape = [2]> (x)",
        "LpPool <kernel_shape = [2]> (x)",
        'Resize (x, "", by)',
    ],
)
def test_float64_spreads_a_bad_value_as_onnxruntimes_float32_does(node, bad):
    def graph(kind):
        return model(f"g ({kind}[1, 1, 4] x) => (y) {{ y = {node} }}", by=np.float32([1, 1, 2]))

    x = np.float32([[[bad, 1, 2, 3]]])
    [expected] = natively(graph("float"), {"x": x})
    np.testing.assert_allclose(st.load(graph("double")).run("y", {"x": x}), expected, 1e-6)


def test_an_optional_input_that_is_not_fed_is_empty():
    sess = st.load(model("g (optional(float[2]) o) => (bool y) { y = OptionalHasElement (o) }"))
    assert (sess.run("y"), sess.run("y", {"o": [1, 2]})) == (False, True)


@pytest.mark.parametrize(
    "body",
    ["Cast <to = 7> (x)", "Concat <axis = 0> (x, x)", "Identity (free)", "Identity (i)", "Neg (t)"],
)
def test_a_loop_with_no_pass_has_onnxruntimes_types(body):
    proto = model(f"""g (int64 n, float[2] x, double[N, 3] free) => (all) {{
        t = Transpose (free)
        all = Loop (n, "") <body = b (int64 i, bool go) => (bool on, each) {{
            on = Identity (go)  each = {body}
        }}>
    }}""")
    feeds = {"n": np.array(0), "x": np.float32([1, 2]), "free": np.ones((4, 3))}
    [expected] = natively(proto, feeds)
    np.testing.assert_array_equal(st.load(proto).run("all", feeds), expected, strict=True)


@pytest.mark.parametrize("opset", [25, 28])
@pytest.mark.parametrize("source", ["float", "bfloat16"])
@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int8", "uint16"])
def test_quantising_saturates(name, source, opset):
    if name.endswith("int2"):
        needs_opset(25)
    dtype = getattr(ml_dtypes, name, name)
    text = f"g ({source}[5] x, {source} scale) => (y) {{ y = QuantizeLinear (x, scale, zero) }}"
    sess = st.load(model(text, opset, zero=np.zeros((), dtype)))
    y = sess.run("y", {"x": [np.inf, 1e30, 0.5, -1e30, -np.inf], "scale": 0.5})
    limits = ml_dtypes.iinfo(dtype)
    assert y.astype(int).tolist() == [limits.max, limits.max, 1, limits.min, limits.min]


@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize("divisor", [0, -1])
def test_an_integer_division_that_traps_is_a_failure_of_its_node(kind, divisor):
    sess = st.load(model(f"g ({kind}[2] a, {kind} b) => ({kind}[2] y) {{ y = Div (a, b) }}"))
    report = st.check(sess, None, {"a": [4, np.iinfo(kind).min], "b": divisor})
    assert (report.kind, report.node) == ("error", "y_node")
    assert sess.run("y", {"a": [4, -6], "b": -1}).tolist() == [-4, 6]


def test_any_other_crash_names_its_node(tmp_path):
    onnx.save(model("g (float[1] x) => (float[1] y) { y = Neg (x) }"), tmp_path / "m.onnx")
    program = (
        "import os, sys, onnxruntime, stepper as st\n"
        "onnxruntime.InferenceSession.__base__.run = lambda *args: os.abort()\n"
        "st.load(sys.argv[1]).run(None, {'x': [1]})"
    )
    command = [sys.executable, "-c", program, tmp_path / "m.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert "in node 'y_node' (Neg)" in done.stderr


def test_a_part_with_big_weights_keeps_them_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("stepper.importers.onnx.writer._MOST_EMBEDDED", 0)
    monkeypatch.chdir(tmp_path)
    draw = np.random.default_rng(0)
    w, q = draw.normal(size=3001).astype(np.float32), draw.integers(-8, 8, 3001)
    text = """g (float x) => (float[3001] y) {
        t = Abs (x)  d = DequantizeLinear (q, t)  y = Mul (d, w)
    }"""
    onnx.save(model(text, 21, w=w, q=q.astype(ml_dtypes.int4)), "m.onnx")
    assert not stepper("m.onnx", "--feed", "x=2", "-c", "extract d_node y_node -w part").status
    assert (tmp_path / "part/model.onnx").stat().st_size < 1000
    [y] = natively(onnx.load("part/model.onnx"), dict(np.load("part/inputs.npz")))
    np.testing.assert_array_equal(y, np.float32(2 * q) * w)
