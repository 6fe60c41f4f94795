"""Opens TensorFlow's sessions, functions, modules, SavedModel folders and frozen graphs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Graph, Tensor
from stepper.importers.tensorflow import gradients, private, traits
from stepper.importers.tensorflow.backend import ConcreteBackend
from stepper.importers.tensorflow.functions import FunctionGraph
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.private import context, function_type_utils, loader_impl
from stepper.importers.tensorflow.sessions import SessionBackend
from stepper.importers.tensorflow.writers import FileWriters, check_loading, needed_by
from stepper.values.files import protect


def load(model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Backend:
    """A v1 session, a function of TensorFlow ops, a concrete function or a `tf.Module`."""
    if isinstance(model, private.Monitored):
        model = private.session_within(model)
    if isinstance(model, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        if args is not None or kwargs:
            raise StepperError("A session takes no arguments. Give fetches and a feed_dict.")
        return SessionBackend(model)
    if not callable(model):
        raise StepperError(
            f"Cannot step a {type(model).__name__}. Give a tf.compat.v1.Session, a tf.function, "
            "a concrete function or a Keras model."
        )
    return open_callable(model, args, kwargs or {})


_FUNCTION_TYPES = tf.types.experimental
# Keras puts part of its messages in bold.
_STYLES = re.compile(r"\x1b\[\d*m")


def open_callable(
    model: Any, args: Any, kwargs: Mapping[str, Any], names: Sequence[str] = ()
) -> ConcreteBackend:
    """Trace a function or a model on its arguments, whose tensors may have `names`, and open it."""
    is_function = isinstance(
        model, _FUNCTION_TYPES.PolymorphicFunction | _FUNCTION_TYPES.ConcreteFunction
    )
    if not (is_function or isinstance(model, tf.__internal__.tracking.Trackable)):
        return open_callable(tf.function(model), args, kwargs, names)
    if args is None:
        args = ()
    # To a model, a list is the one argument that holds its several inputs.
    elif not isinstance(args, (tuple, list) if is_function else tuple):
        args = (args,)
    try:
        function = model
        if not is_function:
            args = args or _declared_inputs(model, kwargs)
            function, names = _as_function(model), _input_names(model, args)
        if isinstance(function, _FUNCTION_TYPES.PolymorphicFunction):
            with gradients.noted():
                function = function.get_concrete_function(*args, **kwargs)
        arguments = _flat_arguments(function, args, kwargs)
    except (AttributeError, TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        name = getattr(model, "__name__", type(model).__name__)
        reason = _STYLES.sub("", str(error)).strip()
        raise StepperError(f"Cannot call {name} with these arguments: {reason}") from error
    return ConcreteBackend(function, arguments, names, owner=model)


def _as_function(model: Any) -> Any:
    def call(*inputs: Any, **options: Any) -> Any:
        return model(*inputs, **options)

    call.__name__ = str(getattr(model, "name", None) or type(model).__name__)
    return tf.function(call)


def _declared_inputs(model: Any, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    inputs = getattr(model, "_functional", model)
    inputs = getattr(inputs, "input", None)
    if inputs is not None:
        return (tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs),)
    if not kwargs:
        raise StepperError("it does not declare its inputs. Give some: st.load(model, args).")
    return ()


def _input_names(model: Any, args: Sequence[Any]) -> list[str]:
    if not args:
        return []
    if isinstance(args[0], Mapping):
        names = [*map(str, sorted(args[0]))]
    else:
        names = [tensor.name for tensor in getattr(model, "inputs", None) or ()]
    return names if len(names) == len(tf.nest.flatten(args[0], expand_composites=True)) else []


def _flat_arguments(concrete: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any] | None:
    """An eager tensor for each of the function's inputs, or None if only types were given."""
    given = tf.nest.flatten((args, dict(kwargs)))
    if not given or any(isinstance(each, tf.TypeSpec) for each in given):
        return None
    signature = concrete.function_type
    try:
        bound = function_type_utils.canonicalize_function_inputs(tuple(args), kwargs, signature)
    except TypeError:
        # A concrete function also takes just its tensors, in order or by name.
        keywords = private.keywords(concrete) or ()
        by_name = {**dict(zip(keywords, args, strict=False)), **kwargs}
        if len(given) != len(keywords) or by_name.keys() != set(keywords):
            raise
        inputs = zip(keywords, concrete.graph.inputs, strict=False)
        return [
            tf.ensure_shape(tf.convert_to_tensor(by_name[k], t.dtype), t.shape) for k, t in inputs
        ]
    return list(signature.unpack_inputs(bound))


_INITIALIZES_TABLES = "init_all_tables"


def load_file(path: Path, *, signature: str | None = None) -> Backend:
    """A SavedModel, by its folder or its `saved_model.pb`, or a frozen graph."""
    if path.is_dir() or path.name == "saved_model.pb":
        return _load_saved_model(path if path.is_dir() else path.parent, signature)
    if signature is not None:
        raise StepperError(f"{path} is a frozen graph, which has no signatures.")
    return _load_frozen(path)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except StepperError:
        raise
    # A damaged file can fail anywhere in TensorFlow's loaders, with an error of any type.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StepperError(f"Cannot read {path} as {kind}: {reason}") from error


def _new_session() -> Any:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    return tf.compat.v1.Session(graph=tf.Graph(), config=config)


def _load_saved_model(folder: Path, signature: str | None) -> Backend:
    with _reading(folder, "a SavedModel"):
        graphs = loader_impl.parse_saved_model(str(folder)).meta_graphs
        if not graphs:
            raise ValueError("it holds no graph")
    meta = next((each for each in graphs if "serve" in each.meta_info_def.tags), graphs[0])
    tags = list(meta.meta_info_def.tags)
    name = _choose(folder, [n for n in meta.signature_def if not n.startswith("__")], signature)
    for file in (*folder.glob("*.pb"), *folder.glob("variables/*"), *folder.glob("assets/**/*")):
        protect(file, "a part of the model that is open")
    if meta.HasField("object_graph_def"):
        check_loading(f"Cannot open {folder}", meta)
        with context.eager_mode():
            with _reading(folder, "a SavedModel"):
                loaded = tf.saved_model.load(str(folder), tags)
                concrete = loaded.signatures[name]
            return ConcreteBackend(
                concrete, names=private.keywords(concrete), owner=loaded, from_file=True
            )
    session, definition = _new_session(), meta.signature_def[name]
    writers = FileWriters(session.graph)
    with _reading(folder, "a SavedModel"), session.graph.as_default():
        loader = loader_impl.SavedModelLoader(str(folder))
        saver, _ = loader.load_graph(session.graph, tags)
        setup = [loader_impl.get_init_op(meta), saver and saver.saver_def.restore_op_name]
        needed = needed_by(session.graph.as_graph_element(op) for op in setup if op is not None)
        writers.check(f"Cannot open {folder}", needed)
        loader.restore_variables(session, saver)
        loader.run_init_ops(session, tags)
        inputs, outputs = _tensors_of(definition.inputs), _tensors_of(definition.outputs)
    backend = SessionBackend(session, FunctionGraph(name, inputs, outputs, ()), writers)
    backend.graph.input_aliases = _aliases(backend.graph, definition.inputs)
    backend.graph.output_aliases = _aliases(backend.graph, definition.outputs)
    return backend


def _aliases(graph: Graph, infos: Any) -> dict[str, Tensor]:
    # A sparse input or output has several tensors, and no one name.
    return {k: graph.tensors[info.name] for k, info in infos.items() if info.name in graph.tensors}


def _choose(folder: Path, names: Collection[str], wanted: str | None) -> str:
    if not names:
        raise StepperError(
            f"{folder} has no signature. Open it with tf.saved_model.load, and give one of its "
            "functions to st.load."
        )
    name = wanted or (next(iter(names)) if len(names) == 1 else "serving_default")
    if name not in names:
        raise StepperError(
            f"{folder} has no signature {name}. Choose one of: {', '.join(sorted(names))}"
        )
    return name


def _tensors_of(infos: Any) -> list[Any]:
    find = tf.compat.v1.saved_model.utils.get_tensor_from_tensor_info
    tensors: list[Any] = tf.nest.flatten({key: find(infos[key]) for key in infos}, True)
    return tensors


def _load_frozen(path: Path) -> Backend:
    session = _new_session()
    with _reading(path, "a frozen graph"), session.graph.as_default():
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
    ops = session.graph.get_operations()
    if variable := next((op for op in ops if op.type in traits.VARIABLES), None):
        raise StepperError(
            f"{path} is not frozen: it has the variable {variable.name}, but not its value. "
            "Give a SavedModel, or restore the checkpoint and step that session."
        )
    awaited = {earlier for op in ops for earlier in op.control_inputs}
    outputs = [
        tensor
        for op in ops
        if op.inputs and op not in awaited and not any(t.consumers() for t in op.outputs)
        for tensor in op.outputs
    ]
    if not outputs:
        raise StepperError(f"Cannot read {path} as a frozen graph: it computes nothing.")
    writers = FileWriters(session.graph)
    if setup := [op for op in ops if op.name == _INITIALIZES_TABLES]:
        writers.check(f"Cannot open {path}", needed_by(setup))
        with _reading(path, "a frozen graph"):
            run_in(session, targets=setup)
    inputs = [op.outputs[0] for op in ops if op.type in traits.PLACEHOLDERS]
    return SessionBackend(session, FunctionGraph(path.stem, inputs, outputs, ()), writers)
