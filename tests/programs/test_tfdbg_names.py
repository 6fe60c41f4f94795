"""What programs written for tfdbg expect of the Python names."""

import numpy as np
import pytest

import stepper as st


def test_a_wrapped_callable_takes_options(g, typing, capsys):
    typing("run", "run")
    wrapped, metadata = st.LocalCLIDebugWrapperSession(g.sess), st.RunMetadata()
    made = wrapped.make_callable(g.c, accept_options=True)
    assert made(options=object(), run_metadata=metadata) == 30
    assert metadata.step_stats
    assert "Run #1: end" in capsys.readouterr().out


def test_the_prompt_borrows_an_open_stepper(g):
    with st.NodeStepper(g.sess, [g.e, g.opt]) as s:
        s.cont("c")
        s.override_tensor("d:0", 20.0)
        assert st.debug(s, commands=["pt c"]).endswith("30.0\n")
        st.debug(s, commands=["break opt", "cont e"])
        assert s.get_tensor_value("e") == 600
        assert (s.breakpoints, s.observers) == ({}, [])
        st.debug(s, commands=["run", "run"])
        assert (s.override_names(), s.dirty_variables()) == (["d:0"], {"a:0", "b:0"})
        with pytest.raises(st.errors.StepperError, match="has its fetches"):
            st.debug(s, g.e)
    assert g.sess.run([g.a, g.b]) == [10, 20]
    with pytest.raises(st.errors.StepperError, match="closed"):
        st.debug(s, commands=[])


def test_half(sess):
    assert sess.run(st.constant(1.5, st.half)).dtype == np.float16
    assert not hasattr(st, "bfloat8")


@pytest.mark.parametrize("optimizer", ["GradientDescentOptimizer", "AdamOptimizer"])
def test_a_model_trains_in_bfloat16_as_in_float32(sess, optimizer):
    pytest.importorskip("ml_dtypes")
    rng = np.random.default_rng(0)
    inputs, start = rng.normal(size=(8, 3)), rng.normal(size=(3, 4))

    def trained(dtype):
        x, w = st.placeholder(dtype, (None, 3)), st.Variable(start, dtype=dtype)
        logits = st.nn.relu(st.matmul(x, w) + 0.5) / 2
        loss = -st.reduce_mean(st.log(st.nn.softmax(logits))[:, 0])
        step = getattr(st.train, optimizer)(0.25).minimize(loss)
        sess.run(st.global_variables_initializer())
        before, _ = sess.run([loss, step], {x: inputs})
        after = sess.run(w)
        assert (before.dtype, after.dtype) == (dtype, dtype)
        return np.append(after.astype("f") - start, float(before))

    np.testing.assert_allclose(trained(st.bfloat16), trained(st.float32), atol=0.02)


def test_bfloat16_is_added_up_in_float32(sess):
    pytest.importorskip("ml_dtypes")
    # In bfloat16 itself, 256 + 1 is 256.
    assert sess.run(st.reduce_sum(st.ones([1024], st.bfloat16))) == 1024
    noise = sess.run(st.random_uniform([1000], dtype="bfloat16"))
    assert noise.dtype == st.bfloat16
    assert 0 <= noise.min() < noise.max() < 1
    assert st.check(sess, st.log(st.zeros([2], st.bfloat16))).kind == "inf"
