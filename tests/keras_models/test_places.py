"""Which layer an op belongs to, and which line of the user's, as Python's stack tells them."""

import sys
import traceback

import numpy as np
import pytest

from stepper.graph import Node
from stepper.sources import SourceLine, read_markers

keras = pytest.importorskip("keras")

from stepper.importers.keras.markers import marked  # noqa: E402

X = np.ones((2, 3), "float32")


def here():
    return sys._getframe(1).f_lineno


class Probe:
    """An activation that notes the place of each call, as a framework does of each op."""

    def __init__(self):
        self.places = []

    def __call__(self, x, *others):
        frames = traceback.extract_stack()[:-1]
        path, lines = read_markers(SourceLine(f.filename, f.lineno, f.name) for f in frames)
        self.places.append((path, Node("probe", "probe", trace=lines).source.line))
        return x


@pytest.fixture
def probe():
    with marked():
        yield Probe()


def test_a_layer_that_keras_calls_has_the_line_that_made_it(probe):
    first, line = keras.layers.Dense(2, probe, name="first"), here()
    second = keras.layers.Activation(probe, name="second")
    model = keras.Sequential([keras.Input((3,)), first, second], name="net")
    model(X)
    assert probe.places[-2:] == [("net/first", line), ("net/second", line + 1)]
    assert first.kernel.path == "net/first/kernel"


def test_a_layer_that_the_program_calls_has_the_line_of_that_call(probe):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.inner = keras.layers.Dense(2, probe, name="inner")

        def call(self, x):
            return self.inner(x), here()

    _, line = Block()(X)
    assert probe.places[-1] == ("block/inner", line)


def test_an_operation_of_a_functional_model_has_its_line(probe):
    class Probed(keras.Operation):
        def call(self, x):
            return x

    operation, line = Probed(name="probed"), here()
    operation.call = probe
    x = keras.Input((3,))
    keras.Model(x, operation(x))(X)
    assert probe.places[-1] == ("probed", line)


def test_a_loss_has_the_line_of_compile(probe):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    _, line = model.compile(loss=probe), here()
    model.compute_loss(X, X, model(X))
    assert probe.places[-1] == ("probe", line)


def test_keras_is_left_as_it_was():
    before = keras.Layer.__call__, keras.Operation.__init__
    with marked(), marked():
        assert keras.Layer.__call__.__wrapped__ is before[0]
    assert (keras.Layer.__call__, keras.Operation.__init__) == before
