"""Finds the ops that write files. A model that came from a file never runs one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import tensorflow as tf

from stepper.closure import reach
from stepper.errors import StepperError
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.traits import Operation

_WRITERS = re.compile(
    r"WriteFile|Save(V2|Slices)?|MergeV2Checkpoints|CreateSummary(File|Db)Writer"
    r"|(Save|Snapshot)Dataset(V2)?|DistributedSave|(Experimental)?DatasetToTFRecord"
    # These have a server run a dataset, and LMDB makes a lock file beside what it reads.
    r"|RegisterDataset(V2)?|(Experimental)?LMDB(Dataset|Reader)"
)
_CACHES = {"CacheDataset", "CacheDatasetV2"}
#: What `tf.saved_model.load` calls on the objects that it makes, or they on themselves.
_CALLED_BY_LOADING = {
    "_create_resource",
    "_initialize",
    "_destroy_resource",
    "_restore_from_tensors",
}


class FileWriters:
    """Tells whether a graph's ops would write a file, themselves or in any function they name."""

    def __init__(self, graph: Any) -> None:
        self._definition = cache(partial(private.function_definition, graph))

    def reason(self, ops: Iterable[Operation]) -> str:
        """Why these ops must not run, or nothing."""
        for op in ops:
            node = op.node_def
            if _writes(node, [op.inputs[1].op.node_def] if op.type in _CACHES else []):
                return _reason(node)
            if reason := _reason_in_functions(_functions_named(node), self._definition):
                return reason
        return ""

    def check(self, action: str, ops: Iterable[Operation]) -> None:
        """Raise an error that begins with `action`, if these ops must not run."""
        if reason := self.reason(ops):
            raise StepperError(f"{action}: {reason}")


def needed_by(elements: Iterable[Any]) -> set[Operation]:
    """The ops that a session runs for these tensors and ops."""
    ops = (each if isinstance(each, tf.Operation) else each.op for each in elements)
    return reach(ops, lambda op: [*(tensor.op for tensor in op.inputs), *op.control_inputs])


def check_loading(action: str, meta_graph: Any) -> None:
    """Raise an error that begins with `action`, if loading a SavedModel's objects writes a file."""
    objects = meta_graph.object_graph_def.nodes
    called = {saved.restore_function for o in objects for saved in o.saveable_objects.values()}
    called |= {c.node_id for o in objects for c in o.children if c.local_name in _CALLED_BY_LOADING}
    names = [
        name
        for number, each in enumerate(objects)
        if number in called
        for name in (
            *each.function.concrete_functions,
            each.bare_concrete_function.concrete_function_name,
        )
    ]
    library = {each.signature.name: each for each in meta_graph.graph_def.library.function}
    if reason := _reason_in_functions(names, library.get):
        raise StepperError(f"{action}: {reason}")


def _reason_in_functions(names: Iterable[str], definition: Callable[[str], Any]) -> str:
    def nodes(name: str) -> Any:
        found = definition(name)
        return () if found is None else found.node_def

    for name in sorted(reach(names, lambda n: [f for o in nodes(n) for f in _functions_named(o)])):
        for node in nodes(name):
            source = node.input[1].partition(":")[0] if node.op in _CACHES else None
            if _writes(
                node, [each for each in nodes(name) if each.name == source] if source else []
            ):
                return _reason(node)
    return ""


def _functions_named(node: Any) -> list[str]:
    # An op's own type may be a function's name.
    return [node.op, *(function.name for function in _function_attributes(node))]


def _function_attributes(node: Any) -> Iterator[Any]:
    for attr in node.attr.values():
        for function in (attr.func,) if attr.HasField("func") else attr.list.func:
            yield function
            yield from _function_attributes(function)


def _writes(node: Any, file_names: Iterable[Any]) -> bool:
    """For a cache, `file_names` has the node that gives its file's name, if that is known."""
    if node.op in _CACHES:
        return not any(map(_is_empty_text, file_names))
    if _WRITERS.fullmatch(node.op):
        return True
    # An attribute may name an op where it could have named a function.
    called = (tf.compat.v1.NodeDef(op=f.name, attr=f.attr) for f in _function_attributes(node))
    if any(_writes(each, ()) for each in called):
        return True
    # Prints and debugging ops say where they write in an attribute, which a caller may fill in.
    places = [node.attr[name] for name in ("output_stream", "debug_urls") if name in node.attr]
    return any(at.s.startswith(b"file://") or at.list.s or at.placeholder for at in places)


def _is_empty_text(node: Any) -> bool:
    if node.op != "Const" or not node.attr["value"].HasField("tensor"):
        return False
    value = node.attr["value"].tensor
    return not (value.tensor_content or any(value.string_val))


def _reason(node: Any) -> str:
    return (
        f'"{node.name}" ({node.op}) would write a file, which stepper never lets a model file do. '
        "If you want that, load the model in Python and give stepper its function or session."
    )
