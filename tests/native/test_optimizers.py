"""Optimizers against their published update rules, on the loss `sum((a * b) ** 2) / 2`."""

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError

START = np.array([[1.0, -2.0], [0.5, 1.5]])


def slope(x):
    return x[0] * x[1] * x[::-1]


def descent(x):
    while True:
        x = x - 0.1 * slope(x)
        yield x


def momentum(x, nesterov=False):
    velocity = 0
    while True:
        velocity = 0.5 * velocity + slope(x)
        x = x - 0.1 * (slope(x) + 0.5 * velocity if nesterov else velocity)
        yield x


def adam(x):
    m = v = 0
    for t in range(1, 100):
        m, v = 0.9 * m + 0.1 * slope(x), 0.999 * v + 0.001 * slope(x) ** 2
        x = x - 0.1 * (m / (1 - 0.9**t)) / np.sqrt(v / (1 - 0.999**t))
        yield x


RULES = {
    "descent": (lambda: st.train.GradientDescentOptimizer(0.1), descent),
    "momentum": (lambda: st.train.MomentumOptimizer(0.1, 0.5), momentum),
    "nesterov": (
        lambda: st.train.MomentumOptimizer(0.1, 0.5, use_nesterov=True),
        lambda x: momentum(x, nesterov=True),
    ),
    "adam": (lambda: st.train.AdamOptimizer(0.1, epsilon=0), adam),
}


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(st.float32, 1e-4), (st.float64, 1e-12)])
@pytest.mark.parametrize("rule", RULES)
def test_steps_follow_the_rule_in_any_order(sess, rule, dtype, tolerance, stepped):
    make, reference = RULES[rule]
    a, b = (st.Variable(row, dtype=dtype) for row in START)
    count = st.Variable(0, trainable=False)
    step = make().minimize(st.nn.l2_loss(a * b), global_step=count)
    st.global_variables_initializer().run()
    random = np.random.default_rng(0)
    for number, expected in zip(range(1, 4), reference(START), strict=False):
        with st.NodeStepper(sess, step) as stepper:
            for name in random.permutation(stepper.sorted_nodes()).tolist() if stepped else ():
                stepper.cont(name)
            stepper.finalize()
        np.testing.assert_allclose(sess.run([a, b]), expected, tolerance)
        assert a.eval().dtype == dtype
        assert count.eval() == number


def test_a_rate_made_from_the_global_step_sees_it_before_the_step():
    v, count = st.Variable(0.0, dtype=st.float64), st.Variable(1, trainable=False)
    step = st.train.GradientDescentOptimizer(st.cast(count, st.float32)).minimize(-v, count)
    st.global_variables_initializer().run()
    for _ in range(3):
        step.run()
    assert v.eval() == 1 + 2 + 3


def test_gradients_can_be_chosen_and_changed(sess):
    a, b, unused = st.Variable(1.0), st.Variable(1.0), st.Variable(1.0)
    optimizer = st.train.GradientDescentOptimizer(1)
    (gradient, _), missing = optimizer.compute_gradients(100 * a * b, var_list=[a, unused])
    step = optimizer.apply_gradients([(st.clip_by_value(gradient, -3, 3), a), missing])
    st.global_variables_initializer().run()
    step.run()
    assert sess.run([a, b, unused]) == [-2, 1, 1]


def test_slots_are_named_and_shared_between_steps(sess):
    w = st.Variable([1.0], name="w", shape=[None])
    optimizer = st.train.AdamOptimizer()
    with st.name_scope("train"):
        step = optimizer.minimize(3 * w)
        optimizer.minimize(w)
    names = ["w:0", "beta1_power:0", "beta2_power:0", "w/Adam:0", "w/Adam_1:0"]
    assert [variable.name for variable in st.global_variables()] == names
    assert optimizer.variables() == st.global_variables()[1:]
    assert optimizer.get_slot_names() == ["m", "v"]
    assert "train/Adam/update_w/ApplyAdam" in sess.graph.nodes
    st.global_variables_initializer().run()
    step.run()
    assert optimizer.get_slot(w, "m").eval() == pytest.approx([0.3])


def test_nothing_to_optimize():
    optimizer = st.train.GradientDescentOptimizer(1)
    with pytest.raises(StepperError, match="no variables"):
        optimizer.minimize(st.constant(1.0))
    st.Variable(1.0, name="w")
    with pytest.raises(StepperError, match="has a gradient: w:0"):
        optimizer.minimize(st.constant(1.0))
