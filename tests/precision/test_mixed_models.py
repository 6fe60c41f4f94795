"""The models that `-w` writes, judged by ONNX's checker and by onnxruntime."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively, onnx, onnxruntime
from tests.precision.models import W, X, is_close, norm, one_large, stepped
from tests.precision.test_plans import CASES, SIGNATURE

F = np.float32
FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def written(proto, feeds, tmp_path, **options):
    """The report, and the model that was written, which has to be valid and right."""
    path = tmp_path / "mixed.onnx"
    report = st.precision(proto, feeds, write=path, **options)
    assert report.ok and report.written == str(path), report
    onnx.checker.check_model(path, full_check=True)
    mixed = onnx.load(path)
    assert (mixed.graph.input, mixed.graph.output) == (proto.graph.input, proto.graph.output)
    for each in feeds if isinstance(feeds, list) else [feeds]:
        expected = natively(proto, each)
        assert is_close(stepped(mixed, each), expected, 4e-2 if options else 1e-2)
        if not options:
            assert is_close(onnxruntime.InferenceSession(path).run(None, each), expected)
    assert [file.name for file in tmp_path.iterdir()] == ["mixed.onnx"]
    return report, mixed


def casts(graph):
    return [(n.input[0], n.attribute[0].i) for n in graph.node if n.op_type == "Cast"]


def body_of(graph, index=0):
    owner = next(n for n in graph.node if any(a.HasField("g") for a in n.attribute))
    return [a.g for a in owner.attribute if a.HasField("g")][index]


@pytest.mark.parametrize("case", CASES)
def test_no_cast_is_needless(case, tmp_path):
    _, mixed = written(*CASES[case][:2], tmp_path)
    made = {n.output[0] for n in mixed.graph.node if n.op_type == "Cast"}
    weights = {weight.name for weight in mixed.graph.initializer}
    sources = casts(mixed.graph)
    assert len(set(sources)) == len(sources)
    assert not any(name in made | weights and to in (FLOAT, HALF) for name, to in sources)


def test_weights_are_narrow_and_casts_are_at_the_borders(tmp_path):
    _, mixed = written(norm(), one_large(), tmp_path)
    assert {w.name: w.data_type for w in mixed.graph.initializer}["w"] == HALF
    assert casts(mixed.graph) == [("mean", HALF), ("x", HALF), ("y_float16", FLOAT)]


def test_bfloat16(tmp_path):
    report, mixed = written(norm(), one_large(), tmp_path, to="bfloat16")
    assert mixed.graph.initializer[-1].data_type == onnx.TensorProto.BFLOAT16
    assert not report.ran_whole


ROOT = "square = Mul (a, a)  root = Sqrt (square)"


def test_a_loop(tmp_path):
    text = f"""{SIGNATURE} <int64 n = {{3}}> {{
        y, all = Loop (n, "", x) <body = body (int64 i, bool go, float[4, 16] a)
                => (bool on, float[4, 16] next, float[4, 16] each) {{
            on = Identity (go)  {ROOT}  next = MatMul (root, w)  each = Neg (a)
        }}>
    }}"""
    report, mixed = written(model(text, w=W), one_large(), tmp_path)
    assert report.keep == ["y_node", "square_node", "root_node"]
    assert {w.name: w.data_type for w in mixed.graph.initializer}["w"] == HALF
    report, mixed = written(model(text, w=W), {"x": X}, tmp_path)
    assert report.keep == [] and casts(body_of(mixed.graph)) == []


def test_a_scan(tmp_path):
    text = f"""g (float[16] start, float[4, 16] x) => (float[16] y, float[4, 16] all) {{
        y, all = Scan (start, x) <num_scan_inputs = 1, body = body (float[16] sum, float[16] a)
                => (float[16] next, float[16] each) {{
            {ROOT}  next = Add (sum, root)  each = Neg (root)
        }}>
    }}"""
    report, _ = written(model(text), {"start": X[0], **one_large()}, tmp_path)
    assert report.keep == ["y_node", "square_node", "root_node"]
    _, mixed = written(model(text), {"start": X[0], "x": X}, tmp_path)
    assert casts(body_of(mixed.graph)) == []


def test_a_branch_that_no_feed_takes_stays_float32(tmp_path):
    proto = model(f"""g (bool c, float[4, 16] x) => (float[4, 16] y) {{
        a = Relu (x)
        y = If (c) <then_branch = yes () => (float[4, 16] root) {{ {ROOT} }},
                    else_branch = no () => (float[4, 16] other) {{ other = Neg (a) }}>
    }}""")
    yes, no = ({"c": np.array(c), **one_large()} for c in (True, False))
    report, mixed = written(proto, no, tmp_path)
    assert (report.keep, report.not_run) == ([], ["square_node", "root_node"])
    assert is_close(stepped(mixed, yes), natively(proto, yes))
    report, _ = written(proto, [no, yes], tmp_path)
    assert (report.keep, report.not_run) == (["y_node", "square_node", "root_node"], [])


def test_a_function_that_is_called_twice(tmp_path):
    text = f"""{SIGNATURE} {{ h = local.size (x, w)  y = local.size (h, w) }}
        <domain: "local", opset_import: ["" : 18]>
        size (a, m) => (b) {{ {ROOT}  b = MatMul (root, m) }}"""
    report, mixed = written(model(text, w=W), one_large(), tmp_path)
    assert report.keep == ["h_node", "y_node", "square_node", "root_node"]
    assert [w.data_type for w in mixed.graph.initializer] == [HALF]


def test_ops_with_no_narrow_form(tmp_path):
    text = """g (float[1, 1, 4, 16] x) => (float[1, 1, 8, 32] y, float[4] z) {
        a = com.microsoft.Gelu (x)
        y = Resize (a, "", scales)
        steps = Range (zero, four, one)
        s = SplitToSequence (steps)
        z = ConcatFromSequence <axis = 0> (s)
    }"""
    proto = model(text, scales=F([1, 1, 2, 2]), zero=F(0), four=F(4), one=F(1))
    report, mixed = written(proto, {"x": X[None, None]}, tmp_path)
    assert (report.keep, report.unsupported) == ([], ["steps_node", "s_node", "z_node"])
    assert casts(mixed.graph) == [("x", HALF), ("y_float16", FLOAT)]


def test_outputs_that_no_node_of_their_own_gives(tmp_path):
    text = """g (float[2] x) => (float[2] x, float[2] y, float[2] z, float[2] k, float[2] full) {
        y = Neg (x)  z = Cast <to = 1> (y)  shape = Shape (y)
        full = ConstantOfShape <value = float[1] {3}> (shape)
    }"""
    written(model(text, k=F([1, 2])), {"x": F([1, 2])}, tmp_path)


def test_large_weights_get_a_new_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("stepper.importers.onnx.mixed_precision.MOST_EMBEDDED", 1000)
    wide = np.tile(W, (1, 4))
    proto = model("g (float[4, 16] x) => (float[4, 64] y) { y = MatMul (x, w) }", w=wide)
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True, location="out.onnx.data")
    before = (tmp_path / "out.onnx.data").read_bytes()
    assert st.precision(tmp_path / "in.onnx", {"x": X}, write=tmp_path / "out.onnx").ok
    assert (tmp_path / "out.onnx.data").read_bytes() == before
    assert (tmp_path / "out.onnx.1.data").stat().st_size == wide.size * 2
    outputs = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": X})
    assert is_close(outputs, [X @ wide])


def test_a_wrong_model_does_not_replace_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "stepper.importers.onnx.mixed_precision.clamped", lambda array, dtype: -array
    )
    (path := tmp_path / "out.onnx").write_text("old")
    report = st.precision(norm(), {"x": X}, write=path)
    assert (report.status, report.written) == (1, None) and "its output y differs" in report.summary
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.onnx", "old")]


@pytest.mark.parametrize(("op", "opset"), [("Add", 13), ("Pow", 15), ("Conv", 22)])
def test_bfloat16_raises_the_opset_as_far_as_it_has_to(op, opset, tmp_path):
    text = f"""g (float[1, 4, 16] x) => (float[1, 4, 1] y) {{
        a = {op} (x, w)  y = ReduceSum <axes = [2]> (a)
    }}"""
    w = np.abs(W[:4, :4, None] if op == "Conv" else W[0])
    report, mixed = written(model(text, 11, w=w), {"x": np.abs(X[None])}, tmp_path, to="bfloat16")
    assert report.keep == report.unsupported == [] and mixed.opset_import[0].version == opset


def test_a_model_that_crashes_onnxruntimes_optimiser_for_the_cpu(tmp_path):
    text = """g (float[6, 1, 2, 16] x) => (float[2, 6, 4] y) <int64[1] axis = {1}> {
        s = Squeeze (x, axis)  t = Transpose <perm = [1, 0, 2]> (s)  y = MatMul (t, w) }"""
    proto, path = model(text, w=np.full((16, 4), 0.5, F)), tmp_path / "mixed.onnx"
    feeds = {"x": np.ones((6, 1, 2, 16), F)}
    assert "in a whole run" in str(st.precision(proto, feeds, write=path))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    assert (onnxruntime.InferenceSession(path, options).run(None, feeds)[0] == 8).all()
