"""Stepping `tf.function`s and Keras models, against TensorFlow's own calls."""

import numpy as np
import pytest

import stepper as st
from stepper.errors import InvalidArgumentError, StepperError
from stepper.graph import Role
from tests.support import assert_strictly_close

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def assert_close(ours, theirs):
    for mine, expected in zip(*map(tf.nest.flatten, (ours, theirs)), strict=True):
        assert_strictly_close(mine, np.asarray(expected), rtol=2e-5, atol=1e-6)


def assert_same_as_own_call(function, *args):
    assert_close(st.load(function, args).run(), function(*args))


def training_step():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])
    optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step, lambda: [v.numpy() for v in (*model.variables, *optimizer.variables)], model


def test_a_keras_training_step():
    batch = X, np.arange(6) % 3
    (step, state, model), (twin, twin_state, _) = training_step(), training_step()
    weights = model.get_weights()
    sess = st.load(step, batch)
    np.testing.assert_equal(model.get_weights(), weights)
    before = state()
    with st.NodeStepper(sess) as s:
        s.cont()
        kernel = model.layers[0].kernel
        assert f"{kernel.path}:0" in s.dirty_variables()
        assert (kernel.numpy() != weights[0]).any()
        np.testing.assert_array_equal(s.get_tensor_value(kernel), kernel.numpy())
    np.testing.assert_equal(state(), before)
    for _ in range(2):
        with st.NodeStepper(sess) as s:
            while not s.at_end:
                s.step()
            assert_close(s.finalize(), twin(*batch))
        assert_close(state(), twin_state())
    product = next(node for node in sess.graph.nodes.values() if node.op == "MatMul")
    assert "model(x, training=True)" in product.source.code
    assert any(node.forward is product for node in sess.graph.nodes.values())


def test_a_keras_model_opens_among_its_ops():
    keras.utils.set_random_seed(0)
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    model = keras.Model([left, right], keras.layers.Dense(2, name="head")(left * right))
    sess = st.load(model, [X, X + 1])
    assert [tensor.name for tensor in sess.graph.inputs] == ["left:0", "right:0"]
    assert {"head/kernel", "head/bias"} <= sess.graph.nodes.keys()
    assert "MatMul" in {node.op for node in sess.graph.nodes.values()}
    assert_close(sess.run(), model([X, X + 1]))
    assert_close(st.load(model).run(None, {"left": X[:2], "right": X[:2]}), model([X[:2], X[:2]]))


def test_a_recurrent_layer_and_its_gradient():
    keras.utils.set_random_seed(0)
    layer = keras.layers.LSTM(3)
    layer.build((2, 3, 4))

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.trainable_weights)

    assert_same_as_own_call(gradients, X.reshape(2, 3, 4))


@tf.function
def countdown(x):
    def body(i, total):
        return i + 1, total + tf.math.log(x - tf.cast(i, tf.float32), name="log")

    return tf.while_loop(lambda i, _: i < 3, body, [0, 0.0])[1]


def test_a_loop_is_a_frame():
    with st.NodeStepper(st.load(countdown, np.float32(4))) as s:
        passes = []

        def note(frame, node):
            if node.op in ("Less", "Log"):
                passes.append((node.op, frame.path[0].iteration))

        s.observers.append(note)
        s.cont()
        assert passes == [(op, number) for number in range(4) for op in ("Less", "Log")][:-1]
        s.restart()
        assert s.cont("while/log") == pytest.approx(np.log(4))
        assert "tf.math.log" in s.reached.node.source.code
        s.override_tensor("while/log", 100)
        assert s.cont() == [pytest.approx(100 + np.log(3 * 2))]


def test_check_names_a_log_of_zero_in_the_third_pass():
    assert st.check(st.load(countdown, np.float32(3))).ok
    report = st.check(st.load(countdown, np.float32(2)))
    assert (report.ok, report.kind, report.op) == (False, "inf", "Log")
    assert (report.node, report.tensor) == ("while/log", "while/log:0")
    assert report.frames == [{"node": "while", "iteration": 2}]
    assert "log of 0" in str(report)


def test_check_on_a_training_step_changes_no_variable():
    step, state, model = training_step()
    sess = st.load(step, (X, np.arange(6) % 3))
    before = state()
    assert st.check(sess).ok
    np.testing.assert_equal(state(), before)
    bias = model.layers[-1].bias
    bias.assign(np.full(3, np.nan))
    assert st.check(sess).node == bias.path


def test_check_names_the_forward_node_of_a_gradient():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            root = tf.sqrt(x, name="root")
        return tape.gradient(root, x)

    report = st.check(st.load(slope, np.float32(0)))
    assert report.op == "SqrtGrad"
    assert 'tf.sqrt(x, name="root")' in str(report)


def test_branches_and_their_gradients():
    w = tf.Variable(3.0)

    @tf.function
    def choose(index, x):
        with tf.GradientTape() as tape:
            y = tf.switch_case(index, [lambda: w * x, lambda: w**2, lambda: tf.sin(w)])
            y = tf.cond(x > 0, lambda: y * w, lambda: -y)
        return y, tape.gradient(y, w)

    for index, x in [(0, 2), (1, -2), (2, 2), (7, -2), (-1, 2)]:
        assert_same_as_own_call(choose, np.int32(index), np.float32(x))


def test_going_back_through_a_tensor_list_finds_it_unaltered():
    @tf.function
    def sums(x):
        rows = tf.TensorArray(tf.float32, 2, clear_after_read=False).unstack(x)
        return rows.write(0, rows.read(0) + rows.read(1)).stack()

    x = np.array([[1], [2]], np.float32)
    with st.NodeStepper(st.load(sums, x)) as s:
        assert_close(s.cont(), sums(x))
        order = s.run.closure.order
        first_read = next(node for node in order if node.op == "TensorListGetItem")
        assert not s.is_feedable(first_read.inputs[0])
        s.back(len(order) - order.index(first_read))
        assert_close(s.cont(), sums(x))


def test_updates_in_loops_and_calls_are_undone_and_reads_can_be_injected():
    class Counter(tf.Module):
        def __init__(self):
            self.total, self.stride = tf.Variable(0, name="total"), tf.Variable(2, name="stride")

        @tf.function
        def add(self, variable):
            variable.assign_add(self.stride)

        @tf.function
        def __call__(self, times):
            for _ in tf.range(times):
                self.add(self.total)
            before = self.total + 0
            self.add(self.stride)
            return before

    counter = Counter()
    with st.NodeStepper(st.load(counter.__call__, np.int32(3))) as s:
        assert s.cont() == [6]
        assert (counter.total.numpy(), counter.stride.numpy()) == (6, 4)
        s.override_tensor("stride", 10)
        assert s.cont() == [30]
    assert (counter.total.numpy(), counter.stride.numpy()) == (0, 2)


def test_a_variable_given_in_several_ways():
    a = tf.Variable(1.0)

    @tf.function
    def double(given):
        given.assign(given * 2)
        return given + 0

    handle = tf.identity(a.handle)

    @tf.function
    def thrice(given):
        doubled = double(given) + a
        with tf.control_dependencies([doubled]):
            return doubled + tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    assert st.load(thrice, (a,)).run() == [6]
    assert a.numpy() == 2


def test_variables_of_one_name_stay_apart():
    first, second = (tf.Variable(value, name="w") for value in (1.0, 2.0))
    with st.NodeStepper(st.load(tf.function(lambda: first.assign_add(second) * second))) as s:
        assert s.cont() == [6]
        assert (s.get_tensor_value(first), s.get_tensor_value(second)) == (3, 2)
        assert {s.locate(first)[1].name, s.locate(second)[1].name} == {"w:0", "w_1:0"}


def test_the_users_own_updates_alter_no_stored_value():
    a = tf.Variable(np.zeros(4096, np.float32), name="a")
    bump = tf.function(lambda: a.assign_add(tf.ones(4096)), jit_compile=True)
    s = st.NodeStepper(st.load(bump))
    s.cont()
    bump()
    a.scatter_add(tf.IndexedSlices([5.0], [0]))
    assert (s.get_tensor_value("a") == 1).all()
    with pytest.raises(ValueError, match="Both updates stand"):
        s.close()
    assert not s.run.root.journal.start[s.run.closure.states[0]].any()
    assert a.numpy()[:2].tolist() == [7, 2]


def test_a_generator_is_a_variable():
    generator, twin = (tf.random.Generator.from_seed(1) for _ in range(2))
    sess = st.load(tf.function(lambda: generator.normal([3])))
    with st.NodeStepper(sess) as s:
        s.cont()
    assert_close([sess.run(), generator.normal([3])], [twin.normal([3]), twin.normal([3])])


def test_seeded_ops_give_the_functions_own_numbers():
    noise = tf.function(lambda: [tf.random.uniform([2], seed=3) for _ in range(2)])
    sess = st.load(noise)
    assert_close([sess.run(), sess.run()], [noise(), noise()])


def test_an_iterator_is_advanced_once_and_a_print_fires_once(capfd):
    iterator = iter(tf.data.Dataset.range(9))

    @tf.function
    def take(iterator):
        total = tf.constant(0, tf.int64)
        for _ in tf.range(2):
            total += next(iterator)
        for extra in iter(tf.data.Dataset.range(3).map(lambda x: x * 10)):
            total += extra
        tf.print("total", total)
        return total

    with st.NodeStepper(st.load(take, (iterator,))) as s:
        assert s.cont() == [31]
        s.restart()
        assert s.finalize() == [31]
    assert next(iterator) == 2
    assert capfd.readouterr().err.count("total 31") == 1


def test_a_failed_assertion_can_be_repaired():
    @tf.function
    def checked(x):
        tf.debugging.Assert(x > 0, ["not positive"])
        return tf.debugging.check_numerics(x, "x")

    sess = st.load(checked, np.float32(-1))
    assert not any(node.role is Role.EFFECT for node in sess.graph.nodes.values())
    with st.NodeStepper(sess) as s:
        with pytest.raises(InvalidArgumentError) as caught:
            s.cont()
        assert caught.value.reason == "assertion failed: [not positive]"
        s.override_tensor("x", 2)
        assert s.cont() == [2]


def test_a_concrete_function_is_fed_by_name():
    scale = tf.constant([1.0, 2.0])
    function = tf.function(lambda Image, times=2: {"scaled": Image * scale * times})
    concrete = function.get_concrete_function(tf.TensorSpec((None, 2)))
    assert st.load(concrete).run("scaled", {"Image": [[1, 1]]}).tolist() == [[2, 4]]
    assert_close(st.load(concrete, X[:, :2]).run(), function(X[:, :2]))
    with pytest.raises(StepperError, match="Cannot call"):
        st.load(concrete, X)


def test_a_whole_run_changes_no_variable():
    a = tf.Variable(1.0)
    backend = st.load(tf.function(lambda x: a.assign_add(x) * 2), np.float32(3)).backend
    assert backend.run_whole(backend.example_feeds) == [8]
    assert a.numpy() == 1


def test_a_variable_that_cannot_be_followed_is_refused():
    total = tf.Variable(0, dtype=tf.int64)

    @tf.function
    def accumulate():
        for x in tf.data.Dataset.range(3):
            total.assign_add(x)

    with pytest.raises(StepperError, match=r"iter\(dataset\)"):
        st.NodeStepper(st.load(accumulate))


@pytest.mark.parametrize("dtype", [tf.string, tf.float32, tf.bool])
@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_empty_constants(dtype, shape):
    function = tf.function(lambda: tf.zeros(shape, dtype), autograph=False)
    (value,) = st.load(function).run()
    np.testing.assert_array_equal(value, function().numpy(), strict=True)


def test_a_gradient_in_a_loop_names_its_forward_node():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            step = lambda i, y: (i + 1, tf.sqrt(y, name="root") * y)  # noqa: E731
            _, y = tf.while_loop(lambda i, y: i < 2, step, (0, x))
        return tape.gradient(y, x)

    graph = st.load(tf.function(slope, autograph=False), tf.constant(4.0)).graph
    nodes = [node for body in graph.with_bodies()[1:] for node in body.nodes.values()]
    (gradient,) = (node for node in nodes if node.op == "SqrtGrad")
    assert gradient.forward in nodes and gradient.forward.name.endswith("root")


@pytest.mark.parametrize(("x", "node"), [(-6e4, None), (-12.0, None), (300.0, "Square")])
def test_an_overflow_is_judged_by_what_float64_gives(x, node):
    def activation(x):
        return x / (1 + tf.exp(-x)) if node is None else x * tf.math.rsqrt(tf.square(x))

    assert st.check(tf.function(activation), args=(np.float16([x]),)).node == node


@pytest.mark.parametrize(
    ("look_up", "indices"), [(lambda x, i: tf.gather(x, i, axis=1), [2, 3]), (tf.gather_nd, [0, 3])]
)
def test_an_index_is_held_against_its_own_axis(look_up, indices):
    function = tf.function(lambda x, i: look_up(x, i), autograph=False)
    report = st.check(function, args=(np.ones((1, 3), np.float32), np.int32(indices)))
    assert report.cause == "index 3 at i:0[1] is out of range: x:0 has the size 3 on axis 1"


def test_a_plain_function_and_a_bound_method_are_traced():
    class Scaler(tf.Module):
        def __init__(self):
            self.w = tf.Variable(2.0)

        def train_step(self, x):
            return self.w.assign(tf.math.log(x, name="log"))

    scaler = Scaler()
    assert st.check(scaler.train_step, tf.constant(-1.0)).node == "log" and scaler.w == 2
    assert st.load(lambda x, y: tf.add(x, y), (np.float32([1]),) * 2).run(None, {"y": [5]}) == [6]
    with pytest.raises(ValueError, match=r"(?s)Cannot call.*numpy"):
        st.check(lambda x: tf.sqrt(x.numpy()), tf.constant(1.0))
