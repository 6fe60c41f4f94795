import numpy as np
import pytest

import stepper as st
from stepper.errors import InvalidArgumentError, StepperError


def lists(value):
    return [part.tolist() for part in value]


def test_sparse_sums_are_sorted_and_sparse(sess):
    a = st.sparse_placeholder(st.float32, [2, 3])
    total = st.sparse_add(a, st.SparseTensor([[0, 2], [1, 1]], [10.0, -2.0], [2, 3]))
    feed = {a: ([[1, 1], [0, 0]], [2, 1])}
    expected = [[[0, 0], [0, 2], [1, 1]], [1, 10, 0], [2, 3]]
    value = total.eval(feed)
    assert isinstance(value, st.SparseTensorValue)
    assert lists(value) == expected
    assert lists(sess.run([total.indices, total.values, total.dense_shape], feed)) == expected


def test_a_threshold_drops_only_sums():
    a = st.SparseTensor([[0], [1]], [0.125, 1.0], [2])
    b = st.SparseTensorValue([[1]], np.float32([-0.875]), [2])
    assert lists(st.sparse_add(a, b, threshold=0.5).eval()) == [[[0]], [0.125], [2]]


def test_sparse_with_dense_is_dense():
    a = st.SparseTensor([[0, 1]], [5], [1, 2])
    assert st.sparse_add([[1, 1]], a).eval().tolist() == [[1, 6]]
    assert st.sparse_tensor_to_dense(a, -1).eval().tolist() == [[-1, 5]]


def test_an_empty_sparse_tensor():
    empty = st.SparseTensor([], [], [2, 2])
    assert st.sparse_add(empty, empty).eval().indices.shape == (0, 2)


def test_sparse_tensors_pass_through_dependencies():
    a = st.with_dependencies([st.no_op()], st.SparseTensor([[1]], ["x"], [2]))
    assert a.shape == (2,)
    assert a.values.eval().tolist() == [b"x"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.SparseTensor([[2]], [1], [2]), "outside the shape"),
        (lambda: st.SparseTensor([[0]], [1, 2], [2]), "a row for each"),
        (lambda: st.sparse_add(st.SparseTensor([[0]], [1], [2]), [1, 2, 3]), "differ"),
    ],
)
def test_bad_sparse_values(make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make().eval()


def test_dense_ops_refuse_other_forms():
    with pytest.raises(StepperError, match="is sparse"):
        st.sparse_placeholder(st.float32) + 1
    with pytest.raises(StepperError, match="is ragged"):
        st.square(st.ragged.constant([[1], []]))


@pytest.mark.parametrize("rows", [[[1, 2], [], [3]], [[[1.5], []], [], [[2.5, 3.5]]], [[], []]])
def test_a_ragged_constant_keeps_its_rows(rows):
    assert st.ragged.constant(rows).eval().to_list() == rows


def test_inner_axes_can_be_uniform():
    tensor = st.ragged.constant([[[1, 2]], [[3, 4], [5, 6]]], ragged_rank=1)
    assert (tensor.shape, tensor.dtype) == ((2, None, 2), st.int32)
    assert tensor.eval().row_splits.tolist() == [0, 1, 3]


def test_ragged_values_must_be_equally_deep():
    with pytest.raises(StepperError, match="equally deep"):
        st.ragged.constant([1, [2]])
