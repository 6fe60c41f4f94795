"""Pins what stepper uses of onnxruntime that is not public."""

import numpy as np
import pytest

from tests.onnx_support import model, onnxruntime

private = pytest.importorskip("stepper.importers.onnx.private")

TEXT = "g (float[1] a, float[1] b) => (float[1] y, float[1] z) { y = Mul (a, w)  z = Mul (b, v) }"
MODEL = model(TEXT, w=np.float32([2]), v=np.float32([3])).SerializeToString()
ONE = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1]))


def test_every_name_is_pinned_here():
    assert all(f"test_{name.lower()}" in globals() for name in private.__all__)


def test_nokernel():
    text = "g (bfloat16[1] x) => (bfloat16[1] y) { y = Add (x, x) }"
    with pytest.raises(private.NoKernel):
        onnxruntime.InferenceSession(model(text).SerializeToString())


def test_model_of(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    assert private.model_of(onnxruntime.InferenceSession(MODEL)) == MODEL
    by_path = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert private.model_of(by_path) == str(tmp_path / "m.onnx")


def test_given_options():
    options = onnxruntime.SessionOptions()
    assert private.given_options(onnxruntime.InferenceSession(MODEL, options)) is options
    assert private.given_options(onnxruntime.InferenceSession(MODEL)) is None


def test_has_added_initializer():
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", ONE)
    sess = onnxruntime.InferenceSession(MODEL, options)
    # Twice, since asking must add nothing.
    assert [private.has_added_initializer(sess, name, ONE) for name in "wvv"] == [
        True,
        False,
        False,
    ]


def test_inner_value():
    vector = onnxruntime.capi.onnxruntime_pybind11_state.OrtValueVector()
    vector.push_back(private.inner_value(ONE))
    assert onnxruntime.OrtValue(vector[0]).numpy() == 1


def test_runtime_schemas():
    inputs, outputs = private.runtime_schemas("Gelu", "com.microsoft")[1]
    assert inputs == outputs and inputs[0][0] == "T" and "tensor(float16)" in inputs[0][1]
