import sys
from collections import namedtuple

import numpy as np
import pytest

import stepper as st
from tests.support import python

UPDATE_A, UPDATE_B = (f"opt/update_{name}/ApplyGradientDescent" for name in "ab")


def test_the_closure(g):
    s = st.NodeStepper(g.sess, [g.f], g.feed)
    assert s.sorted_nodes() == ["a", "a/read", "b", "b/read", "c", "d", "e", "ph", "f"]
    assert s.placeholders() == ["ph:0"]
    assert (s.is_placeholder("ph"), s.is_placeholder("c:0")) == (True, False)
    assert s.output_slots_in_closure("c") == [0]
    with pytest.raises(ValueError, match="opt is not in the transitive closure"):
        s.cont("opt")


def test_handles_intermediates_and_feed_types(g):
    s = st.NodeStepper(g.sess, g.f, g.feed)
    assert s.last_updated() is None
    assert s.cont("c") == 30
    assert s.last_feed_types() == {}
    assert s.cont(g.d) == -20
    assert s.last_feed_types() == {"c:0": "handle", "a/read:0": "dumped_intermediate"}
    assert (s.handle_names(), s.handle_node_names()) == (["c:0", "d:0"], {"c", "d"})
    assert s.intermediate_tensor_names() == ["a/read:0", "b/read:0"]
    s.override_tensor("d:0", 20)
    assert (s.handle_names(), s.override_names()) == (["c:0"], ["d:0"])
    assert s.cont("f").tolist() == [[600, 0], [0, 1200]]
    assert s.last_feed_types() == {"c:0": "handle", "d:0": "override", "ph:0": "client"}
    s.remove_override("d")
    with pytest.raises(ValueError, match='does not have access to the value of tensor "e:0"'):
        s.get_tensor_value("e")
    assert s.cont("e") == -600


def test_updates_are_tracked_and_restored(g):
    with st.NodeStepper(g.sess, g.opt) as s:
        assert s.cont(UPDATE_B) is None
        assert s.last_updated() == s.dirty_variables() == {"b:0"}
        assert s.handle_names() == []
        assert g.sess.run([g.a, g.b]) == [10, 25] == [*map(s.get_tensor_value, "ab")]
        s.cont(UPDATE_A, restore_variable_values=True)
        assert s.dirty_variables() == {"a:0"}
        assert g.sess.run([g.a, g.b]) == [12, 20]
    assert g.sess.run([g.a, g.b]) == [10, 20]


@pytest.mark.parametrize("leave", ["finalize", "restore_on_exit"])
def test_a_run_that_stands(g, leave):
    with st.NodeStepper(g.sess, g.opt, restore_on_exit=leave == "finalize") as s:
        s.cont(UPDATE_B)
        s.finalize() if leave == "finalize" else s.cont()
    assert g.sess.run([g.a, g.b]) == [12, 25]


def test_reading_updated_variables_again(g):
    with st.NodeStepper(g.sess, [g.e, g.opt]) as s:
        s.cont(UPDATE_A)
        assert s.cont("e") == -600
        assert s.cont("e", invalidate_from_updated_variables=True) == (12 + 20) * -20
        s.cont()
        # With a = 12, de/db is -(a + 2b) = -52.
        assert g.sess.run([g.a, g.b]) == pytest.approx([12, 25.2])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("d", "text", "not a number"),
        ("n", 1.5, "1.5 does not fit int32"),
        ("n", 2**40, "does not fit int32"),
        ("d", 1e300, "does not fit float32"),
        ("d", 1j, "complex"),
        ("d", None, "not a number"),
        ("d", [[1], [2, 3]], "not an array"),
        ("ph", np.zeros(3), r"shape \(3,\) does not fit"),
    ],
)
def test_a_value_that_does_not_fit_changes_nothing(g, name, value, reason):
    s = st.NodeStepper(g.sess, [g.f, st.constant(1, name="n")], g.feed)
    s.cont()
    with pytest.raises(ValueError, match=reason):
        s.override_tensor(name, value)
    assert s.at_end
    assert s.override_names() == []


def test_values_are_not_shared_with_the_user(g):
    fed, injected = np.float32([[1, 0], [0, 2]]), np.float32([[1, 1], [1, 1]])
    s = st.NodeStepper(g.sess, g.f, {g.ph: fed})
    fed[:] = 7
    s.cont("f")[:] = 7
    s.get_tensor_value("f")[:] = 7
    assert s.get_tensor_value("f").tolist() == [[-600, 0], [0, -1200]]
    s.override_tensor("ph", injected)
    injected[:] = 7
    assert s.cont().tolist() == [[-600, -600], [-600, -600]]


def test_nested_and_empty_fetches(g):
    Pair = namedtuple("Pair", "left right")
    nested = {"x": Pair(g.c, ["d", g.a]), "y": (g.opt, [])}
    assert st.NodeStepper(g.sess, nested).finalize() == {"x": (30, [-20, 10]), "y": (None, [])}
    empty = st.NodeStepper(g.sess, [])
    assert empty.finalize() == []
    with pytest.raises(ValueError, match="Cannot step any further"):
        empty.step()


def test_a_failure_names_the_node_its_inputs_and_its_line(sess):
    x = st.placeholder(st.float32, name="x")
    y = st.matmul(x, x, name="y")
    with st.NodeStepper(sess, y + 1, {x: np.ones((2, 3))}) as s:
        with pytest.raises(st.errors.InvalidArgumentError) as caught:
            s.cont()
        assert caught.value.op.name == "y"
        for part in ('"y" (MatMul)', "x:0: float32 (2, 3)", 'y = st.matmul(x, x, name="y")'):
            assert part in str(caught.value)
        s.override_tensor("y", 1)
        assert s.cont() == 2


def test_unfed_and_uninitialized(sess):
    v, x = st.Variable(1.0, name="v"), st.placeholder(st.float32, name="x")
    with pytest.raises(st.errors.InvalidArgumentError, match="feed a value for placeholder x"):
        sess.run(x)
    for fetch in (v, v + 1):
        with pytest.raises(st.errors.FailedPreconditionError, match="uninitialized value v"):
            sess.run(fetch)
    with st.NodeStepper(sess, v.initializer) as s:
        s.cont()
        assert sess.run(v) == 1
    with pytest.raises(st.errors.FailedPreconditionError):
        sess.run(v)


def test_a_print_fires_again_only_on_new_inputs(sess, capsys):
    x = st.constant(1, name="x")
    s = st.NodeStepper(sess, st.print(x + 1, output_stream=sys.stdout), memory_limit=0)
    for value in (1, 5, 1, 5):
        s.override_tensor(x, value)
        s.cont()
    s.finalize()
    assert capsys.readouterr().out == "2\n6\n"


def test_a_chain_of_100000_nodes(sess):
    y = one = st.constant(1)
    for _ in range(100_000):
        y = st.add(y, one)
    with st.NodeStepper(sess, y, memory_limit=40_000) as s:
        assert s.step(1000) == 1000
        assert s.cont(y) == 100_001
        assert s.get_tensor_value("Add_50000") == 50_002
        s.override_tensor(one, 2)
        assert s.cont() == 200_002


def test_the_order_does_not_depend_on_the_hash_seed(monkeypatch):
    outputs = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.add(python("-m", "stepper", "examples/opt_graph.py", "-c", "lt").stdout)
    assert len(outputs) == 1
    assert "(25 / 25)" in outputs.pop()


def test_importing_loads_no_framework_and_no_prompt():
    loaded = python("-c", "import stepper, sys; print(*sys.modules)").stdout.split()
    assert "stepper.engine.node_stepper" in loaded
    assert not {"cmd2", "onnx", "onnxruntime", "torch", "tensorflow", "matplotlib"} & set(loaded)
    assert not {"stepper.analysis.precision", "stepper.analysis.quantisation"} & set(loaded)


def test_a_closed_stepper_tells_the_truth_and_does_not_move(g):
    with st.NodeStepper(g.sess, g.opt) as s:
        s.cont()
    assert (s.dirty_variables(), s.get_tensor_value("a")) == (set(), 10)
    with pytest.raises(ValueError, match="closed"):
        s.finalize()


@pytest.mark.parametrize(("target", "expected"), [("bump", 7), ("both", 77), (None, [70, 77])])
def test_reading_updated_variables_covers_the_updates_of_the_same_move(sess, target, expected):
    v = st.Variable(2.0, name="v")
    scaled = st.multiply(v, 10.0, name="scaled")
    both = st.add(scaled, st.assign_add(v, 5.0, name="bump"), name="both")
    sess.run(v.initializer)
    with st.NodeStepper(sess, [scaled, both]) as s:
        assert s.cont("scaled") == 20
        assert s.cont(target, invalidate_from_updated_variables=True) == expected
        assert s.last_updated() == {"v:0"}
        assert (s.cont("scaled"), s.get_tensor_value("v")) == (70, 7)
        assert s.finalize() == [20, 27]


def test_a_variable_says_whether_it_is_trainable(sess):
    weight, count = st.Variable(1.0), st.Variable(0, trainable=False)
    assert (weight.as_element().trainable, count.as_element().trainable) == (True, False)
