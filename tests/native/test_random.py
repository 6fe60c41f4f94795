import subprocess
import sys

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError


def two_ops_twice(graph_seed, op_seed):
    with st.Session(st.Graph()) as sess:
        st.set_random_seed(graph_seed)
        ops = [st.random_normal([], seed=op_seed), st.random_normal([])]
        return [float(number) for _ in range(2) for number in sess.run(ops)]


def test_seeds_decide_the_numbers():
    assert two_ops_twice(0, None) == two_ops_twice(0, None)
    assert len({*two_ops_twice(0, None), *two_ops_twice(-1, None)}) == 8
    assert len({two_ops_twice(*seeds)[0] for seeds in [(1, 1), (1, 2), (2, 1), (1, None)]}) == 4
    first, second = two_ops_twice(None, 5), two_ops_twice(None, 5)
    assert first[::2] == second[::2]
    assert first[1] != second[1]


def test_another_process_draws_the_same():
    code = "import stepper as st; print(st.Session().run(st.random.uniform([3], seed=7)).tolist())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == f"{st.random.uniform([3], seed=7).eval().tolist()}\n"


def test_a_node_computed_again_draws_the_same(sess):
    noise = st.random_uniform([3])
    with st.NodeStepper(sess, noise) as stepper:
        first = stepper.cont().tolist()
        stepper.restart()
        assert stepper.cont().tolist() == first
    assert noise.eval().tolist() == first
    assert noise.eval().tolist() != first


@pytest.mark.parametrize(
    ("make", "mean", "deviation", "low", "high"),
    [
        (lambda n: st.random.normal(n, 5, 2, seed=0), 5, 2, -np.inf, np.inf),
        (lambda n: st.random.truncated_normal(n, 5, 2, seed=0), 5, 2 * 0.8796, 1, 9),
        (lambda n: st.random.uniform(n, 2, 8, seed=0), 5, 6 / 12**0.5, 2, 8),
        (lambda n: st.random.uniform(n, dtype=st.float16, seed=0), 0.5, 12**-0.5, 0, 1),
        (lambda n: st.random.uniform(n, 4, 7, st.int32, seed=0), 5, (2 / 3) ** 0.5, 4, 7),
    ],
)
def test_distributions(make, mean, deviation, low, high):
    tensor = make(st.constant([200, 200]))
    numbers = tensor.eval()
    assert (numbers.dtype, numbers.shape) == (tensor.dtype, (200, 200))
    assert numbers.mean(dtype=float) == pytest.approx(mean, rel=0.01)
    assert numbers.std(dtype=float) == pytest.approx(deviation, rel=0.02)
    assert low <= numbers.min() <= numbers.max() < high


def test_a_scalar_can_be_drawn_again_until_it_is_near():
    draw = st.truncated_normal([], seed=0)
    assert max(abs(draw.eval()) for _ in range(200)) <= 2


def test_dropout_keeps_the_expected_sum():
    keep = st.placeholder(st.float32)
    x = st.ones([10_000])
    for dropped in st.nn.dropout(x, keep, seed=0), st.nn.dropout(x, rate=0.75, seed=0):
        values = dropped.eval({keep: 0.25})
        assert set(values) == {0, 4}
        assert values.mean() == pytest.approx(1, rel=0.05)
    assert set(st.nn.dropout(x, keep).eval({keep: 1})) == {1}


def test_dropout_shares_its_noise_along_axes_of_size_one():
    values = st.nn.dropout(st.ones([50, 3]), 0.5, noise_shape=[50, 1], seed=0).eval()
    assert {tuple(row) for row in values} == {(0, 0, 0), (2, 2, 2)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.nn.dropout([1.0]), "needs a rate"),
        (lambda: st.nn.dropout([1.0], 0.5, rate=0.5), "only one of"),
        (lambda: st.nn.dropout([1.0], keep_prob=0), r"in \[0, 1\)"),
        (lambda: st.random_uniform([1], dtype=st.int32), "need a maxval"),
        (lambda: st.random_normal([1], dtype=st.int32), "cannot be int32"),
        (lambda: st.set_random_seed("a"), "seed is an integer"),
    ],
)
def test_wrong_calls(make, message):
    with pytest.raises(StepperError, match=message):
        make()
