"""Saved calls of TensorFlow's functions, sessions and files."""

import base64
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from stepper.errors import SavedCallWarning
from tests.support import stepper

tf = pytest.importorskip("tensorflow")


def test_a_function_keeps_its_variables_loops_and_draws():
    total = tf.Variable([1.0, 2.0], name="total")

    @tf.function
    def step(x):
        for _ in tf.range(3):
            x = x * total + tf.random.normal([2])
        total.assign_add(x)
        return x

    printed = st.debug(st.load(step, (tf.ones(2),)), commands=["cont", "save call", "dump v.npz"])
    assert re.search("results are stored: .*RandomStandardNormal", printed)
    with pytest.warns(SavedCallWarning):
        saved = st.load("call")
    x = np.load("v.npz")[saved.graph.outputs[0].name]
    with st.NodeStepper(saved) as again:
        assert again.cont()[0].tolist() == x.tolist()
        assert again.get_tensor_value("total:0").tolist() == (x + np.float32([1, 2])).tolist()


SESSION = """
import tensorflow.compat.v1 as tf
with tf.Graph().as_default(), tf.Session() as sess:
    data = tf.data.Dataset.from_tensor_slices([3.0, 2.0, -1.0])
    x = tf.data.make_one_shot_iterator(data).get_next()
    w = tf.Variable(1.0, name="w", use_resource=False)
    train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.sqrt(x * w, name="root"))
    sess.run(w.initializer)
    for _ in range(3):
        sess.run(train)
"""


def test_a_sessions_finding_opens_without_its_data_set():
    Path("train.py").write_text(SESSION)
    first = stepper("check", "train.py", "--json", "--save", "bug")
    again = stepper("check", "bug", "--json")
    assert json.loads(again.out) == json.loads(first.out)
    assert (again.status, json.loads(again.out)["node"]) == (1, "root")
    assert "IteratorGetNext" in again.err


def test_a_saved_model_against_its_whole_run():
    module = tf.Module()
    module.w = tf.Variable([2.0, 3.0])
    module.f = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(module, "model")
    first = stepper("diff", "model", "--json", "--save", "bug")
    shutil.rmtree("model")
    assert first.status == 0 and stepper("diff", "bug", "--json").out == first.out


@pytest.mark.parametrize("op", ["ReadFile", "Abort", "PrintV2", "NoSuchOp"])
def test_only_ops_that_compute_are_known(rewrite, op):
    st.debug(st.load(tf.function(tf.strings.upper), (tf.constant("a"),)), commands=["save call"])

    def swap(data):
        file = json.loads(data)
        (kernel,) = (n["kernel"] for n in file["graphs"][-1]["nodes"] if n["op"] == "StringUpper")
        definition = tf.compat.v1.NodeDef(name="op", op=op).SerializeToString()
        kernel["definition"] = base64.b64encode(definition).decode()
        kernel["input_types"] *= op != "Abort"
        return json.dumps(file).encode()

    rewrite("call/graph.json", swap)
    done = stepper("check", "call")
    assert done.status == 2 and "that only computes" in done.err


def test_calls_that_cannot_be_stepped_are_refused_at_the_first():
    text = "import tensorflow as tf\nw = tf.Variable(1.0)\nwith tf.GradientTape() as t: y = -w\n"
    Path("s.py").write_text(text + "t.gradient(y, w)\nprint('went on')\n")
    done = stepper("check", "s.py", "--save", "bug")
    assert done.status == 2 and "--save needs" in done.out and "went on" not in done.out
