"""All that stepper uses of TensorFlow that is not public. A test pins each name."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from tensorflow.core.framework import function_pb2 as function_pb2
from tensorflow.python import pywrap_tfe as pywrap_tfe
from tensorflow.python.client import session as _session
from tensorflow.python.debug.lib import debug_events_writer as debug_events_writer
from tensorflow.python.eager import backprop, context as context, execute as execute
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_type_utils as function_type_utils,
)
from tensorflow.python.framework import (
    auto_control_deps_utils,
    function_def_to_graph as function_def_to_graph,
    importer as importer,
    op_def_library,
    op_def_registry as op_def_registry,
    ops as ops,
)
from tensorflow.python.ops import resource_variable_ops, script_ops as script_ops
from tensorflow.python.saved_model import loader_impl as loader_impl
from tensorflow.python.training import monitored_session
from tensorflow.python.util import nest as nest

#: Every call of a `tf.function` comes to this method of a concrete one, with flat tensors.
ConcreteFunction, CALL_FLAT = concrete_function.ConcreteFunction, "_call_flat"
#: The classes that have the Python methods of every eager tensor, and of every plain variable.
EagerTensor, ResourceVariable = ops._EagerTensorBase, resource_variable_ops.BaseResourceVariable
#: The places among a function graph's inputs of the resources that it only reads.
only_read = auto_control_deps_utils.get_read_only_resource_input_indices_graph
#: What a tape calls for the gradient of each op that it recorded.
differentiate = backprop._gradient_function
attribute_value = op_def_library.value_to_attr_value
#: The base of the monitored sessions, the plain session within one, and the key under which that
#: is given the caller's fetches.
Monitored = monitored_session._MonitoredSession
session_within, CALLERS_FETCHES = methodcaller("_tf_sess"), "caller"
#: An op's place in the order of creation, and the dtypes that it takes, references included.
creation_rank = attrgetter("_id")
input_types = attrgetter("_input_types")
is_reference = attrgetter("_is_ref_dtype")
#: An eager tensor as an array that shares its memory, and what a variable's handle says it holds.
shared_array = methodcaller("_numpy")
handle_data = attrgetter("_handle_data")
#: A concrete function's names for its inputs, and what calls it with flat tensors.
keywords = attrgetter("_arg_keywords")
flat_caller = attrgetter("_inference_function.call_flat")
#: A graph's own method for making any op, and for finding a function in its library, or None.
op_maker = attrgetter("_create_op_internal")
function_finder = attrgetter("_get_function")


def function_definition(graph: Any, name: str) -> Any:
    """The `FunctionDef` of this name in a graph's library, or None."""
    function = function_finder(graph)(name)
    if function is None:
        return None
    # In eager mode this would register the function, and clash with another file's of that name.
    with ops.Graph().as_default():
        return function.cached_definition


def traced_graph(graph: Any, name: str) -> Any:
    """The graph that a function in a graph's library was traced in, or None if it was loaded."""
    return getattr(function_finder(graph)(name), "_cached_graph", None)


def reword(error: Any, message: str) -> None:
    """Give one of TensorFlow's errors another message."""
    error._message = message


def is_whole_resource_variable(key: Any) -> bool:
    """What `assign` returns is a variable too, but fetching it must run the assignment."""
    return isinstance(key, resource_variable_ops.BaseResourceVariable) and not isinstance(
        key, resource_variable_ops._UnreadVariable
    )


def expansion(key: Any) -> Any:
    """TensorFlow's own row of functions that take a fetch or a feed of this type apart."""
    return next(row for row in _session._REGISTERED_EXPANSIONS if isinstance(key, row[0]))


def run_session(
    session: Any, fetches: Sequence[Any], feeds: Sequence[tuple[Any, Any]], targets: Sequence[Any]
) -> Any:
    """One run of a session. Unlike `Session.run`, it feeds any tensor, and nothing hooks it."""
    if session._closed:
        raise RuntimeError("Attempted to use a closed Session.")
    fed = {t._as_tf_output(): np.asarray(value, t.dtype.as_numpy_dtype) for t, value in feeds}
    session._extend_graph()
    wanted = [t._as_tf_output() for t in fetches]
    return session._call_tf_sessionrun(None, fed, wanted, [op._c_op for op in targets], None)
