"""Overflows that leave no Inf, and NaNs that are there on purpose, in each framework."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively

ROW = np.float32([1, -1, 2, -2])


def onnx_cast(x, dtype):
    from onnx.helper import np_dtype_to_tensor_dtype

    body = f"y = Cast <to = {np_dtype_to_tensor_dtype(dtype)}> (x)"
    proto = model(f"g (float[N] x) => ({dtype}[N] y) {{ {body} }}")
    return st.check(proto, feed_dict={"x": x})


def native_cast(x, dtype):
    with st.Session(st.Graph()) as session:
        return st.check(session, st.cast(st.constant(x), dtype))


def torch_cast(x, dtype):
    torch = pytest.importorskip("torch")
    return st.check(lambda x: x.to(getattr(torch, dtype.name)), torch.from_numpy(x))


def jax_cast(x, dtype):
    jnp = pytest.importorskip("jax.numpy")
    return st.check(lambda x: jnp.astype(x, dtype), (x,))


def tensorflow_cast(x, dtype):
    tf = pytest.importorskip("tensorflow")
    return st.check(tf.function(lambda x: tf.cast(x, dtype.name)), (tf.constant(x),))


@pytest.mark.parametrize("cast", [onnx_cast, native_cast, torch_cast, jax_cast, tensorflow_cast])
@pytest.mark.parametrize(
    ("dtype", "fits", "too_big"),
    [
        ("int32", -(2**31), 2**31),
        ("int32", 2**31 - 128, -3e9),
        ("uint8", 255.9, 256),
        ("uint8", -0.9, -1),
    ],
)
def test_a_number_that_its_integer_type_cannot_hold(cast, dtype, fits, too_big):
    assert cast(np.float32([1, fits]), np.dtype(dtype)).ok
    report = cast(np.float32([1, fits, too_big]), np.dtype(dtype))
    assert (report.kind, report.index) == (
        "inf",
        [2],
    ) and f"does not fit in {dtype}" in report.cause


def test_a_clip_after_a_cast_that_saturates_makes_it_harmless():
    jnp = pytest.importorskip("jax.numpy")
    x = np.float32([3e9])
    assert jnp.minimum(jnp.asarray(x).astype("int32"), 9) == 9
    assert st.check(lambda x: jnp.minimum(x.astype("int32"), 9), (x,)).ok


def test_a_cast_that_is_masked_out_is_harmless():
    body = "c = Cast <to = 6> (x)  p = Less (x, limit)  y = Where (p, c, zero)"
    weights = {"limit": np.float32(100), "zero": np.int32(0)}
    proto = model(f"g (float[N] x) => (int32[N] y) {{ {body} }}", **weights)
    report = st.check(proto, feed_dict={"x": [1, 3e9]})
    assert (report.ok, report.harmless) == (True, 1)


@pytest.mark.parametrize("size", [1, 1e17, 1e20, 1e38])
@pytest.mark.parametrize(
    "op",
    ["LayerNormalization (x, w)", "InstanceNormalization (x, one, one)", "LpNormalization (x)"],
)
def test_an_onnx_normalisation_is_a_finding_just_where_its_result_is_wrong(op, size):
    weights = {"w": np.ones(4, "f"), "one": np.ones(1, "f")}
    proto = model(f"g (float[2, 1, 4] x) => (float[2, 1, 4] y) {{ y = {op} }}", **weights)
    feeds = {"x": np.float32([[ROW], [ROW * size]])}
    ((small, large),) = natively(proto, feeds)
    report = st.check(proto, feed_dict=feeds)
    assert report.ok == np.allclose(small, large, atol=1e-3), report
    assert report.ok or report.index[0] == 1


@pytest.mark.parametrize("trained", [False, True])
def test_a_variable_may_be_partly_unfilled_unless_it_is_trained(trained):
    with st.Session(st.Graph()) as session:
        history = st.Variable(np.full(3, np.nan, "f"), trainable=trained)
        x = st.placeholder(st.float32, ())
        stored = st.assign(history, st.where([True, False, False], st.sqrt(x), history)).op
        averaged = st.assign(history, 0.5 * history + x).op
        session.run(st.global_variables_initializer())
        assert st.check(session, stored, {x: 4}).ok != trained
        assert not st.check(session, stored, {x: -4}).ok
        assert not st.check(session, averaged, {x: 4}).ok
