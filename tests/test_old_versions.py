"""What the oldest libraries that setup.cfg allows would get wrong without a word."""

import configparser
import importlib
import re

import numpy as np
import pytest

import stepper as st
from stepper.errors import UnimplementedError
from stepper.importers import FRAMEWORKS, OLDEST
from tests.support import ROOT


@pytest.fixture
def model():
    return importlib.import_module("tests.onnx_support").model


def test_the_oldest_versions_are_those_that_the_extras_and_the_manual_name():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = "\n".join(config["options.extras_require"].values())
    floors = {*re.findall(r"(?m)^(\w+)(?:-[cg]pu)?>=([\d.]+)", extras)}
    assert {floor for floor in floors if floor[0] in OLDEST} == {*OLDEST.items()}
    for name, version in OLDEST.items():
        assert f"{name} {version}" in (ROOT / "docs/installing.md").read_text().lower()


@pytest.mark.parametrize(
    ("name", "version"),
    [("onnx", "1.17.0"), ("onnx", "1.9.0"), ("onnxruntime", "1.19.2"), ("torch", "2.7.1+cu126")],
)
def test_an_older_framework_is_refused(name, version, monkeypatch):
    monkeypatch.setattr(pytest.importorskip(name), "__version__", version)
    framework = next(each for each in FRAMEWORKS if name in each.packages)
    with pytest.raises(ValueError, match=f"needs {name} .* and this is {re.escape(version)}"):
        framework.module("formats")


@pytest.mark.parametrize("dtype", [st.float16, st.float32])
def test_adam_keeps_a_scalar_variables_dtype(sess, dtype):
    """numpy 1 makes `1 - beta` a float64."""
    x = st.Variable(1.0, dtype=dtype)
    optimizer = st.train.AdamOptimizer(0.25, epsilon=1e-3)
    step = optimizer.minimize(x * x)
    sess.run(st.global_variables_initializer())
    sess.run(step)
    values = sess.run([x, optimizer.get_slot(x, "m"), optimizer.get_slot(x, "v")])
    assert [value.dtype for value in values] == [dtype] * 3
    assert values == pytest.approx([0.75, 0.2, 0.004], rel=0.03)


@pytest.mark.parametrize("op", ["SequenceInsert (s, x)", "SequenceErase (s)"])
def test_a_sequences_items_outlive_the_sequence_that_they_came_from(model, op):
    """Before 1.26, onnxruntime hands out the memory of the items that it was fed."""
    text = f"""g (float[N] x) => (float[N] y) {{
        s = SequenceConstruct (x, x)  t = {op}
        a = Neg (x)  b = Add (a, a)  c = Add (a, b)
        first = SequenceAt (t, zero)  y = Sum (first, a, b, c)
    }}"""
    y = st.load(model(text, zero=np.int64(0))).run("y", {"x": np.ones(64)})
    assert set(y.tolist()) == {1 - 1 - 2 - 3}


@pytest.mark.parametrize(
    ("name", "number"), [("bfloat16", 16), ("float8_e4m3fn", 17), ("float8_e5m2", 19), ("int4", 22)]
)
def test_narrow_types_are_numbers_and_not_their_bits(model, name, number):
    w = np.float32([-2, 1, 3]).astype(getattr(pytest.importorskip("ml_dtypes"), name))
    nodes = f"narrow = Cast <to = {number}> (x)  y = Cast <to = 1> (w)"
    sess = st.load(model(f"g (float[3] x) => (float[3] y) {{ {nodes} }}", 21, w=w))
    narrow, weight, y = sess.run(["narrow", "w", "y"], {"x": [-2, 1, 3]})
    assert narrow.dtype.name == weight.dtype.name == name
    assert [each.astype(np.float32).tolist() for each in (narrow, weight, y)] == [[-2, 1, 3]] * 3


def test_grouped_heads_attend_to_their_own_keys_or_are_refused(model):
    """onnx 1.19.0's reference evaluator deals the key heads out in turn: 0, 1, 0, 1."""
    onnx = pytest.importorskip("onnx")
    text = "g (double[1, 4, 1, 1] q, double[1, 2, 1, 1] v) => (y) { y = Attention (q, v, v) }"
    feeds = {"q": np.ones((1, 4, 1, 1)), "v": np.arange(2).reshape(1, 2, 1, 1)}
    sess = st.load(model(text, 23))
    if onnx.__version__ == "1.19.0":
        with pytest.raises(UnimplementedError, match=r"Install onnx 1\.19\.1"):
            sess.run("y", feeds)
    else:
        assert sess.run("y", feeds).ravel().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("fmod", [0, 1])
def test_a_remainder_neither_traps_nor_makes_up_a_number(model, fmod):
    """Before 1.26, onnxruntime does not look for a zero."""
    sess = st.load(model(f"g (int32[2] a, int32[2] b) => (y) {{ y = Mod <fmod = {fmod}> (a, b) }}"))
    assert sess.run("y", {"a": [-(2**31), 7], "b": [-1, 4]}).tolist() == [0, 3]
    with pytest.raises(st.errors.InvalidArgumentError, match="modulo by zero"):
        sess.run("y", {"a": [4, 4], "b": [1, 0]})


def test_torchs_truth_values_are_not_taken_for_bytes():
    """numpy 1 has no `np.bool`."""
    torch = pytest.importorskip("torch")
    with st.NodeStepper(st.record(lambda: torch.arange(2) > 0)) as stepping:
        stepping.cont()
        np.testing.assert_array_equal(stepping.get_tensor_value("gt"), [False, True], strict=True)


def test_an_older_keras_opens_no_file(tmp_path, monkeypatch):
    """What is harmless in a file is known only for the loader of 3.16."""
    pytest.importorskip("tensorflow")
    monkeypatch.setattr(pytest.importorskip("keras"), "__version__", "3.8.0")
    (tmp_path / "m.keras").write_text("anything")
    with pytest.raises(ValueError, match=r"only with Keras 3\.16 or later"):
        st.load(tmp_path / "m.keras")
