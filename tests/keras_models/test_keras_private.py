"""Pins what stepper uses of Keras that is not public."""

import numpy as np
import pytest

keras = pytest.importorskip("keras")

from stepper.importers.keras import private  # noqa: E402


def test_the_parts_of_a_model():
    dense = keras.layers.Dense(1, name="dense")
    model = keras.Sequential([dense], name="net")
    model.compile("sgd", "mse", metrics=["mae"])
    assert private.functional_of(model) is None
    private.build_for(model, (np.ones((2, 3), "f"), np.ones((2, 1), "f")))
    assert private.functional_of(model).input.shape[1:] == (3,)
    assert {model, dense} <= {*private.layers_in(model)}
    assert (private.path_of(dense), private.is_in_a_model(dense)) == ("net/dense", True)
    assert [*map(id, private.trained_by(model.optimizer))] == [*map(id, dense.weights)]
    assert private.tensor_of(dense.kernel) is dense.kernel.value
    assert isinstance(model.optimizer, private.BaseOptimizer)
    assert isinstance(model.metrics[1], private.CompileMetrics)
    assert isinstance(dense, private.BackendLayer)


def test_a_symbolic_call_computes_only_a_shape():
    result = private.backend.compute_output_spec(lambda x: x[0], keras.KerasTensor((2, 3)))
    assert result.shape == (3,)
