"""Each kernel's value, dtype, layout and static shape, against numpy or plain arithmetic."""

import numpy as np
import pytest

import stepper as st

f32, i32, i64 = np.float32, np.int32, np.int64
X = f32([[1, -2, 3], [-4, 5, 0.5]])
Y = f32([2, 5, -1])
P = f32([[1, 4, 9], [16, 25, 0.25]])
N = i32([[7, -7, 3], [0, 5, -2]])
CUBE = np.arange(24, dtype=f32).reshape(2, 3, 4)
ODD = f32([1, np.inf, -np.inf, np.nan])
YES_NO = np.array([True, True, False, False]), np.array([True, False, True, False])
SOFT = np.exp(X) / np.exp(X).sum(1, keepdims=True)
T = st.constant

CASES = {
    "add": (lambda: T(X) + Y, X + Y),
    "array on the left": (lambda: Y - T(X), Y - X),
    "numpy scalar on the left": (lambda: np.float64(2) * T(X), 2 * X),
    "number on the left": (lambda: 2 / T(X), 2 / X),
    "divide integers": (lambda: T(N) / 2, N / 2),
    "div integers": (lambda: st.div(N, 2), i32([[3, -4, 1], [0, 2, -1]])),
    "div floats": (lambda: st.div(X, 2), X / 2),
    "floordiv": (lambda: 9 // T([2, -2]), i32([4, -5])),
    "mod": (lambda: T(N) % 3, i32([[1, 2, 0], [0, 2, 1]])),
    "pow": (lambda: T(X) ** 2, X * X),
    "reflected pow": (lambda: 2 ** T([0, 3]), i32([1, 8])),
    "maximum": (lambda: st.maximum(X, Y), f32([[2, 5, 3], [2, 5, 0.5]])),
    "minimum": (lambda: st.minimum(X, Y), f32([[1, -2, -1], [-4, 5, -1]])),
    "negative": (lambda: -T(N), -N),
    "abs": (lambda: abs(T(X)), np.abs(X)),
    "sign": (lambda: st.sign(N), i32([[1, -1, 1], [0, 1, -1]])),
    "floor": (lambda: st.floor([1.5, -1.5]), f32([1, -2])),
    "ceil": (lambda: st.ceil([1.5, -1.5]), f32([2, -1])),
    "square": (lambda: st.square(N), N * N),
    "sqrt": (lambda: st.sqrt(P), f32([[1, 2, 3], [4, 5, 0.5]])),
    "rsqrt": (lambda: st.rsqrt(P), 1 / f32([[1, 2, 3], [4, 5, 0.5]])),
    "exp": (lambda: st.exp(X), np.exp(X)),
    "log": (lambda: st.math.log([1.0, 0.0, -1.0]), f32([0, -np.inf, np.nan])),
    "sin": (lambda: st.sin(X), np.sin(X)),
    "cos": (lambda: st.cos(X), np.cos(X)),
    "tanh": (lambda: st.nn.tanh(X), np.tanh(X)),
    "sigmoid": (lambda: st.sigmoid(X), 1 / (1 + np.exp(-X))),
    "sigmoid far out": (lambda: st.nn.sigmoid([-200.0, 200, -np.inf, np.inf]), f32([0, 1, 0, 1])),
    "add_n": (lambda: st.add_n([X, T(P), X]), 2 * X + P),
    "clip": (lambda: st.clip_by_value(X, -1, 2), f32([[1, -1, 2], [-1, 2, 0.5]])),
    "cast truncates": (lambda: st.cast([1.9, -1.9], st.int32), i32([1, -1])),
    "cast to bool": (lambda: st.cast(N, st.bool), N != 0),
    "cast complex": (lambda: st.cast(1 + 2j, st.float32), f32(1)),
    "less": (lambda: T(X) < Y, X < Y),
    "at most": (lambda: T(X) <= Y, X <= Y),
    "greater, reflected": (lambda: Y > T(X), Y > X),  # noqa: SIM300
    "at least": (lambda: T(X) >= Y, X >= Y),
    "equal": (lambda: st.equal(X, Y), X == Y),
    "not equal": (lambda: st.not_equal(X, Y), X != Y),
    "and": (lambda: T(YES_NO[0]) & YES_NO[1], np.array([True, False, False, False])),
    "or": (lambda: T(YES_NO[0]) | YES_NO[1], np.array([True, True, True, False])),
    "xor": (lambda: T(YES_NO[0]) ^ YES_NO[1], np.array([False, True, True, False])),
    "not": (lambda: ~T(YES_NO[0]), np.array([False, False, True, True])),
    "is_nan": (lambda: st.is_nan(ODD), np.array([False, False, False, True])),
    "is_inf": (lambda: st.is_inf(ODD), np.array([False, True, True, False])),
    "is_finite": (lambda: st.is_finite(ODD), np.array([True, False, False, False])),
    "where": (lambda: st.where(X > 0, X, 0), np.maximum(X, 0)),
    "where by columns": (lambda: st.where(Y > 0, X, 9), f32([[1, -2, 9], [-4, 5, 9]])),
    "where by rows": (lambda: st.where([False, True], X, P), np.stack([P[0], X[1]])),
    "where on a square": (lambda: st.where([True, False], X[:, :2], 0), f32([[1, -2], [0, 0]])),
    "where on a column": (lambda: st.where([True, False], X[:, :1], 0), f32([[1], [0]])),
    "matmul": (lambda: T(X) @ P.T, X @ P.T),
    "matmul, a flipped": (lambda: st.matmul(X, P, transpose_a=True), X.T @ P),
    "matmul, b flipped": (lambda: st.matmul(N, N, transpose_b=True), N @ N.T),
    "matmul, batched": (lambda: X @ T(CUBE), X @ CUBE),
    "sum": (lambda: st.reduce_sum(N), i32(6)),
    "sum, old names": (
        lambda: st.reduce_sum(N, reduction_indices=1, keep_dims=True),
        i32([[3], [3]]),
    ),
    "sum of no axes": (lambda: st.reduce_sum(X, []), X),
    "sum wraps": (lambda: st.reduce_sum([2**31 - 1, 1]), i32(-(2**31))),
    "sum of halves": (lambda: st.reduce_sum(np.ones((3000, 2), "f2"), 0), np.float16([3000] * 2)),
    "mean": (lambda: st.reduce_mean(CUBE, [0, -1]), CUBE.mean((0, 2))),
    "mean of integers": (lambda: st.reduce_mean([[-1, -2], [1, 2]], 1), i32([-1, 1])),
    "mean of nothing": (lambda: st.reduce_mean([]), f32(np.nan)),
    "max": (lambda: st.reduce_max(N, 1, keepdims=True), i32([[7], [5]])),
    "max of nothing": (lambda: st.reduce_max([]), f32(-np.inf)),
    "max keeps nan": (lambda: st.reduce_max(ODD), f32(np.nan)),
    "min": (lambda: st.reduce_min(X, 0), f32([-4, -2, 0.5])),
    "all": (lambda: st.reduce_all(X > -3, 1), np.array([True, False])),
    "any": (lambda: st.reduce_any(X > 4, 1), np.array([False, True])),
    "argmax": (lambda: st.argmax(X), i64([0, 1, 0])),
    "argmin": (lambda: st.argmin(X, 1, output_type=st.int32), i32([1, 0])),
    "shape": (lambda: st.shape(CUBE), i32([2, 3, 4])),
    "shape of a scalar": (lambda: st.shape(1.0), i32([])),
    "size": (lambda: st.size(CUBE), i32(24)),
    "zeros": (lambda: st.zeros([2, 0]), np.zeros((2, 0), f32)),
    "ones": (lambda: st.ones(2, st.int64), i64([1, 1])),
    "fill": (lambda: st.fill([1, 2], 7), i32([[7, 7]])),
    "zeros_like": (lambda: st.zeros_like(N), 0 * N),
    "ones_like": (lambda: st.ones_like(N, st.float32), np.ones((2, 3), f32)),
    "filled constant": (lambda: T(0.5, shape=[2]), f32([0.5, 0.5])),
    "laid out constant": (lambda: T([1, 2], st.int64, [2, 1]), i64([[1], [2]])),
    "one_hot": (lambda: st.one_hot([2, -1, 3], 3), f32([[0, 0, 1], [0, 0, 0], [0, 0, 0]])),
    "one_hot, first axis": (lambda: st.one_hot([1], 2, 5, -5, axis=0), i32([[-5], [5]])),
    "reshape": (lambda: st.reshape(CUBE, [-1, 8]), CUBE.reshape(3, 8)),
    "transpose": (lambda: st.transpose(X), X.T),
    "permute": (lambda: st.transpose(CUBE, [2, 0, 1]), CUBE.transpose(2, 0, 1)),
    "expand_dims": (lambda: st.expand_dims(X, -1), X[..., None]),
    "squeeze": (lambda: st.squeeze(X[None, :, None]), X),
    "squeeze one axis": (lambda: st.squeeze(X[None, :, None], [2]), X[None]),
    "concat": (lambda: st.concat([X, T(P)], -1), np.hstack([X, P])),
    "stack": (lambda: st.stack([X, P], 1), np.stack([X, P], 1)),
    "a list of tensors": (lambda: st.convert_to_tensor([[T(1.5), 2]]), f32([[1.5, 2]])),
    "unstack": (lambda: st.unstack(X, axis=1)[2], X[:, 2]),
    "unstack to scalars": (lambda: st.unstack(Y)[1], f32(5)),
    "split": (lambda: st.split(CUBE, 2, axis=2)[1], CUBE[..., 2:]),
    "split by sizes": (lambda: st.split(X, [1, -1], axis=1)[1], X[:, 1:]),
    "gather": (lambda: st.gather(CUBE, [[2, 0]], axis=1), CUBE.take([[2, 0]], 1)),
    "gather one": (lambda: st.gather(CUBE, 1, axis=-1), CUBE[..., 1]),
    "slice": (lambda: T(CUBE)[1, ::-2, st.newaxis], CUBE[1, ::-2, None]),
    "slice past an ellipsis": (lambda: T(CUBE)[..., -1], CUBE[..., -1]),
    "relu": (lambda: st.nn.relu(ODD), f32([1, np.inf, 0, np.nan])),
    "softplus": (lambda: st.nn.softplus([0.0, 1000, -1000]), f32([np.log(2), 1000, 0])),
    "l2_loss": (lambda: st.nn.l2_loss(Y), f32(15)),
    "bias_add": (lambda: st.nn.bias_add(X, Y), X + Y),
    "softmax": (lambda: st.nn.softmax(X), SOFT),
    "softmax, first axis": (lambda: st.nn.softmax(X.T, axis=0), SOFT.T),
    "softmax far out": (lambda: st.nn.softmax([1000.0, 1000, -np.inf]), f32([0.5, 0.5, 0])),
    "softmax, all masked": (lambda: st.nn.softmax([-np.inf] * 2), f32([np.nan] * 2)),
    "log_softmax": (lambda: st.nn.log_softmax([1000.0, 0]), f32([0, -1000])),
    "cross entropy": (
        lambda: st.nn.softmax_cross_entropy_with_logits(labels=[[0, 0, 1], [1, 0, 0]], logits=X),
        -np.log(SOFT[[0, 1], [2, 0]]),
    ),
    "cross entropy, masked": (
        lambda: st.nn.softmax_cross_entropy_with_logits(labels=[1, 0, 0], logits=[0, 0, -np.inf]),
        f32(np.log(2)),
    ),
    "sparse cross entropy": (
        lambda: st.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=X),
        -np.log(SOFT[[0, 1], [2, 0]]),
    ),
    "sigmoid cross entropy": (
        lambda: st.nn.sigmoid_cross_entropy_with_logits(labels=[1, 0, 1], logits=[0.0, 300, -300]),
        f32([np.log(2), 300, 300]),
    ),
}

# The sizes of these are known only when they run.
RUN_TIME_CASES = {
    "range": (lambda: st.range(3), i32([0, 1, 2])),
    "range down": (lambda: st.range(T(5), 0, -2), i32([5, 3, 1])),
    "range of floats": (lambda: st.range(0, 1, 0.25), f32([0, 0.25, 0.5, 0.75])),
    "range cast": (lambda: st.range(T(2), dtype=st.float64), np.array([0.0, 1.0])),
    "indices where": (lambda: st.where(X > 2), i64([[0, 2], [1, 1]])),
    "reshape by a tensor": (lambda: st.reshape(X, st.shape(X.T)), X.reshape(3, 2)),
    "reshape by one size": (lambda: st.reshape(CUBE, [st.shape(X)[1], -1]), CUBE.reshape(3, 8)),
    "zeros by a tensor": (lambda: st.zeros(st.shape(X)), 0 * P),
    "axis by a tensor": (lambda: st.reduce_sum(X, T([0])), X.sum(0)),
    "slice by tensors": (lambda: T(CUBE)[T(1), : st.Variable(2), T(-1)], CUBE[1, :2, -1]),
    "split by a tensor": (lambda: st.split(Y, T([2, 1]))[0], Y[:2]),
}


@pytest.mark.parametrize("case", CASES | RUN_TIME_CASES)
def test_an_op_computes_what_it_declares(sess, case):
    make, expected = (CASES | RUN_TIME_CASES)[case]
    tensor = make()
    st.global_variables_initializer().run()
    with st.NodeStepper(sess, tensor) as stepper:
        stepper.cont()
        stored = stepper.peek(tensor)
    assert stored.dtype == tensor.dtype == expected.dtype
    assert stored.shape == expected.shape
    assert stored.flags.c_contiguous
    np.testing.assert_allclose(stored, expected, rtol=2e-6)
    if case in CASES:
        assert tensor.shape == expected.shape


FAILURES = {
    "could not be broadcast": lambda: T(X) + [1, 2],  # noqa: RUF005
    "inner sizes 3 and 2 differ": lambda: st.matmul(X, X),
    "rank 2 or more": lambda: st.matmul(X, Y),
    "integer division by zero": lambda: T(1) // T(N),
    "division by zero": lambda: T(1) % 0,
    "mean of no integers": lambda: st.reduce_mean(i32([])),
    "negative integer powers": lambda: T(2) ** -1,
    r"indices\[1\] = 2 is not in \[0, 2\)": lambda: st.gather(X, [0, 2]),
    r"indices = -1 is not in \[0, 2\)": lambda: st.gather(X, -1),
    r"indices\[0\] = 3": lambda: st.nn.sparse_softmax_cross_entropy_with_logits(
        labels=[3, 0], logits=X
    ),
    r"labels \(3,\) differ": lambda: st.nn.softmax_cross_entropy_with_logits(labels=Y, logits=X),
    "same shape": lambda: st.add_n([X, Y]),
    "cannot reshape": lambda: st.reshape(X, [4, -1]),
    "below -1": lambda: st.reshape(X, [-2]),
    "axis 2 is out of bounds": lambda: st.reduce_sum(X, 2),
    "axis 0 is out of bounds": lambda: st.reduce_sum(1.0, 0),
    "index 2 is out of bounds": lambda: T(X)[2],
    "must be a scalar; gather": lambda: T(X)[T([0, 1])],
    "2 equal parts": lambda: st.split(Y, 2)[0],
    "split into sizes": lambda: st.split(Y, [1, 1])[0],
    "do not lead from 3 to 1": lambda: st.range(3, 1),
    "steps of 0": lambda: st.range(0, 1, 0),
    "value must be a scalar": lambda: st.fill([3], Y),
    "dropout rate": lambda: st.nn.dropout(X, rate=T(1.0)),
}


@pytest.mark.parametrize("message", FAILURES)
def test_bad_values_fail_when_run_and_not_when_built(message):
    tensor = FAILURES[message]()
    with pytest.raises(st.errors.InvalidArgumentError, match=message):
        tensor.eval()


def test_static_shapes_keep_what_is_known_of_a_batch():
    x = st.placeholder(st.float32, [None, 3])
    assert st.nn.dropout(x @ X.T + 1, rate=0.5).get_shape().as_list() == [None, 2]
    assert st.concat([x, X], 0).shape == (None, 3)
    assert st.concat([x, X], 1).shape == (2, 6)
    assert st.reshape(x, [st.shape(x)[0], -1, 1]).shape == (None, None, 1)
    assert st.reduce_sum(st.placeholder(st.float32)).shape == ()
    assert (x + [1, 2]).shape is None  # noqa: RUF005


def test_strings_are_bytes():
    words = T(["ab", "é\0"])
    assert words.dtype == st.string
    assert (words + "!").eval().tolist() == [b"ab!", b"\xc3\xa9\0!"]
    assert (words[1] + words[0]).eval() == b"\xc3\xa9\0ab"
    assert st.equal(words, "ab").eval().tolist() == [True, False]
    assert st.zeros_like(words).eval().tolist() == [b"", b""]
