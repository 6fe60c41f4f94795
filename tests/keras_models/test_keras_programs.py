"""Scripts that call fit, evaluate and predict."""

import io
import json
import math
import runpy
import textwrap
from contextlib import redirect_stdout
from itertools import pairwise

import pytest

from tests.support import stepper

keras = pytest.importorskip("keras")

PREAMBLE = """\
import keras, numpy as np
from keras import layers, ops
keras.backend.clear_session(free_memory=False)
keras.utils.set_random_seed(1)
x, y = np.linspace(0.1, 1, 36, dtype="f").reshape(12, 3), np.ones((12, 1), "f")
"""
can_jit = keras.backend.backend() != "torch"
on_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs torch's back end")


@pytest.fixture
def script(tmp_path):
    def write(source):
        (path := tmp_path / "train.py").write_text(PREAMBLE + textwrap.dedent(source))
        return path

    return write


def finding(path):
    """The report on a script, which must name the line that is marked."""
    done = stepper("check", path, "--json")
    report = json.loads(done.out)
    assert done.status == 1
    assert "# FAULT" in report["source"]
    return report


def test_a_healthy_program_takes_each_batch_once_and_gives_the_same_bits(script, capsys):
    path = script("""
        taken = []
        def batches():
            for start in range(0, 12, 4):
                taken.append(start)
                yield x[start : start + 4], y[start : start + 4]
        model = keras.Sequential(
            [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        fitted = model.fit(batches(), validation_data=(x, y), shuffle=False, verbose=0)
        print(taken, fitted.history, model.predict(x, 6, verbose=0).tolist())
        print([weight.tolist() for weight in model.get_weights()])
    """)
    runpy.run_path(str(path))
    plain = capsys.readouterr().out
    # Three steps of training, one of validation and two of prediction
    assert stepper("check", path).out == f"{plain}Clean: no NaN or Inf matters in 6 calls.\n"


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_gradient_has_its_layer_and_its_line_even_if_a_scaler_skips_it(script, policy):
    report = finding(
        script(f"""
        keras.mixed_precision.set_global_policy({policy!r})
        class Length(keras.Layer):
            def call(self, rows):
                return ops.sqrt(ops.sum(rows * rows, -1, keepdims=True))  # FAULT
        model = keras.Sequential([layers.Dense(2, use_bias=False), Length()], name="net")
        model.compile("sgd", "mse")
        x[5] = 0
        model.fit(x, y, 4, shuffle=False, verbose=0)
    """)
    )
    assert (report["run"], report["module"]) == (2, "net/length")


def test_a_built_in_layer_has_the_line_that_made_it(script):
    report = finding(
        script("""
        model = keras.Sequential([
            layers.Rescaling(2.0),
            layers.Activation("exponential"),  # FAULT
        ], name="net")
        x[9] = 100
        model.predict(x, 4, verbose=0)
    """)
    )
    assert (report["run"], report["module"], report["kind"]) == (3, "net/activation", "inf")


def test_a_loss_that_is_given_by_name_has_the_line_of_compile(script):
    report = finding(
        script("""
        model = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
        model.compile(loss="poisson")  # FAULT
        x[5] = -1
        model.evaluate(x, y, 4, verbose=0)
    """)
    )
    assert (report["run"], report["cause"]) == (2, "log of a negative number")


def test_an_overflow_that_the_loss_scaler_skips_is_harmless(script):
    done = stepper(
        "check",
        script("""
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = keras.Sequential([layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, 20 * y, 6, verbose=0)
        print(float(model.optimizer.dynamic_scale.numpy()))
    """),
    )
    # Both steps were skipped, and each halved the scale.
    assert done.out == f"{2.0**13}\nClean: no NaN or Inf matters in 2 calls.\n"


def test_variables_have_the_names_that_keras_gives_them(script):
    path = script("""
        dense = layers.Dense(1, kernel_initializer=keras.initializers.Constant(7), name="only")
        model = keras.Sequential([dense], name="net")
        model.compile(keras.optimizers.SGD(0.25, momentum=0.5, name="sgd"), "mse")
        model.fit(x, y, verbose=0)
    """)
    names = ("net/only/kernel", "sgd/learning_rate", "sgd/net_only_bias_momentum")
    done = stepper(path, typed="".join(f"pt {name}\n" for name in names))
    assert "ERROR" not in done.out + done.err
    assert all(value in done.out for value in ("[7.]", "0.25", "[0.]"))


@on_torch
def test_a_step_with_two_optimizers_is_one_call_with_its_metrics(script):
    report = finding(
        script("""
        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.parts = [layers.Dense(1), layers.Dense(1)]
                self.optimizers = [keras.optimizers.SGD(), keras.optimizers.SGD()]
            def call(self, x):
                return [part(x) for part in self.parts]
            def train_step(self, x):
                for part, optimizer in zip(self.parts, self.optimizers):
                    part.zero_grad()
                    ops.sum(part(x)).backward()
                    optimizer.apply([w.value.grad for w in part.weights], part.weights)
                return {"spread": ops.log(ops.min(x))}  # FAULT
        model = Pair()
        model.compile()
        x[5] = -1
        model.fit(x, batch_size=4, shuffle=False, verbose=0)
    """)
    )
    assert report["run"] == 2


@on_torch
def test_a_loop_of_the_programs_own_is_cut_at_each_step_of_a_keras_optimizer(script):
    report = finding(
        script("""
        model, optimizer = keras.Sequential([layers.Dense(1)]), keras.optimizers.Adam()
        for shift in (9, 9, -9):
            model.zero_grad()
            ops.sum(ops.log(model(x) + model(x) + shift)).backward()  # FAULT
            optimizer.apply([w.value.grad for w in model.weights], model.weights)
    """)
    )
    assert report["run"] == 3


def test_a_running_minimum_that_starts_at_inf_is_no_finding(script):
    path = script("""
        class Least(keras.Layer):
            def build(self, shape):
                start = keras.initializers.Constant(np.inf)
                self.least = self.add_weight((3,), start, trainable=False)
            def call(self, rows):
                seen = ops.minimum(self.least, ops.min(rows, 0))
                self.least.assign(ops.where(np.array([True, True, False]), seen, self.least.value))
                return rows
        keras.Sequential([Least()]).predict(x, 6, verbose=0)
    """)
    assert stepper("check", path).out == "Clean: no NaN or Inf matters in 2 calls.\n"


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="eager ops go unseen there")
def test_steps_that_run_eagerly_are_calls_too(script):
    report = finding(
        script("""
        model = keras.Sequential([layers.Lambda(ops.log), layers.Dense(1)])  # FAULT
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(x, y, 6, validation_data=(-x, y), verbose=0)
    """)
    )
    assert report["run"] == 3


@on_torch
def test_a_functional_model_that_is_called_on_numpy_arrays_is_checked(script):
    report = finding(
        script("""
        rows = keras.Input((3,))
        model = keras.Model(rows, ops.log(rows))  # FAULT
        model(x), model(-x)
    """)
    )
    assert report["run"] == 2


@pytest.mark.parametrize(
    ("options", "faulty", "steps"),
    [
        ("", "x[0]", 0),
        ("", "held_out[0]", 3),
        ("steps_per_execution=2", "x[8]", 2),
    ],
)
def test_clean_up_sees_the_state_from_before_the_faulty_step(script, options, faulty, steps):
    program = f"""
        model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(1)])
        model.compile("adam", "mse", {options})
        model.optimizer.build(model.trainable_variables)
        held_out = x.copy()
        {faulty} = np.nan
        try:
            TRAIN
        finally:
            variables = [*model.weights, *model.optimizer.variables]
            print([ops.convert_to_numpy(each).tolist() for each in variables])
    """
    fit = "model.fit(x[:{0}], y[:{0}], 4, shuffle=False, verbose=0, validation_data={1})"
    done = stepper("check", script(program.replace("TRAIN", fit.format(12, "(held_out, y)"))))
    sound_steps = script(program.replace("TRAIN", fit.format(4 * steps, None) if steps else "pass"))
    with redirect_stdout(io.StringIO()) as expected:
        runpy.run_path(str(sound_steps))
    assert done.status == 1
    assert done.out.splitlines()[-1] == expected.getvalue().strip()


@pytest.mark.parametrize(("policy", "jit"), [("float32", can_jit), ("mixed_float16", "auto")])
def test_the_history_has_the_loss_and_each_layers_norms(script, policy, jit):
    path = script(f"""
        keras.mixed_precision.set_global_policy({policy!r})
        model = keras.Sequential(
            [keras.Input((3,)), layers.Dense(3, name="a"), layers.Dense(1, name="b")], name="net"
        )
        optimizer = keras.optimizers.SGD(0.125)
        if {policy!r} != "float32":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
        model.compile(optimizer, "mse", jit_compile={jit!r})
        def weights():
            return [np.concatenate([w.ravel() for w in l.get_weights()]) for l in model.layers]
        x[8:], seen, losses = np.nan, [weights()], []
        for start in (0, 4, 8):
            model.reset_metrics()
            batch = x[start : start + 4], y[start : start + 4]
            losses += model.fit(*batch, verbose=0).history["loss"]
            seen.append(weights())
    """)
    own = runpy.run_path(str(path))
    history = json.loads(stepper("check", path, "--json").out)["history"]
    assert history["loss"][""][:2] == pytest.approx(own["losses"][:2], rel=2e-3)
    for number, name in enumerate(["net/a", "net/b"]):
        seen = [each[number] for each in own["seen"][:3]]
        # Plain SGD moves a weight by its gradient times the learning rate.
        gradients = [math.hypot(*(old - new)) / 0.125 for old, new in pairwise(seen)]
        weights = [math.hypot(*each) for each in seen]
        assert history["gradients"][name][:2] == pytest.approx(gradients, rel=2e-3)
        assert history["weights"][name] == pytest.approx(weights, rel=2e-3)


def test_trend_at_the_prompt(script):
    path = script("""
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="head")], name="net")
        model.compile(keras.optimizers.SGD(9.0), "mse")
        model.fit(x, y, batch_size=1, verbose=0)
    """)
    out = stepper(path, typed="run -t 10\ntrend\nexit\n").out
    assert "net/head" in out and "grew first" in out


def test_the_history_of_an_embedding_counts_a_repeated_row_once(script):
    path = script("""
        table = layers.Embedding(4, 2, name="table")
        model = keras.Sequential([keras.Input((3,), dtype="int32"), table], name="net")
        model.compile(keras.optimizers.SGD(1.0), "mse")
        ids, first = np.array([[1, 1, 2]], "int32"), table.get_weights()[0].copy()
        model.fit(ids, np.ones((1, 3, 2), "f"), verbose=0)
        expected = np.linalg.norm(table.get_weights()[0] - first)
        model.fit(ids, np.full((1, 3, 2), np.nan, "f"), verbose=0)
    """)
    expected = runpy.run_path(str(path))["expected"]
    history = json.loads(stepper("check", path, "--json").out)["history"]
    assert history["gradients"]["net/table"][0] == pytest.approx(expected, rel=1e-3)
