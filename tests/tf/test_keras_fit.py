"""Keras's `fit`, `evaluate` and `predict` under `stepper check`, with TensorFlow beneath."""

import pytest

pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

# Row 9 is in the third batch. A fault makes it all zeros, whose length has no slope.
PROGRAM = """
import keras
from keras import layers, ops
keras.utils.set_random_seed(0)
model = keras.Sequential(name="net", layers=[
    keras.Input((3,)),
    layers.Dense(8, "tanh", use_bias=False, dtype={policy!r}),
    layers.Dropout(0.1, dtype={policy!r}),
    layers.Lambda(lambda x: ops.sqrt(ops.sum(x * x, -1, keepdims=True)), name="norm"),  # FAULT
])
model.compile({optimizer}, "mse", {options})
x, y = np.random.rand(20, 3), np.random.rand(20, 1)
x[9] *= {factor}
print(model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history)
print(model.evaluate(x, y, verbose=0), model.predict(x, verbose=0).tobytes().hex())
print([v.numpy().tobytes().hex() for v in model.variables + model.optimizer.variables])
"""
SCALED = {
    "policy": "mixed_float16",
    "optimizer": "keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**18)",
}
CASES = {
    "plain": ({}, 3),
    "two steps a call": ({"options": "steps_per_execution=2"}, 2),
    "compiled": ({"options": "jit_compile=True"}, 3),
    "scaled": (SCALED, 3),
}


def fit(factor, policy="float32", optimizer="'adam'", options=""):
    return PROGRAM.format(**locals())


@pytest.mark.parametrize("case", CASES)
def test_a_healthy_program_is_clean_and_unchanged(script, replays, case):
    program = script(fit(1, **CASES[case][0]))
    assert program.check()["summary"].startswith("Clean")
    assert program.printed == program.plain()
    # Only a step whose scaled gradients overflow is stepped.
    assert bool(replays) == (case == "scaled")


@pytest.mark.parametrize("case", CASES)
def test_a_fault_has_its_call_its_layer_and_its_line(script, case):
    settings, call = CASES[case]
    program = script(fit(0, **settings))
    report = program.check()
    assert (report["run"], report["op"], report["module"]) == (call, "SqrtGrad", "net/norm")
    assert program.is_marked(report) and report.get("at_any_scale") == (case == "scaled" or None)


@pytest.mark.parametrize("call", ["evaluate(-x, x, verbose=0)", "predict(-x, verbose=0)"])
def test_a_model_that_runs_eagerly_is_not_clean(script, call):
    report = script(f"""
        import keras
        model, x = keras.Sequential([keras.layers.Lambda(keras.ops.log)]), np.ones((2, 1))
        model.predict(x, verbose=0)
        model.compile(loss="mse", run_eagerly=True)
        model.{call}
    """).check()
    assert report["kind"] == "cannot_tell" and "run_eagerly" in report["summary"]


def test_a_scaled_step_that_takes_its_own_batch_is_clean(script):
    """So does every step of `fit` in Keras 3.8. The first scale overflows, which is no fault."""
    program = script("""
        import keras
        w = keras.Variable([1.0], name="w")
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**18)
        optimizer.build([w])
        @tf.function
        def step(batches):
            with tf.GradientTape() as tape:
                product = tf.cast(w, tf.float16) * tf.cast(next(batches), tf.float16)
                loss = optimizer.scale_loss(tf.reduce_sum(tf.cast(product, tf.float32)))
            optimizer.apply(tape.gradient(loss, [w]), [w])
        step(iter(tf.data.Dataset.from_tensors([1.0])))
    """)
    assert program.check()["summary"].startswith("Clean")
