"""A large weight is never copied, nor given a mask of its own size."""

import tracemalloc

import numpy as np
import pytest

from stepper.values.arrays import all_finite, chunks_of
from tests.onnx_support import model, onnx
from tests.support import stepper

SIZE = 32 << 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "m.onnx"
    text = "g (int64[1] i) => (float16[1] y) { y = Gather (w, i) }"
    onnx.save(model(text, w=np.ones(SIZE, np.float16)), path, save_as_external_data=True)
    return path


@pytest.mark.parametrize("arguments", [["check"], ["-c", "cont w"], ["-c", "step -t 2"]])
def test_a_command_takes_little_memory_beside_the_weights(path, arguments):
    tracemalloc.start()
    try:
        done = stepper(*arguments, path, "--feed", "i=[0]")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (done.status, done.err) == (0, "")
    assert peak < SIZE * 0.75


@pytest.mark.parametrize("shape", [(3, 1100, 1000), (1100, 1000, 3), (3_300_000,)])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip])
def test_chunks_leave_nothing_out(shape, view):
    array = view(np.arange(3_300_000, dtype=np.float32).reshape(shape))
    assert np.array_equal(np.concatenate([*chunks_of(array)]), array.ravel())
    assert all_finite(array)
    array[(-1,) * array.ndim] = np.inf
    assert not all_finite(array)
