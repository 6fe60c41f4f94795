"""Names, dtypes, graphs and what else is settled when a node is made."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError


def types(sess):
    return {node.name: node.type for node in sess.graph.get_operations()}


def test_nodes_are_named_as_in_tensorflow(sess):
    a = st.Variable(1.0, name="a")
    st.add(1 + (a + 2), st.placeholder(st.float32))
    with st.name_scope("layer") as scope:
        st.Variable(0)
    with st.name_scope("layer"):
        st.constant(0, name="a")
    with st.name_scope(scope):
        st.negative(a)
    st.constant(0, name="a")
    assert types(sess) == {
        "a/initial_value": "Const",
        "a": "VariableV2",
        "a/Assign": "Assign",
        "a/read": "Identity",
        "add/y": "Const",
        "add": "Add",
        "add_1/x": "Const",
        "add_1": "Add",
        "Placeholder": "Placeholder",
        "Add_2": "Add",
        "layer/Variable/initial_value": "Const",
        "layer/Variable": "VariableV2",
        "layer/Variable/Assign": "Assign",
        "layer/Variable/read": "Identity",
        "layer_1/a": "Const",
        "layer/Neg": "Neg",
        "a_1": "Const",
    }


def test_a_scope_gives_its_name_to_one_node_only():
    with st.name_scope("block") as scope:
        names = [st.constant(0, name=scope).name for _ in range(2)]
    assert names == ["block:0", "block_1:0"]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.0, "float32"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        (1, "int32"),
        (2**40, "int64"),
        (True, "bool"),
        (np.zeros(2), "float64"),
        ([np.zeros(2)], "float64"),
        (np.int8(1), "int8"),
    ],
)
def test_the_dtype_of_a_plain_value(value, dtype):
    assert st.constant(value).eval().dtype == dtype


def test_a_plain_value_takes_the_dtype_of_the_tensor_without_a_detour():
    assert (st.constant(0, st.float64) + 0.1).eval() == np.float64(0.1)
    assert (st.constant(3, st.int8) * 2.0).eval().dtype == np.int8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.constant(1) + st.constant(1.0), "Const:0 is int32, but Const_1:0 is float32"),
        (lambda: st.constant(1) * 0.5, "is int32, but 0.5 is float32"),
        (lambda: st.constant(1, st.uint8) + 256, "256 does not fit uint8"),
        (lambda: st.constant(1.0) + True, "is float32, but True is bool"),
        (lambda: st.constant(1.0) + "a", "is float32, but 'a' is string"),
        (lambda: st.constant(1.0) + None, "None is not a tensor"),
        (lambda: st.Variable(1, name="v").assign(st.constant(1.0)), "v:0 is int32, .* is float32"),
        (lambda: st.concat([st.ones(1), st.ones(1, st.float64)], 0), "float32, .* is float64"),
        (lambda: st.sqrt(4), "Sqrt takes float or complex tensors, but Sqrt/x:0 is int32"),
        (lambda: st.where([1], 1, 2), "Select takes bool"),
        (lambda: st.gather([1], 0.0), "indices takes integer"),
        (lambda: st.reduce_sum([1], 0.0), "axis takes integers"),
        (lambda: st.ones(2)[[0, 1]], "index takes integers"),
        (lambda: st.constant(1.5, st.int32), "1.5 does not fit int32"),
        (lambda: st.constant(st.ones(1)), "cannot hold ones:0"),
        (lambda: st.placeholder("floot"), "not a dtype"),
        (lambda: st.no_op() + st.ones(1), "NoOp is a node"),
        (lambda: bool(st.constant(1) > 0), "neither true nor false"),
        (lambda: 1 if st.Variable(True) else 0, "neither true nor false"),
        (lambda: list(st.placeholder(st.int32, [None])), "Cannot iterate"),
    ],
)
def test_type_errors(make, message):
    with pytest.raises(StepperError, match=message) as caught:
        make()
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.constant([[1], [1, 2]]), "rows of different lengths"),
        (lambda: st.constant([1, 2], shape=[3]), "2 values do not make"),
        (lambda: st.constant(1, name="a:0"), "not a name"),
        (lambda: st.placeholder(st.float32, [-1]), "not a shape"),
        (lambda: st.reduce_sum([1], axis=0, reduction_indices=0), "only one of"),
        (lambda: st.concat([], 0), "one or more"),
        (lambda: st.unstack(st.placeholder(st.float32)), "Give num"),
        (lambda: st.assign(st.ones(1), [1]), "ones:0 is not a variable"),
        (lambda: st.group(1), "not a node"),
    ],
)
def test_wrong_calls(make, message):
    with pytest.raises(StepperError, match=message):
        make()


def test_equality_is_identity():
    x, y = st.constant(1), st.constant(1)
    assert (x == y) is False
    assert {x: 1, y: 2}[x] == 1


def test_a_tensor_iterates_over_its_rows():
    first, second = st.constant([[1, 2], [3, 4]])
    assert (first - second).eval().tolist() == [-2, -2]


def test_an_op_goes_to_the_graph_of_its_inputs(sess):
    with st.Graph().as_default() as other:
        x = st.Variable([1.0, 2.0])
    loss = st.reduce_sum(st.nn.dropout(x[:1] + 1, rate=0.0))
    step = st.train.AdamOptimizer().minimize(loss)
    assert step.graph is other
    assert not types(sess)
    with pytest.raises(StepperError, match="different graphs"):
        x + st.constant(1.0)


def test_eval_and_run_take_a_session():
    with st.Graph().as_default() as graph:
        v, x = st.Variable(2), st.placeholder(st.int32)
    other = st.Session(graph)
    assert v.initializer.run(session=other) is None
    assert v.eval(other) == 2
    assert (v * x).eval({x: 4}, other) == 8


def test_a_constant_keeps_its_own_value():
    array = np.zeros(2)
    x = st.constant(array)
    array[0] = 1
    x.eval()[1] = 1
    with pytest.raises(ValueError, match="read-only"):
        x.op.attrs["value"][0] = 1
    assert x.eval().tolist() == [0, 0]


def test_only_placeholders_and_variables_insist_on_their_shapes():
    x = st.placeholder(st.float32, [2])
    y = -x
    assert (y + 1).eval({y: [1, 2, 3]}).tolist() == [2, 3, 4]
    with pytest.raises(StepperError, match="declared shape"):
        y.eval({x: [1, 2, 3]})


def test_a_node_remembers_the_users_lines():
    def layer(x):
        return st.nn.relu(x + 1)

    line = inspect.currentframe().f_lineno + 1
    outputs = [layer(st.constant(1.0)).op for _ in range(2)]
    assert outputs[0].source.code == "return st.nn.relu(x + 1)"
    assert outputs[0].trace[-2][:2] == (__file__, line)
    assert outputs[0].trace is outputs[1].trace
    assert not any(Path(st.__file__).parent in Path(at.file).parents for at in outputs[0].trace)


def test_the_reference_graph(sess, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "opt_graph.py"))
    assert capsys.readouterr().out == "f = [[-600.0, -0.0], [-0.0, -1200.0]]\n"
    st.global_variables_initializer().run()
    assert st.NodeStepper(sess, "e").sorted_nodes() == ["a", "a/read", "b", "b/read", "c", "d", "e"]
    assert types(sess)["opt/update_b/ApplyGradientDescent"] == "ApplyGradientDescent"
    example["opt"].run()
    assert sess.run(["a", "b"]) == [12, 25]
