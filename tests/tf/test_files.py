"""SavedModel folders and frozen graphs."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
v1 = tf.compat.v1

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(5, "relu", name="hidden"), keras.layers.Dense(2, "softmax")]
    return keras.Sequential([keras.Input((4,), name="Pixels"), *layers], name="net")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model.export(folder, verbose=False)
    return folder


@pytest.fixture(scope="module")
def frozen(model, tmp_path_factory):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    concrete = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((None, 4)))
    path = tmp_path_factory.mktemp("frozen") / "net.pb"
    graph_def = convert_variables_to_constants_v2(concrete).graph.as_graph_def()
    path.write_bytes(graph_def.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("file", "names"), [("saved", ["Pixels:0", "output_0:0"]), ("frozen", ["x:0", "Identity:0"])]
)
def test_a_file_opens_among_its_ops(model, request, file, names):
    sess = st.load(request.getfixturevalue(file))
    graph = sess.graph
    assert [tensor.name for tensor in (*graph.inputs, *graph.outputs)] == names
    assert graph.inputs[0].shape == (None, 4)
    assert [node.op for node in graph.nodes.values()].count("MatMul") == 2
    for (found,) in (sess.run(None, {names[0]: X}), sess.backend.run_whole({graph.inputs[0]: X})):
        np.testing.assert_allclose(found, model(X), rtol=1e-5)


def test_signatures_variables_and_tables(tmp_path):
    module = tf.Module()
    module.count = tf.Variable(0, name="count")
    entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
    module.table = tf.lookup.StaticHashTable(entries, -1)

    @tf.function(input_signature=[tf.TensorSpec((), tf.string), tf.TensorSpec((), tf.int32)])
    def tally(word, times):
        found = module.table.lookup(word)
        return {"total": module.count.assign_add(found * times), "found": found}

    peek = tf.function(lambda: {"count": module.count + 0}, input_signature=[])
    tf.saved_model.save(module, tmp_path, signatures={"tally": tally, "peek": peek})
    with st.NodeStepper(st.load(tmp_path, signature="tally"), None, {"word": "b", "times": 3}) as s:
        assert (s.cont("found"), s.cont("total")) == (2, 6)
        assert s.dirty_variables() == {"count:0"}
    for signature in ("talley", None):
        with pytest.raises(StepperError, match=r"has no signature \w+. Choose one of: peek, tally"):
            st.load(tmp_path, signature=signature)


def test_a_saved_model_from_a_session(tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, (None,), name="x")
        y = tf.multiply(x, v1.Variable(3.0, name="w", use_resource=False), name="y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": y})
    with st.NodeStepper(st.load(tmp_path / "old"), None, {"x": [2]}) as s:
        assert s.sorted_nodes() == ["x", "w", "w/read", "y"]
        assert s.cont() == [6]
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(StepperError, match="is not frozen: it has the variable w"):
        st.load(tmp_path / "graph.pb")


def test_a_saved_model_in_the_users_session(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(3.0)
    functions = {"peek": lambda: module.w * 2, "bump": lambda: module.w.assign_add(1.0) + 0}
    signatures = {name: tf.function(f).get_concrete_function() for name, f in functions.items()}
    tf.saved_model.save(module, tmp_path, signatures)
    with tf.Graph().as_default(), v1.Session() as session:
        loaded = v1.saved_model.load(session, ["serve"], str(tmp_path)).signature_def
        peek, bump = (loaded[name].outputs["output_0"].name for name in functions)
        assert st.load(session).run(peek) == 6
        with pytest.raises(StepperError, match="could put Variable:0 back"):
            st.NodeStepper(session, bump)


def test_a_frozen_loop(tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    w = tf.Variable(2.0)
    loop = tf.function(lambda x: tf.while_loop(lambda y: y < 9, lambda y: [y * w], [x])[0])
    concrete = loop.get_concrete_function(tf.TensorSpec(()))
    for name, lowered in [("loop.pb", False), ("lowered.pb", True)]:
        graph = convert_variables_to_constants_v2(concrete, lower_control_flow=lowered).graph
        (tmp_path / name).write_bytes(graph.as_graph_def().SerializeToString())
    assert st.load(tmp_path / "loop.pb").run(None, {"x": 1}) == [16]
    with pytest.raises(StepperError, match="lower_control_flow=False"):
        st.load(tmp_path / "lowered.pb").run(None, {"x": 1})


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_saved_model_that_is_cut_off(saved, tmp_path, part):
    damaged = shutil.copytree(saved, tmp_path / "damaged") / part
    damaged.write_bytes(damaged.read_bytes()[:40])
    with pytest.raises(StepperError, match=r"^Cannot read .* as a SavedModel: .+$"):
        st.load(tmp_path / "damaged")


def test_bad_frozen_graphs(frozen, saved, tmp_path):
    whole = frozen.read_bytes()
    for content in (whole[: len(whole) // 2], b"text", (saved / "saved_model.pb").read_bytes()):
        (tmp_path / "bad.pb").write_bytes(content)
        with pytest.raises(StepperError, match=r"^Cannot read .* as a frozen graph: .+$"):
            st.load(tmp_path / "bad.pb")
    with pytest.raises(StepperError, match="has no signatures"):
        st.load(frozen, signature="serve")


def test_diff_finds_a_changed_weight_in_an_onnx_copy(model, saved):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    text = """<ir_version: 9, opset_import: ["": 18]>
        net (float[N, 4] Pixels) => (float[N, 2] output_0) {
            hidden = Gemm(Pixels, w0, w1)
            active = Relu(hidden)
            logits = Gemm(active, w2, w3)
            output_0 = Softmax(logits)
        }"""

    def converted(weights):
        copy = onnx.parser.parse_model(text)
        for number, weight in enumerate(weights):
            copy.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
        return st.load(copy)

    weights = model.get_weights()
    assert st.diff(st.load(saved), converted(weights), {"Pixels": X}).ok
    weights[2] = weights[2] * 2
    report = st.diff(st.load(saved), converted(weights), {"Pixels": X})
    assert (report.ok, report.op, report.tensor) == (False, "Gemm", "logits")


def test_opening_a_file_prints_nothing(saved, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    code = "import sys, stepper; stepper.load(sys.argv[1]).run(None, {'Pixels': [[1, 2, 3, 4]]})"
    done = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("version", [1, 2])
def test_one_name_for_an_input_and_an_output(tmp_path, version):
    folder = str(tmp_path / "model")
    if version == 1:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [1])
            v1.saved_model.simple_save(session, folder, {"cache": x}, {"cache": x * 3})
    else:
        module, spec = tf.Module(), tf.TensorSpec([1], name="cache")
        module.step = tf.function(lambda cache: {"cache": cache * 3}, [spec], autograph=False)
        tf.saved_model.save(module, folder, module.step)
    sess = st.load(folder)
    assert sess.run("cache", {"cache": [2]}) == sess.run(None, {"cache": [2]})[0] == [6]
    assert sess.graph.names_of(sess.graph.outputs[0])[0] == "cache"


@pytest.mark.parametrize("version", [1, 2])
def test_variables_say_whether_they_are_trainable(tmp_path, version):
    folder = str(tmp_path / "model")

    def variables():
        return [v1.Variable(1.0, name="weight"), v1.Variable(2.0, trainable=False, name="mask")]

    if version == 1:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [])
            y = x * tf.add(*variables())
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, folder, {"x": x}, {"y": y})
    else:
        module = tf.Module()
        module.both = variables()
        module.step = tf.function(lambda x: x * tf.add(*module.both), [tf.TensorSpec([])])
        tf.saved_model.save(module, folder, module.step)
    tensors = st.load(folder).graph.tensors
    assert "mask:0" in tensors and [n for n, t in tensors.items() if t.trainable] == ["weight:0"]
