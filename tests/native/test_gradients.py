"""Every gradient against central differences, and the conventions where there is no derivative."""

import sys

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError
from stepper.kernels import arrays, math, nn
from stepper.kernels.op import Op, no_gradient
from tests.support import assert_strictly_close

M, ROW, COLUMN, CUBE = (2, 3), (3,), (2, 1), (2, 3, 2)
MASK = np.array([[True, False, True], [False, False, True]])

CASES = {
    "add": (st.add, COLUMN, ROW),
    "subtract": (st.subtract, (), M),
    "multiply": (st.multiply, COLUMN, ROW),
    "the same operand twice": (lambda x: x * x + x, M),
    "divide": (st.divide, ROW, COLUMN),
    "mod": (lambda x, y: (5 * x) % y, M, ROW),
    "pow": (lambda x, y: abs(x) ** y, M, ROW),
    "pow of negatives": (lambda x: x**3, M),
    "maximum": (st.maximum, M, ROW),
    "minimum": (st.minimum, COLUMN, M),
    "clip": (lambda x, low, high: st.clip_by_value(x, low / 2, high + 0.5), (4, 3), ROW, (4, 1)),
    "add_n": (lambda x, y: st.add_n([x, y, x]), M, M),
    "negative": (st.negative, M),
    "square": (st.square, M),
    "sqrt": (lambda x: st.sqrt(abs(x)), M),
    "rsqrt": (lambda x: st.rsqrt(abs(x)), M),
    "exp": (st.exp, M),
    "log": (lambda x: st.log(abs(x)), M),
    "sin": (st.sin, M),
    "cos": (st.cos, M),
    "tanh": (st.tanh, M),
    "sigmoid": (st.sigmoid, M),
    "identity": (st.identity, M),
    "cast": (lambda x: st.cast(x, st.float64, name="cast"), M),
    "where": (lambda x, y: st.where(MASK, x, y), ROW, ()),
    "where by rows": (lambda x, y: st.where([True, False], x, y), M, M),
    "matmul": (st.matmul, M, (3, 4)),
    "matmul, a flipped": (lambda a, b: st.matmul(a, b, True), M, (2, 4)),
    "matmul, b flipped": (lambda a, b: st.matmul(a, b, False, True), M, (4, 3)),
    "matmul, both flipped": (lambda a, b: st.matmul(a, b, True, True), M, (4, 2)),
    "matmul, batched": (st.matmul, CUBE, M),
    "sum": (lambda x: st.reduce_sum(x, [0, -1]), CUBE),
    "sum, axis by a tensor": (lambda x: st.reduce_sum(x, st.constant(1), keepdims=True), M),
    "mean": (lambda x: st.reduce_mean(x, 1), CUBE),
    "mean of all": (st.reduce_mean, M),
    "max": (lambda x: st.reduce_max(x, -1), M),
    "min": (lambda x: st.reduce_min(x, keepdims=True), M),
    "fill": (lambda x: st.fill([2, 2], x), ()),
    "one_hot": (lambda on, off: st.one_hot([2, 0], 3, on, off), (), ()),
    "reshape": (lambda x: st.reshape(x, [st.shape(x)[1], -1]), M),
    "expand and squeeze": (lambda x: st.squeeze(st.expand_dims(x, 0), 2), COLUMN),
    "transpose": (st.transpose, M),
    "permute": (lambda x: st.transpose(x, [2, 0, 1]), CUBE),
    "concat": (lambda x, y: st.concat([x, y, x], -1), M, COLUMN),
    "split, one part used": (lambda x: st.split(x, 3, 1)[1], M),
    "split by sizes": (lambda x: st.multiply(*st.split(x, [1, -1], 1)), M),
    "stack": (lambda x, y: st.stack([x, y], -1), M, M),
    "unstack": (lambda x: st.multiply(*st.unstack(x)), M),
    "slice": (lambda x: x[st.constant(1), ::-2, None], CUBE),
    "gather, with repeats": (lambda x: st.gather(x, [[2, 0], [2, 2]], axis=1), CUBE),
    "gather one": (lambda x: st.gather(x, 1), ROW),
    "relu": (st.nn.relu, M),
    "softplus": (st.nn.softplus, M),
    "softmax": (lambda x: st.nn.softmax(x, 0), M),
    "log_softmax": (st.nn.log_softmax, M),
    "cross entropy": (st.nn.softmax_cross_entropy_with_logits_v2, M, M),
    "sparse cross entropy": (
        lambda x: st.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=x),
        M,
    ),
    "sigmoid cross entropy": (
        lambda z, x: st.nn.sigmoid_cross_entropy_with_logits(labels=z, logits=x),
        M,
        M,
    ),
    "a gradient": (lambda x, y: st.gradients(st.sin(x * y), x)[0], ROW, M),
    "dropout": (lambda x, rate: st.nn.dropout(x, rate=abs(rate) / 4, seed=1), (4, 3), ()),
}


def check(outputs, feeds):
    """Compare the gradient of a scalar that weighs all elements differently. Returns it."""
    graph = st.get_default_graph()

    def run(fetches, feeds):
        # Each new session draws the same random numbers.
        return st.Session(graph).run(fetches, feeds)

    weights = np.random.default_rng(1)
    loss = st.add_n([st.reduce_sum(y * weights.normal(size=run(y, feeds).shape)) for y in outputs])
    gradients = st.gradients(loss, list(feeds))
    for x, gradient in zip(feeds, gradients, strict=True):
        expected = np.zeros(feeds[x].shape)
        for index in np.ndindex(expected.shape):
            nudge = np.zeros(expected.shape)
            nudge[index] = 1e-6
            above, below = (run(loss, feeds | {x: feeds[x] + sign * nudge}) for sign in (1, -1))
            expected[index] = (above - below) / 2e-6
        assert gradient is not None
        assert_strictly_close(run(gradient, feeds), expected, 1e-5, 1e-6)
    return gradients


def build(case):
    function, *shapes = CASES[case]
    random = np.random.default_rng(0)
    values = [random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape) for shape in shapes]
    # With no declared shapes, a gradient can only go by those that it meets.
    feeds = {st.placeholder(st.float64): np.asarray(value) for value in values}
    if case == "unstack":
        feeds = {st.placeholder(st.float64, M): values[0]}
    # Through the sine, the gradient that reaches the op depends on its inputs too.
    return st.sin(function(*feeds)), feeds


@pytest.mark.parametrize("case", CASES)
def test_first_and_second_gradients_match_differences(case):
    output, feeds = build(case)
    check(check([output], feeds), feeds)


def test_every_op_with_a_gradient_has_a_case(sess):
    for case in CASES:
        output, feeds = build(case)
        st.gradients(st.gradients(output, list(feeds)), list(feeds))
    differentiated = {node.forward.type for node in sess.graph.get_operations() if node.forward}
    rows = [row for family in (arrays, math, nn) for row in vars(family).values()]
    wanted = {
        row.type for row in rows if isinstance(row, Op) and row.gradient not in (None, no_gradient)
    }
    # Identity hands its gradient on with no node of its own.
    assert wanted - differentiated == {"Identity"}


@pytest.mark.parametrize(
    "function",
    [
        st.square,
        st.tanh,
        st.sigmoid,
        st.exp,
        st.nn.softmax,
        st.nn.softplus,
        lambda x: x**2,
        lambda x: x**1,
    ],
)
def test_smooth_ops_at_zero(function):
    x = st.placeholder(st.float64)
    check([function(x)], {x: np.zeros(2)})


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (st.nn.relu, [-1, 0, 1], [0, 0, 1]),
        (st.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: 0**x, [2], [0]),
        (lambda x: st.maximum(x[0], x[1]), [3, 3], [1, 0]),
        (lambda x: st.minimum(x[0], x[1]), [3, 3], [1, 0]),
        (lambda x: st.maximum(x, x), [3], [1]),
        (st.reduce_max, [3, 1, 3], [0.5, 0, 0.5]),
        (st.reduce_min, [1, 1, 1, 1], [0.25] * 4),
        (lambda x: st.clip_by_value(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (st.sqrt, [0, 4], [np.inf, 0.25]),
        (st.sigmoid, [-200, 200], [0, 0]),
        (st.nn.log_softmax, [1000, 0], [-1, 1]),
        (lambda x: x * st.stop_gradient(x), [3], [3]),
        (lambda x: st.cast(x, st.float64) * 2, [3], [2]),
    ],
)
def test_zeros_ties_and_extremes(function, at, expected):
    x = st.constant(at, st.float32)
    (gradient,) = st.gradients(function(x), x)
    np.testing.assert_array_equal(gradient.eval(), np.float32(expected), strict=True)


def test_what_the_output_does_not_depend_on_smoothly_gets_none():
    x, unused, count = st.constant(1.0), st.constant(1.0), st.constant(1)
    y = st.floor(x) + st.cast(st.cast(x, st.int32) + count, st.float32) + st.stop_gradient(x)
    assert st.gradients(y, [x, unused, count]) == [None, None, None]


def test_seeds_stops_and_inner_tensors(sess):
    a = st.constant(3.0)
    b = 2 * a
    y = a * b
    assert sess.run(st.gradients(y, [a, b, y])) == [12, 3, 1]
    assert sess.run(st.gradients(y, [a, b], stop_gradients=[b])) == [6, 3]
    assert sess.run(st.gradients([y, b], a, grad_ys=[10, None])) == [122]


def test_a_seed_is_broadcast_to_its_output(sess):
    x = st.constant([1.0, 2.0])
    assert st.gradients(-x, x, grad_ys=3)[0].eval().tolist() == [-3, -3]
    with pytest.raises(StepperError, match="broadcast"):
        sess.run(st.gradients(-x, x, grad_ys=[[1, 2, 3]]))


def test_a_variable_gathers_the_gradients_of_all_its_reads(sess):
    v = st.Variable(3.0)
    with st.control_dependencies([st.no_op()]):
        later = v * 5
    v.initializer.run()
    assert sess.run(st.gradients(v * 2 + later, v)) == [7]


def test_an_infinite_gradient_is_born_in_a_node_of_its_op(sess):
    x = st.constant([0.0])
    root = st.sqrt(x * 2, name="root")
    with st.NodeStepper(sess, st.gradients(root * 3, x)) as stepper:
        stepper.cont()
        names = stepper.sorted_nodes()
        first = next(name for name in names if np.isinf(stepper.get_tensor_value(name)).any())
    assert first == "gradients/root_grad/SqrtGrad"
    assert sess.graph.get_operation_by_name(first).forward is root.op


def test_gradients_follow_an_injected_shape(sess):
    x, scale = st.constant([1.0, 2.0]), st.constant(2.0)
    fetches = st.gradients(st.reduce_mean(x * scale), [x, scale])
    with st.NodeStepper(sess, fetches) as stepper:
        stepper.override_tensor(x, [[1, 2], [3, 6]])
        for_x, for_scale = stepper.cont()
    assert for_x.tolist() == [[0.5, 0.5], [0.5, 0.5]]
    assert for_scale == 3


def test_a_chain_far_deeper_than_the_stack(sess):
    x = y = st.constant(1.0)
    for _ in range(3 * sys.getrecursionlimit() + 1):
        y = -y
    assert sess.run(st.gradients(y, x)) == [(-1) ** (3 * sys.getrecursionlimit() + 1)]


def test_an_op_with_no_gradient_says_so():
    x = st.constant([1.0])
    with pytest.raises(StepperError, match=r"\(SparseValues\) has no gradient"):
        st.gradients(st.SparseTensor([[0]], x, [1]).values, x)
    with pytest.raises(TypeError, match="complex64"):
        st.gradients(st.cast(x, st.complex64), x)
