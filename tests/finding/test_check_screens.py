"""A watched script's cheap screen leads to the verdict that stepping gives."""

import json

import numpy as np
import pytest

import stepper as st
from tests.support import stepper

JAX = "import jax\nf = jax.jit(lambda x: BODY)\nfor size in SIZES: f(jax.numpy.array(ROWS) * size)"
TF = """import tensorflow as tf
f = tf.function(lambda x: BODY)
for size in SIZES: f(tf.constant(ROWS) * size)"""
BATCH_NORM = "tf.compat.v1.nn.fused_batch_norm(x, tf.ones(1), tf.zeros(1))[0]"


@pytest.mark.parametrize(
    ("framework", "body", "too_big"),
    [
        ("jax", "x.astype('int32')", 3e9),
        ("jax", "x.astype('float16').astype('int8')", 200.0),
        ("tensorflow", "tf.cast(x, tf.int32)", 3e9),
        ("tensorflow", "tf.cast(tf.cast(x, tf.float16), tf.int8)", 200.0),
        ("tensorflow", BATCH_NORM, 1e20),
    ],
)
def test_in_a_later_call(tmp_path, framework, body, too_big):
    pytest.importorskip(framework)
    text = (JAX if framework == "jax" else TF).replace("BODY", body)
    text = text.replace("ROWS", "[[[[1.0], [-1.0]]]]").replace("SIZES", f"[1.0, 100.0, {too_big}]")
    (script := tmp_path / "run.py").write_text(text)
    done = stepper("check", script, "--json")
    assert (done.status, json.loads(done.out)["run"]) == (1, 3), done


@pytest.mark.parametrize(("last", "status"), [(1.0, 0), (-1.0, 1)])
def test_the_unfilled_part_of_a_tensorflow_variable(tmp_path, last, status):
    pytest.importorskip("tensorflow")
    (script := tmp_path / "run.py").write_text(
        "import tensorflow as tf\n"
        "kept = tf.Variable([float('nan')] * 4, trainable=False)\n"
        "keep = tf.function(lambda place, x: (kept[place].assign(tf.sqrt(x)), x)[1])\n"
        f"for place, x in enumerate([4.0, {last}]): keep(tf.constant(place), tf.constant(x))\n"
    )
    assert stepper("check", script).status == status


def test_fmax_in_jax():
    jax = pytest.importorskip("jax")
    x = jax.numpy.array([-1.0, 2])

    def loss(x):
        return jax.numpy.fmax(jax.numpy.log(x), 0).sum()

    assert st.check(loss, (x,)).ok and st.check(jax.grad(loss), (x,)).ok
    assert st.check(lambda x: jax.numpy.fmin(jax.numpy.log(x), np.nan * x), (x,)).kind == "nan"
