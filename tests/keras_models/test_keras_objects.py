"""Models, their methods and their files, opened from Python and from the command line."""

from collections import OrderedDict

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError
from tests.support import stepper

keras = pytest.importorskip("keras")

X = np.linspace(0.1, 1, 15, dtype="f").reshape(5, 3)
Y = np.ones((5, 1), "f")


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1, name="head")]
    return keras.Sequential([keras.Input((3,), name="rows"), *layers], name="net")


def values_of(*variables):
    return [variable.numpy().tolist() for variable in variables]


def test_a_model_gives_its_own_results_on_any_feed(model):
    sess = st.load(model, X)
    (result,) = sess.run(None, {"rows": -X})
    np.testing.assert_allclose(result, keras.ops.convert_to_numpy(model(-X)), rtol=1e-6)
    assert sess.run("net/head/kernel").tolist() == model.layers[1].kernel.numpy().tolist()


def test_diff_names_the_weight_that_differs(model):
    other = keras.models.clone_model(model)
    other.set_weights(model.get_weights())
    other.layers[1].bias.assign([1.0])
    report = st.diff(model, other, X)
    assert (report.status, report.module) == (1, "net/head")
    assert "net/head/bias" in report.cause


def test_a_step_is_checked_and_stepped_and_changes_nothing(model):
    model.compile("sgd", "mse")
    assert st.check(model.train_step, (X, Y)).ok
    variables = (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    before = values_of(*variables)
    assert st.check(model.train_step, ((X, 1e30 * Y),)).kind == "inf"
    assert "Run #1: end" in st.debug(model.train_step, (X, Y), commands=["run"])
    assert "Run #1: end" in st.debug(model, X, {"training": True}, commands=["run"])
    assert values_of(*variables) == before
    assert values_of(model.optimizer.iterations, model.layers[0].moving_mean) == [0, [0, 0, 0]]


def test_a_model_that_is_not_built_is_checked_with_the_line_of_its_code():
    class Logarithm(keras.Model):
        def __init__(self):
            super().__init__(name="model")
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, batch):
            return keras.ops.log(self.dense(batch["rows"]))

    report = st.check(Logarithm(), {"rows": -X})
    assert (report.kind, report.module) == ("nan", "model")
    assert "keras.ops.log" in str(report.source)


def test_a_loop_is_refused(model):
    with pytest.raises(StepperError, match="stepper check SCRIPT"):
        st.check(model.predict, X)


def test_a_file_takes_a_batch_of_any_size(model, tmp_path):
    model.save(tmp_path / "net.keras")
    path = (tmp_path / "net.keras").rename(tmp_path / "my net.KERAS")
    np.save(feed := tmp_path / "rows.npy", np.where(X > 0.9, np.nan, X))
    done = stepper("check", path, "--feed", f"rows={feed}")
    assert (done.status, done.out.partition(" (")[0]) == (1, 'NaN comes from "rows"')
    assert "made-up inputs: rows" in stepper("check", path).out
    (result,) = st.load(path, shapes={"rows": X.shape}).run(None, {"rows": X})
    np.testing.assert_allclose(result, keras.ops.convert_to_numpy(model(X)), rtol=1e-6)


@pytest.mark.parametrize("nest", [dict, OrderedDict, lambda pairs: [value for _, value in pairs]])
def test_several_inputs_have_their_own_names(nest):
    second, first = keras.Input((3,), name="second"), keras.Input((3,), name="first")
    model = keras.Model(nest([("second", second), ("first", first)]), first - second)
    sess = st.load(model, nest([("second", X), ("first", 3 * X)]))
    np.testing.assert_allclose(sess.run(None)[0], 2 * X, rtol=1e-6)
    np.testing.assert_allclose(sess.run(None, {"second": 0 * X})[0], 3 * X)


@pytest.mark.parametrize(("epsilon", "agrees"), [(1e-7, True), (1.0, False)])
def test_diff_compares_the_gradients_and_updates_of_two_training_steps(epsilon, agrees):
    def step(epsilon):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        # So small a step changes no weight by more than an output's tolerance.
        model.compile(keras.optimizers.Adam(1e-5, epsilon=epsilon), "mse")
        return model.train_step

    batch = np.linspace(0.1, 1, 12, dtype="f").reshape(4, 3), np.ones((4, 1), "f")
    report = st.diff(step(1e-7), step(epsilon), args=batch)
    assert report.ok == agrees
    assert "2 gradients" in report.summary if agrees else "1.0, not 1e-07" in report.cause
