"""SavedModel folders and frozen graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Graph, Tensor
from stepper.importers.tensorflow import kinds, private
from stepper.importers.tensorflow.concrete import ConcreteBackend
from stepper.importers.tensorflow.functions import Function
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.private import context, loader_impl
from stepper.importers.tensorflow.sessions import SessionBackend
from stepper.importers.tensorflow.writers import FileWriters, check_loading, needed_by
from stepper.values.files import protect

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
    backend = SessionBackend(session, Function(name, inputs, outputs, ()), writers)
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
    if variable := next((op for op in ops if op.type in kinds.VARIABLES), None):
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
    inputs = [op.outputs[0] for op in ops if op.type in kinds.PLACEHOLDERS]
    return SessionBackend(session, Function(path.stem, inputs, outputs, ()), writers)
