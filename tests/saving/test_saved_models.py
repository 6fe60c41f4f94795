"""Saved calls of ONNX models and of native graphs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from stepper.errors import SavedCallWarning
from stepper.sharing.save import save_call
from tests.onnx_support import LOOP, model, natively, onnx, onnxruntime
from tests.support import EXAMPLES, stepper

LOG = "g (float[N, 2] x) => (float[N, 2] y) { s = Sub (x, w)  t = Log (s)  y = Mul (t, w) }"
SERVING = """
import numpy as np, onnxruntime as ort
options, w = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.array(4, np.float32))
options.add_initializer("w", w)
sess = ort.InferenceSession("m.onnx", options)
for x in (5, 3):
    sess.run(None, {"x": np.full((1, 2), x, np.float32)})
"""


def write(name, text, opset=21, **weights):
    onnx.save(model(text, opset, **weights), name)


def verdict(*arguments):
    done = stepper(*arguments, "--json")
    return done.status, json.loads(done.out)


@pytest.mark.parametrize("x", ["[[5, 1]]", "[[5, 3]]"])
def test_check_gives_the_same_verdict_without_the_model(x):
    write("m.onnx", LOG, w=np.float32(2))
    first = verdict("check", "m.onnx", "--feed", f"x={x}", "--save", "a bug")
    os.remove("m.onnx")
    assert first[0] == (x == "[[5, 1]]")
    assert verdict("check", "a bug") == first
    assert st.check("a bug").to_dict() == first[1]
    assert verdict("check", "a bug", "--feed", "x=[[3, 3]]")[0] == 0
    plain = onnxruntime.InferenceSession("a bug/model.onnx")
    [y] = plain.run(None, dict(np.load("a bug/inputs.npz")))
    np.testing.assert_array_equal(y, np.load("a bug/actual.npz")["y"])
    assert plain.run(None, {"x": np.full((7, 2), 3, np.float32)})[0].shape == (7, 2)
    libraries = json.loads(Path("a bug/call.json").read_text())["libraries"]
    assert libraries["onnxruntime"] == onnxruntime.__version__


def test_a_doubt_about_made_up_inputs_stays():
    write("m.onnx", "g (float[9] x) => (float[9] y) { y = Log (x) }")
    first = verdict("check", "m.onnx", "--save", "bug")
    assert first[0] == 2 and verdict("check", "bug") == first


def test_diff_saves_both_sides_and_its_tolerance():
    write("a.onnx", LOG, w=np.float32(2))
    write("b.onnx", LOG, w=np.float32(2.00001))
    feed = "--feed", "x=[[5, 3]]"
    first = verdict("diff", "a.onnx", "b.onnx", *feed, "--rtol=0", "--atol=0", "--save", "bug")
    assert first[0] == 1 and first[1]["kind"] == "mismatch"
    os.remove("a.onnx"), os.remove("b.onnx")
    assert verdict("diff", "bug") == first
    assert verdict("diff", "bug", "--rtol=0.1")[0] == 0
    np.testing.assert_allclose(np.load("bug/expected.npz")["y"], 2 * np.log([[3, 1]]), 1e-6)
    assert np.load("bug/actual.npz")["y"][0, 1] < 0
    # As a reference, the folder stands for the reference that it holds.
    write("fixed.onnx", LOG, w=np.float32(2))
    assert verdict("diff", "bug", "fixed.onnx", "--rtol=0", "--atol=0")[0] == 0
    assert verdict("diff", "fixed.onnx", "bug", "--rtol=0", "--atol=0") == first


def test_the_prompt_saves_the_call_as_it_began_and_its_last_diff():
    write("a.onnx", LOG, w=np.float32(2))
    write("b.onnx", LOG, w=np.float32(2.5))
    typed = "inject x [[9, 9]]\nsave one\nuninject x\ndiff a.onnx\nsave two"
    done = stepper("b.onnx", "--feed", "x=[[5, 2.25]]", typed=typed)
    assert not done.status and "without the injections" in done.out
    assert verdict("check", "one")[1]["node"] == "t_node"
    assert "the weight w is 2.5, not 2.0" in stepper("diff", "two").out
    assert "2.25" in stepper("one", typed="pt x").out


def test_a_comparison_with_an_archive_is_not_saved_as_a_check():
    write("m.onnx", LOG, w=np.float32(2))
    np.savez("y.npz", x=np.float32([[5, 3]]), y=np.float32([[7, 7]]))
    assert stepper("diff", "y.npz", "m.onnx", "-c", "save bug").status == 1
    assert verdict("check", "bug")[0] == 0


def test_one_model_against_its_whole_run():
    write("m.onnx", LOG, w=np.float32(2))
    first = verdict("diff", "m.onnx", "--feed", "x=[[5, 3]]", "--save", "bug")
    assert first[0] == 0 and verdict("diff", "bug") == first


def test_bodies_constants_and_unseeded_draws(tmp_path):
    text = """g (float[3] x, bool c) => (float[3] y) {
        k = Constant <value = float[3] {1, 2, 3}> ()
        r = RandomUniformLike (x)
        y = If (c) <then_branch = a () => (float[3] p)
                    { n = RandomNormalLike (x)  p = Sum (n, r, k) },
                    else_branch = b () => (float[3] q) { q = Neg (x) }>
    }"""
    sess, feeds = st.load(model(text)), {"x": [1, 2, 3], "c": True}
    sess.run(None, feeds)
    save_call(sess.start(None, feeds), tmp_path / "call")
    saved = st.load("call")
    assert {*saved.graph.nodes} == {*sess.graph.nodes}
    assert saved.run()[0].tolist() == saved.run()[0].tolist() == sess.run(None, feeds)[0].tolist()


def test_a_fed_inner_tensor_and_a_fetch():
    write("m.onnx", LOG, w=np.float32(2))
    first = verdict("check", "m.onnx", "--feed", "s=[[-1.0, 1]]", "--fetch", "t", "--save", "bug")
    assert first[0] == 1 and verdict("check", "bug")[1]["cause"] == first[1]["cause"]


def test_a_part_keeps_the_sizes_free_that_the_model_does():
    text = "g (float[N, 2] x) => (float[N, 2] y) { s = Neg (x)  t = MatMul (s, w)  y = Relu (t) }"
    write("m.onnx", text, w=np.eye(2, dtype=np.float32))
    stepper("m.onnx", "--feed", "x=[[5, 3]]", typed="extract t_node y_node -w part")
    part = onnx.load("part/model.onnx")
    onnx.checker.check_model(part, full_check=True)
    assert [d.dim_param or d.dim_value for d in part.graph.input[0].type.tensor_type.shape.dim] == [
        "N",
        2,
    ]
    assert natively(part, {"s": np.ones((6, 2), np.float32)})[0].tolist() == [[1, 1]] * 6
    assert st.load("part").run()[0].tolist() == [[0, 0]]


def test_a_part_of_a_loops_body_and_the_whole_loop():
    write("m.onnx", LOOP, 18)
    feeds = "--feed", "n=5", "--feed", "x=[1, 2]"
    first = verdict("check", "m.onnx", *feeds, "--save", "bug", "-c", "extract logged_node -w part")
    assert first[1]["frames"] == [{"node": "y_node", "iteration": 3}]
    assert verdict("check", "bug") == first
    assert st.load("part").run() == [-np.inf]


def test_a_programs_session_is_saved_with_the_weights_that_it_has():
    write("m.onnx", LOG, w=np.float32(2))
    Path("serve.py").write_text(SERVING)
    first = verdict("check", "serve.py", "--save", "bug")
    assert (first[0], first[1]["run"]) == (1, 2) and verdict("check", "bug") == first
    assert st.load("bug").run("w") == 4


def test_a_folder_of_the_first_extract_opens():
    Path("part").mkdir()
    write("part/model.onnx", LOG, w=np.float32(2))
    np.savez("part/inputs.npz", x=np.float32([[1, 3]]))
    assert verdict("check", "part")[1]["node"] == "t_node"
    os.remove("part/model.onnx")
    assert "holds no graph" in stepper("check", "part").err


def test_a_custom_op_has_its_results_stored():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    text = """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.contrib" : 1]>
    g (float[2] x) => (float[2] y)
    { t = Log (x)  n, p = ai.onnx.contrib.NegPos (t)  y = Add (n, t) }
    """
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    first = verdict(
        "check", "m.onnx", "--feed", "x=[-1, 2]", "--custom-ops", library, "--save", "b"
    )
    assert first[0] == 1 and verdict("check", "b") == first
    with pytest.warns(SavedCallWarning, match="NegPos"):
        st.load("b")
    other = "check", "b", "--feed", "x=[1, 2]"
    assert "for other inputs" in stepper(*other).err
    assert stepper(*other, "--custom-ops", library).status == 0


def test_a_script_of_a_native_graph():
    first = verdict("check", EXAMPLES / "nan_training.py", "--save", "bug")
    assert first[0] == 1 and first[1]["run"] > 1
    without_folder = json.loads(json.dumps(first[1]).replace(f"{EXAMPLES}/", ""))
    assert verdict("check", "bug") == (1, without_folder)


def test_a_native_call_has_its_variables_draws_and_constants(sess, tmp_path):
    x, w = st.placeholder(st.float32, (None, 2), name="x"), st.Variable([[1.0], [2.0]], name="w")
    noise = st.random.normal(st.shape(x))
    sparse = st.sparse_tensor_to_dense(st.SparseTensor([[0, 0]], [3.0], (1, 1)))
    loss = st.reduce_sum(st.matmul(st.reshape(x + noise, (-1, 2))[..., ::-1], w) ** 2 + sparse)
    log = st.print("loss", loss, output_stream=f"file://{tmp_path}/log.txt")
    fetches, feeds = [loss, st.train.AdamOptimizer(0.1).minimize(loss), log], {x: [[1, 2], [3, 4]]}
    sess.run(st.global_variables_initializer())
    sess.run(fetches, feeds)
    save_call(sess.start(fetches, feeds), tmp_path / "call")
    saved, before = st.load("call"), sess.run(w)
    assert saved.run("w").tolist() == before.tolist()
    with st.NodeStepper(saved) as again:
        [replayed] = again.cont()
        after = again.get_tensor_value("w:0")
    assert len(Path("log.txt").read_text().splitlines()) == 1
    assert replayed == sess.run(fetches, feeds)[0]
    assert after.tolist() == sess.run(w).tolist() != before.tolist()


def test_a_native_part_opens():
    stepper(EXAMPLES / "opt_graph.py", typed="extract d e -w part")
    assert st.load("part").run() == [-600]


def test_a_folder_that_exists_is_refused_before_any_work():
    Path("bug").mkdir(), Path("bug/notes.txt").write_text("mine")
    Path("s.py").write_text("print('ran')")
    done = stepper("check", "s.py", "--save", "bug")
    assert (done.status, done.out) == (2, "") and "bug already exists" in done.err
    assert os.listdir("bug") == ["notes.txt"]


def test_a_save_that_fails_leaves_nothing_and_keeps_the_verdict(monkeypatch):
    def full(*arguments, **more):
        raise OSError(28, "No space left on device")

    write("m.onnx", LOG, w=np.float32(2))
    monkeypatch.setattr("stepper.sharing.save.file_digest", full)
    done = stepper("check", "m.onnx", "--feed", "x=[[1, 1]]", "--save", "deep/bug")
    assert done.status == 1 and "t_node" in done.out and "No space left" in done.err
    assert os.listdir() == ["m.onnx"]
