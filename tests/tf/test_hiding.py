"""The few tests that a watched function makes must see all that stepping it would."""

import random

import numpy as np
import pytest

import stepper as st

tf = pytest.importorskip("tensorflow")

from stepper.importers.tensorflow import private  # noqa: E402
from stepper.importers.tensorflow.monitor import screen  # noqa: E402
from stepper.importers.tensorflow.monitor.execution import WatchedFunction  # noqa: E402

UNARY = [
    *(tf.exp, tf.square, tf.square, tf.sqrt, tf.math.log, tf.math.rsqrt, tf.math.reciprocal),
    *(tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.softmax, tf.nn.gelu, tf.sign, tf.transpose, tf.abs),
    lambda x: x * 0.5,
    lambda x: x[::-1],
    lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32),
    lambda x: tf.one_hot(tf.argmax(x), 2),
    lambda x: tf.reduce_max(x, 0) + tf.zeros((2, 2)),
    lambda x: tf.nn.softmax(tf.add(x, [[0, -np.inf], [0, 0]])),
    lambda x: tf.map_fn(tf.math.reciprocal, x),
]
BINARY = [
    *(tf.add, tf.subtract, tf.multiply, tf.divide, tf.divide, tf.matmul, tf.maximum, tf.minimum),
    lambda x, y: tf.where(x > 0, x, y),
    lambda x, y: tf.where([[True, False]], x, y),
    lambda x, y: x / tf.sqrt(y),
    lambda x, y: tf.cond(x[0, 0] > y[0, 0], lambda: x / y, lambda: tf.tanh(y)),
]
HIDING = [
    *(tf.tanh, tf.minimum, tf.divide, tf.identity),
    lambda x: tf.cast(x > 1, tf.float32),
    lambda x: tf.cast(tf.argmax(x), tf.float32),
    lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32),
]


def random_function(seed):
    def function(*values):
        values, choose = list(values), random.Random(seed)
        for op in [*choose.choices(UNARY + BINARY, k=3), choose.choice(HIDING)]:
            values.append(op(values[-1], *[choose.choice(values)] * (op in BINARY)))
        return values[-1]

    return tf.function(function, autograph=False).get_concrete_function(
        *[tf.TensorSpec((2, 2))] * 2
    )


def test_a_call_that_passes_its_tests_is_clean_when_stepped():
    numbers, hidden, passed = np.random.default_rng(0), 0, 0
    for seed in range(20):
        function, watched = random_function(seed), None
        for _ in range(5):
            drawn = numbers.choice([0.0, 0.5, 1.0, 2.0, 3.0, -1.0, 100.0, 1e25], (2, 2, 2))
            inputs = [*map(tf.constant, drawn.astype("float32"))]
            watched = watched or WatchedFunction(function, inputs, screens=True)
            call, report = watched.execute(inputs), st.check(function, inputs)
            assert report.ok or not call.is_clean, (seed, drawn, report)
            passed += call.is_clean
            hidden += not report.ok and np.isfinite(call.outputs[0]).all()
    assert passed > 20 and hidden > 3


def test_the_tables_name_real_ops():
    tables = (v for v in vars(screen).values() if isinstance(v, frozenset))
    names = {*screen._PASSES_ONE}.union(*tables)
    assert len(names) > 100 and not [n for n in names if not private.op_def_registry.get(n)]
