"""Pins what stepper uses of TensorFlow's insides, so that an upgrade fails here first."""

import ast
from pathlib import Path

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")
private = pytest.importorskip("stepper.importers.tensorflow.private")
v1 = tf.compat.v1


def test_every_name_taken_from_a_private_module_is_there():
    modules = {name for name, value in vars(private).items() if isinstance(value, type(ast))}
    trees = [ast.parse(file.read_bytes()) for file in Path(private.__file__).parent.rglob("*.py")]
    used = {
        (node.value.id, node.attr)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules
    }
    assert ("execute", "quick_execute") in used
    assert [pair for pair in used if not hasattr(getattr(private, pair[0]), pair[1])] == []


def test_graphs_and_ops():
    with tf.Graph().as_default() as graph:
        variable = v1.Variable(1.0, use_resource=False)
        update = v1.assign_add(variable, 1.0).op
        made = private.op_maker(graph)("Neg", [update.outputs[0]], input_types=[tf.float32])
    assert private.creation_rank(made) == private.creation_rank(update) + 1
    assert [*map(private.is_reference, private.input_types(update))] == [True, False]
    assert made.type == "Neg" and private.function_finder(graph)("absent") is None


def test_eager_tensors_and_variables():
    tensor, variable = tf.constant([1.0, 2.0]), tf.Variable([[1, 2]])
    assert np.shares_memory(private.shared_array(tensor), private.shared_array(tensor))
    (held,) = private.handle_data(variable.handle).shape_and_type
    assert (tf.as_dtype(held.dtype), tf.TensorShape(held.shape)) == (tf.int32, [1, 2])
    assert private.is_whole_resource_variable(variable)
    assert not private.is_whole_resource_variable(variable.assign([[3, 4]]))


def test_functions():
    inner = tf.function(tf.negative)
    outer = tf.function(lambda first, second: inner(first) + second, autograph=False)
    concrete = outer.get_concrete_function(*[tf.TensorSpec(())] * 2)
    assert private.keywords(concrete) == ["first", "second"]
    assert [*private.flat_caller(concrete)(tf.constant(1.0), tf.constant(5.0))] == [4]
    (call,) = (op for op in concrete.graph.get_operations() if "PartitionedCall" in op.type)
    found = private.function_definition(concrete.graph, call.get_attr("f").name)
    assert "Neg" in [node.op for node in found.node_def]


def test_what_a_watched_function_needs():
    read, written = tf.Variable(1.0), tf.Variable(2.0)
    concrete = tf.function(
        lambda: written.assign_add(read), autograph=False
    ).get_concrete_function()
    (place,) = private.only_read(concrete.graph)
    assert concrete.captured_inputs[place] is read.handle
    assert getattr(concrete, private.CALL_FLAT)([], concrete.captured_inputs) == 3
    assert private.attribute_value([tf.bool], "list(type)", "T").list.type == [10]
    error = tf.errors.UnknownError(None, None, "before")
    private.reword(error, "after")
    assert error.message == "after"


def test_sessions():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = tf.constant(1.0)
        graph.prevent_feeding(x)
        assert private.run_session(session, [x * 2], [(x, 4)], []) == [8]
        sparse = tf.SparseTensor([[0]], [x], [2])
        parts, _ = private.expansion(sparse)[1](sparse)
        fed = private.expansion(sparse)[2](sparse, ("indices", "values", "shape"))
        assert [(a is b, c) for a, (b, c) in zip(parts, fed, strict=True)][1] == (True, "values")
    with pytest.raises(RuntimeError, match="closed Session"):
        private.run_session(session, [x], [], [])


def test_a_called_function_keeps_the_graph_that_it_was_traced_in():
    inner = tf.function(lambda: tf.constant(1.0), autograph=False).get_concrete_function()
    outer = tf.function(lambda: inner(), autograph=False).get_concrete_function()
    assert private.traced_graph(outer.graph, inner.name.decode()) is inner.graph
