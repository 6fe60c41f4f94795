"""Stepping a real v1 session. Expected values come from the contract or TensorFlow's own run."""

import json
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from stepper.errors import FailedPreconditionError, InvalidArgumentError, StepperError
from tests.support import assert_strictly_close

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1

CASES = (Path(__file__).parents[1] / "cases" / "stepping.jsonl").read_text().splitlines()
both_kinds = pytest.mark.parametrize("resource", [True, False], ids=["resource", "reference"])


@pytest.fixture
def sess():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def initialize(sess):
    sess.run([v1.global_variables_initializer(), v1.tables_initializer()])


def reference_graph(sess, resource):
    a = v1.Variable(10.0, name="a", use_resource=resource)
    b = v1.Variable(20.0, name="b", use_resource=resource)
    c = tf.add(a, b, name="c")
    d = tf.subtract(a, c, name="d")
    e = tf.multiply(c, d, name="e")
    ph = v1.placeholder(tf.float32, (2, 2), name="ph")
    f = tf.multiply(e, ph, name="f")
    opt = v1.train.GradientDescentOptimizer(0.1).minimize(e, name="opt")
    initialize(sess)
    sess.graph.finalize()
    return [a, b], [f, opt], {ph: [[1, 0], [0, 2]]}


def assert_same_as_own_run(sess, fetches, feeds=None, calls=2):
    """Stepped calls give the results and leave the variables that the session's own calls do."""
    with v1.Session() as twin:
        variables = v1.global_variables()
        initialize(sess)
        initialize(twin)
        stepped = st.load(sess)
        for _ in range(calls):
            with st.NodeStepper(stepped, fetches, feeds) as s:
                while not s.at_end:
                    s.step()
                found = s.finalize(), sess.run(variables)
            expected = twin.run(fetches, feeds), twin.run(variables)
            for ours, theirs in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
                if theirs is None:
                    assert ours is None
                else:
                    assert_strictly_close(ours, theirs, rtol=1e-5, atol=1e-7)


@both_kinds
def test_reference_graph(sess, resource):
    variables, fetches, feeds = reference_graph(sess, resource)
    before = sess.graph.as_graph_def()
    with st.NodeStepper(sess, fetches, feeds) as s:
        assert (s.cont("c"), s.cont("d"), s.cont("e")) == (30, -20, -600)
        s.override_tensor("d:0", 20)
        assert s.cont("e") == 600
        s.remove_override("d:0")
        s.cont(f"opt/update_b/{'Resource' if resource else ''}ApplyGradientDescent")
        assert s.dirty_variables() == {"b:0"}
        assert sess.run(variables) == [10, 25]
        s.cont()
        assert [s.get_tensor_value(variable) for variable in variables] == [12, 25]
    assert sess.run(variables) == [10, 20]
    with st.NodeStepper(sess, fetches, feeds) as s:
        s.override_tensor("d", 20)
        s.cont()
        f, opt = s.finalize()
    assert (f.tolist(), opt) == ([[-600, 0], [0, -1200]], None)
    assert sess.run(variables) == [12, 25]
    assert sess.graph.as_graph_def() == before


def test_closure_and_feed_types_of_reference_variables(sess):
    reference_graph(sess, resource=False)
    with st.NodeStepper(sess, "e:0") as s:
        assert s.sorted_nodes() == ["a", "a/read", "b", "b/read", "c", "d", "e"]
        s.cont("c")
        s.cont("d")
        assert s.last_feed_types() == {"c:0": "handle", "a/read:0": "dumped_intermediate"}


@both_kinds
def test_injecting_a_variable_changes_reads_and_updates_the_stored_value(sess, resource):
    variables, fetches, feeds = reference_graph(sess, resource)
    with st.NodeStepper(sess, fetches, feeds) as s:
        assert s.cont("c") == 30
        s.override_tensor("b", 0)
        assert s.cont("c") == 10
        with pytest.raises(StepperError, match="shape"):
            s.override_tensor("b", [1, 2])
        s.finalize(keep_overrides=True)
    # e = -(a + b) b, so at b = 0 its slopes are 0 and -a.
    assert sess.run(variables) == [10, 21]


@both_kinds
@pytest.mark.parametrize("line", CASES, ids=range(len(CASES)))
def test_recorded_cases(sess, line, resource):
    case, built, feeds = json.loads(line), {}, {}
    for node in case["nodes"]:
        name, op = node["name"], node["op"]
        if op == "placeholder":
            built[name] = v1.placeholder(tf.float32, (2, 2), name=name)
            feeds[built[name]] = node["value"]
        elif op == "Variable":
            built[name] = v1.Variable(node["value"], name=name, use_resource=resource)
        elif op == "constant":
            built[name] = tf.constant(node["value"], name=name)
        else:
            built[name] = getattr(tf, op)(*map(built.get, node["inputs"]), name=name)
    initialize(sess)
    with st.NodeStepper(sess, case["fetches"], feeds) as s:
        if not resource:
            assert sorted(s.sorted_nodes()) == case["closure"]
        for action in case["actions"]:
            value = [action["value"]] if "value" in action else []
            given = getattr(s, action["do"])(action["name"], *value)
            if "gives" in action:
                np.testing.assert_allclose(given, action["gives"], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(s.finalize(), case["finalize"], rtol=1e-5, atol=1e-6)


@both_kinds
@pytest.mark.parametrize("optimizer", ["AdamOptimizer", "AdagradOptimizer"])
def test_training_with_an_embedding_and_a_moving_average(sess, optimizer, resource):
    numbers = np.random.default_rng(0)
    table = v1.Variable(numbers.normal(size=(5, 3)), use_resource=resource)
    weights = v1.Variable(numbers.normal(size=(3, 2)), use_resource=resource)
    loss = tf.reduce_sum(tf.tanh(tf.gather(table, [1, 3, 1]) @ weights))
    step = getattr(v1.train, optimizer)(0.1).minimize(loss)
    average = v1.Variable(np.zeros((3, 2)), use_resource=resource)
    with tf.control_dependencies([step]):
        follow = v1.assign_sub(average, (average - weights) / 2)
    assert_same_as_own_run(sess, [loss, follow])


@both_kinds
def test_reads_after_updates(sess, resource):
    a = v1.Variable([1.0, 2.0], use_resource=resource)
    early = a * 3
    with tf.control_dependencies([early]):
        first = v1.assign_add(a, [1.0, 1.0])
    with tf.control_dependencies([first]):
        middle = a * 5
    with tf.control_dependencies([middle]):
        second = v1.scatter_update(a, [0], [7.0])
    with tf.control_dependencies([second]):
        late = [a * 7, a.read_value()]
    assert_same_as_own_run(sess, [early, middle, late])
    if not resource:
        with pytest.raises(StepperError, match="Feed the variable"):
            st.NodeStepper(sess, middle, {a.value(): [0, 0]})


@both_kinds
def test_an_initializer_stands_only_when_finalized(sess, resource, capfd):
    zero = tf.constant([0.0, 0.5])
    a, b = (v1.Variable(zero, name=name, use_resource=resource) for name in "ab")
    initializer, ready = v1.global_variables_initializer(), v1.is_variable_initialized(a)
    with st.NodeStepper(sess, [ready, a + 1]) as s:
        assert not s.cont(ready)
        with pytest.raises(FailedPreconditionError, match="uninitialized value a"):
            s.cont()
    with st.NodeStepper(sess, initializer) as s:
        s.cont()
        assert s.get_tensor_value(a).tolist() == [0, 0.5]
    assert not sess.run(ready)
    assert "FAILED_PRECONDITION" not in capfd.readouterr().err
    with st.NodeStepper(sess, initializer) as s:
        s.finalize()
    st.load(sess).run([v1.assign_add(a, [1, 1]), v1.assign_add(b, [2, 2])])
    assert np.array(sess.run([a, b])).tolist() == [[1, 1.5], [2, 2.5]]


@both_kinds
def test_native_calls_in_between_alter_no_stored_value(sess, resource):
    a = v1.Variable(np.zeros(4096, np.float32), name="a", use_resource=resource)
    add = v1.assign_add(a, np.ones(4096, np.float32), name="add")
    scatter = v1.scatter_add(a, [0], [1.0])
    initialize(sess)
    stepped = st.load(sess)
    sess.run(add)
    s = st.NodeStepper(stepped, [add, a * 2])
    s.cont()
    sess.run(scatter)
    sess.run(add)
    assert (s.get_tensor_value(a) == 2).all()
    with pytest.raises(ValueError, match="Both updates stand"):
        s.close()
    assert (s.run.root.journal.start[s.run.closure.states[0]] == 1).all()
    assert sess.run(a)[:2].tolist() == [4, 3]


def test_a_variable_that_changes_shape_is_restored(sess):
    a = v1.Variable([1.0], validate_shape=False, use_resource=False)
    grow = v1.assign(a, tf.concat([a, [2.0]], 0), validate_shape=False)
    initialize(sess)
    with st.NodeStepper(sess, grow) as s:
        assert s.cont().tolist() == sess.run(a).tolist() == [1, 2]
    assert sess.run(a).tolist() == [1]


def test_two_handles_of_one_variable_and_a_forwarded_handle(sess):
    a = v1.Variable(1.0, name="a")
    twin = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(), shared_name="a")
    add = tf.raw_ops.AssignAddVariableOp(resource=twin, value=2.0)
    with tf.control_dependencies([add]):
        read = tf.raw_ops.ReadVariableOp(resource=tf.identity(a.handle), dtype=tf.float32)
    assert_same_as_own_run(sess, read)


def test_the_graph_may_grow_and_its_loops_be_rewritten(sess):
    x = v1.placeholder(tf.float32, ())
    _, y = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x), [0, 1.0])
    stepped = st.load(sess)
    assert stepped.run(y, {x: 2}) == 8
    fetches = [y, *tf.gradients(y, x)]
    assert stepped.run(fetches, {x: 2}) == sess.run(fetches, {x: 2}) == [8, 12]


def test_composite_fetches_and_feeds(sess):
    sparse = v1.sparse_placeholder(tf.float32)
    ragged = tf.ragged.constant([[[1], []], [[2, 3]]]) * 2
    table = tf.ones((3, 2))
    (slices,) = tf.gradients(tf.gather(table, [2]) * 4, table)
    words, count = v1.placeholder(tf.string), v1.placeholder(tf.int32)
    fetches = [sparse * 2.0, ragged, slices, tf.strings.upper(words), count + 1]
    feeds = {sparse: ([[0, 1]], [1.5], [2, 2]), (words, count): ("é x", 1.5)}
    ours, theirs = st.load(sess).run(fetches, feeds), sess.run(fetches, feeds)
    assert isinstance(ours[0], v1.SparseTensorValue)
    assert ours[1].to_list() == theirs[1].to_list()
    np.testing.assert_equal([ours[0], *ours[2:]], [theirs[0], *theirs[2:]])


def test_dtypes_that_numpy_lacks(sess):
    half = tf.cast([1.001, 3.0], tf.bfloat16) * 3
    quantized = tf.raw_ops.QuantizeV2(input=[1.0, 2.0], min_range=0.0, max_range=3.0, T=tf.qint8)
    fetches = [half, tf.quantization.dequantize(*quantized), tf.complex(1.0, 2.0) ** 2]
    for ours, theirs in zip(st.load(sess).run(fetches), sess.run(fetches), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_failure_is_a_stop_with_a_clean_reason(sess):
    x = v1.placeholder(tf.float32, name="x")
    product = x * [1, 2]
    with st.NodeStepper(sess, product, {x: np.ones((2, 3))}) as s:
        with pytest.raises(InvalidArgumentError) as caught:
            s.cont()
        assert caught.value.reason == "Incompatible shapes: [2,3] vs. [2]"
        assert caught.value.op.source.code == "product = x * [1, 2]"
        assert isinstance(caught.value.__cause__.__cause__, tf.errors.InvalidArgumentError)
        s.override_tensor(x, np.eye(2))
        assert s.cont().tolist() == [[1, 0], [0, 2]]


def test_wrong_fetches(sess):
    tf.constant(1, name="first")
    with pytest.raises(StepperError, match=r"frist is not in the graph\.\nDid you mean first"):
        st.NodeStepper(sess, "frist")
    with tf.Graph().as_default():
        stranger = tf.constant(1)
    with pytest.raises(StepperError, match="of this session's graph"):
        st.NodeStepper(sess, stranger)


def test_labels(sess):
    x = tf.constant([[4.0]])
    with tf.name_scope("block"):
        y = tf.matmul(tf.sqrt(x, name="root"), x, transpose_b=True, name="y") / x
    stepped = st.load(sess)
    stepped.run(tf.gradients(y, x))
    nodes = stepped.graph.nodes
    assert nodes["block/y"].attrs["transpose_b"] is True
    assert (nodes["block/y"].attrs["T"], nodes["block/y"].module) == ("float32", "block")
    assert nodes["block/truediv"].op_kind == "div"
    assert nodes["gradients/block/root_grad/SqrtGrad"].forward is nodes["block/root"]
    assert nodes["gradients/block/y_grad/MatMul"].forward is nodes["block/y"]


def test_a_long_chain_needs_no_deep_stack(sess):
    x = tf.constant(1.0)
    for _ in range(1500):
        x = tf.raw_ops.Neg(x=x)
    assert st.load(sess).run(x) == 1


class TestBodies:
    def test_loops_branches_and_calls_with_variables(self, sess):
        a, b = v1.Variable(1.0), v1.Variable(5.0)

        @tf.function
        def bump(variable):
            variable.assign_add(2.0)
            return variable * 1.0

        def body(i, total):
            return i + 1, total + tf.cond(i % 2 > 0, lambda: bump(a), lambda: bump(b))

        # One pass at a time, or TensorFlow's own updates race.
        loop = tf.while_loop(lambda i, _: i < 3, body, [0, 0.0], parallel_iterations=1)
        assert_same_as_own_run(sess, loop)

    def test_an_update_that_nothing_waits_for(self, sess):
        from tensorflow.python.framework.function import Defun

        in_branch, in_defun = v1.Variable(0.0), v1.Variable(0.0)

        def bump(variable):
            variable.assign_add(1.0)
            return tf.constant(1.0)

        branch = tf.cond(
            v1.placeholder_with_default(True, ()), lambda: bump(in_branch), lambda: 2.0
        )
        assert_same_as_own_run(sess, [branch, Defun(func_name="bump")(lambda: bump(in_defun))()])

    @pytest.mark.parametrize("kind", ["branch", "loop"])
    def test_an_update_that_tensorflow_would_prune_is_refused(self, sess, kind):
        a, flag = v1.Variable(0.0), v1.placeholder_with_default(True, ())
        if kind == "branch":
            free, bumped = tf.cond(flag, lambda: (1, a.assign_add(1.0) + 0), lambda: (2, 2.0))
        else:
            free, bumped = tf.while_loop(
                lambda i, _: i < 1, lambda i, x: (i + 1, x + a.assign_add(1.0)), [0, 0.0]
            )
        initialize(sess)
        sess.run(free)
        assert sess.run(a) == 0
        with pytest.raises(StepperError, match=r"would skip .*AssignAddVariableOp"):
            st.NodeStepper(sess, free)
        assert_same_as_own_run(sess, bumped)

    def test_a_reference_variable_in_a_branch(self, sess):
        a, flag = v1.Variable(1.0, use_resource=False), v1.placeholder_with_default(True, ())
        assert_same_as_own_run(sess, tf.cond(flag, lambda: a * 2, lambda: a * 3))
        with tf.control_dependencies([v1.assign_add(a, 1.0)]):
            late = tf.cond(flag, lambda: a * 2, lambda: a * 3)
            read = a.read_value()
        with pytest.raises(StepperError, match=r"read_value\(\)"):
            st.NodeStepper(sess, late)
        assert_same_as_own_run(sess, tf.cond(flag, lambda: read * 2, lambda: read * 3))

    def test_switch_and_merge_are_refused(self, sess):
        from tensorflow.python.ops import control_flow_util

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
            (count,) = tf.while_loop(lambda i: i < 3, lambda i: [i + 1], [0])
        with pytest.raises(StepperError, match=r"Switch and Merge.*enable_control_flow_v2"):
            st.NodeStepper(sess, count * 2)
        assert st.load(sess).run(count * 2, {count: 4}) == 8


class TestEffects:
    def test_an_iterator_gives_one_element_a_run(self, sess):
        limit = v1.placeholder(tf.int64, ())
        dataset = tf.data.Dataset.range(limit).map(lambda x: x * 10)
        iterator = v1.data.make_initializable_iterator(dataset)
        element = iterator.get_next() + 1
        stepped = st.load(sess)
        stepped.run(iterator.initializer, {limit: 3})
        assert sess.run(element) == 1
        with st.NodeStepper(stepped, element, memory_limit=0) as s:
            assert s.cont() == 11
            s.restart()
            assert s.finalize() == 11
        assert sess.run(element) == 21
        with pytest.raises(st.errors.OpError, match="End of sequence") as caught:
            stepped.run(element)
        assert isinstance(caught.value.__cause__.__cause__, tf.errors.OutOfRangeError)

    def test_a_queue_is_touched_once_whatever_is_injected(self, sess):
        queue, x = tf.queue.FIFOQueue(9, tf.float32, ()), v1.placeholder(tf.float32, ())
        with tf.control_dependencies([tf.debugging.assert_positive(x + 1)]):
            put = queue.enqueue(x * 2)
        with st.NodeStepper(sess, put, {x: 1}) as s:
            s.cont()
            s.override_tensor(x, 5)
            s.cont()
        assert (sess.run(queue.size()), sess.run(queue.dequeue())) == (1, 2)

    def test_a_lookup_follows_an_injection(self, sess):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        key = v1.placeholder(tf.string, ())
        found = tf.lookup.StaticHashTable(entries, -1).lookup(key)
        initialize(sess)
        with st.NodeStepper(sess, found, {key: "a"}) as s:
            assert s.cont() == 1
            s.override_tensor(key, "b")
            assert s.cont() == 2

    def test_an_effect_that_would_repeat_an_update_is_refused(self, sess):
        queue, a = tf.queue.FIFOQueue(9, tf.float32, ()), v1.Variable(0.0)
        item = tf.constant(1.0)
        with tf.control_dependencies([a.assign_add(1.0, name="bump", read_value=False)]):
            put = queue.enqueue(item)
        with pytest.raises(StepperError, match='would run "bump" again'):
            st.NodeStepper(sess, put)

    def test_a_queue_inside_a_loop_is_refused(self, sess):
        queue = tf.queue.FIFOQueue(9, tf.int32, ())
        loop = tf.while_loop(lambda i: i < 3, lambda i: [i + queue.dequeue()], [0])
        with pytest.raises(StepperError, match="Move the op outside"):
            st.NodeStepper(sess, loop)

    def test_a_seeded_stream_goes_on_through_native_calls(self, sess):
        noise = tf.random.normal([3], seed=7) + tf.random.normal([3], seed=7)
        stepped = st.load(sess)
        ours = [sess.run(noise), stepped.run(noise), sess.run(noise), stepped.run(noise)]
        with v1.Session() as twin:
            np.testing.assert_array_equal(ours, [twin.run(noise) for _ in ours])

    def test_a_seeded_op_that_waits_for_an_update(self, sess):
        shape = tf.constant([3])
        with tf.control_dependencies([v1.Variable(0.0).assign_add(1.0)]):
            noise = tf.random.uniform(shape, seed=7)
        assert_same_as_own_run(sess, noise)

    def test_python_is_called_once_and_cannot_alter_a_stored_value(self, sess):
        calls = []

        def spoil(array):
            calls.append(array.sum())
            array += 1
            return array

        x = tf.ones(4096) * 2
        with st.NodeStepper(sess, v1.py_func(spoil, [x], tf.float32)) as s:
            s.cont()
            s.back()
            assert (s.cont() == 3).all()
            assert (s.get_tensor_value(x) == 2).all()
        assert calls == [8192]

    def test_python_cannot_alter_what_it_gave(self, sess):
        # TensorFlow borrows the memory of an array that is aligned as its own are.
        buffer = sess.run(tf.zeros(4096))
        with st.NodeStepper(sess, v1.py_func(lambda: buffer, [], tf.float32)) as s:
            s.cont()
            buffer += 1
            assert not s.cont().any()

    def test_saving_and_restoring(self, sess, tmp_path):
        a = v1.Variable(3.0)
        saver, path = v1.train.Saver().saver_def, str(tmp_path / "model")
        initialize(sess)
        stepped = st.load(sess)
        stepped.run(saver.save_tensor_name, {saver.filename_tensor_name: path})
        sess.run(a.assign(0.0))
        stepped.run(saver.restore_op_name, {saver.filename_tensor_name: path})
        assert sess.run(a) == 3
