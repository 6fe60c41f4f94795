import numpy as np
import pytest

import stepper as st
from stepper.errors import FailedPreconditionError, InvalidArgumentError


def test_updates_give_the_new_value(sess):
    v = st.Variable([1, 2])
    v.initializer.run()
    assert v.assign_add([10, 10]).eval().tolist() == [11, 12]
    assert v.assign_sub([1, 1]).eval().tolist() == [10, 11]
    assert st.assign(v, v * 2).eval().tolist() == [20, 22]
    assert sess.run(v).tolist() == [20, 22]


@pytest.mark.parametrize("use", [lambda v: v + 1, lambda v: v.assign_add(1), lambda v: v])
def test_an_uninitialized_variable_is_named(use):
    with pytest.raises(FailedPreconditionError, match="uninitialized value weights"):
        use(st.Variable(1, name="weights")).eval()


@pytest.mark.parametrize("update", [st.assign, st.assign_add, st.assign_sub])
def test_an_update_must_have_the_variables_shape(update):
    v = st.Variable([1, 2])
    v.initializer.run()
    with pytest.raises(InvalidArgumentError, match=r"\(2,\)"):
        update(v, 1).eval()
    assert v.eval().tolist() == [1, 2]


def test_a_shape_can_be_left_open():
    rows, fixed = st.Variable([[1]], shape=[None, 1]), st.Variable(1)
    assert rows.assign([[1], [2]]).eval().shape == (2, 1)
    assert st.assign(fixed, [1, 2], validate_shape=False).eval().shape == (2,)


def test_a_read_sees_an_update_only_if_it_waits_for_it(sess):
    v = st.Variable(1, name="v")
    bump = v.assign_add(1)
    before = v * 10
    with st.control_dependencies([bump]):
        after, by_name = v * 10, sess.graph.get_tensor_by_name("v:0") * 10
        with st.control_dependencies(None):
            freed = v * 10
    v.initializer.run()
    fetches = [before, after, by_name, freed, st.with_dependencies([bump], v)]
    assert sess.run(fetches) == [10, 20, 20, 10, 2]


def test_a_variable_waits_for_nothing_around_it():
    with st.control_dependencies([st.placeholder(st.int32)]):
        v = st.Variable(1)
    v.initializer.run()
    assert (v + 1).eval() == 2


def test_group_runs_all_of_its_nodes(sess):
    a, b = st.Variable(0), st.Variable(0, trainable=False)
    st.global_variables_initializer().run()
    st.group(a.assign_add(1), [b.assign_add(2).op]).run()
    assert sess.run(st.global_variables()) == [1, 2]
    assert st.trainable_variables() == [a]


def test_variables_start_from_the_new_values_of_those_they_are_made_from(sess):
    a = st.Variable(st.random_normal([2], seed=0))
    b = st.Variable(a * 2)
    c = st.Variable(b.initialized_value() - a)
    init = st.global_variables_initializer()
    seen = []
    for _ in range(2):
        init.run()
        first, second, third = sess.run([a, b, c])
        np.testing.assert_array_equal(second, first * 2)
        np.testing.assert_array_equal(third, first)
        seen.append(first.tolist())
    assert seen[0] != seen[1]


def test_initializing_one_variable_leaves_its_source_alone(sess):
    a = st.Variable(1)
    b = st.Variable(a.initialized_value() + 1)
    b.initializer.run()
    assert b.eval() == 2
    a.assign(10).eval()
    st.variables_initializer([b]).run()
    assert sess.run([a, b]) == [10, 11]
