"""What a node shows besides its value: its attributes, source lines, module and forward node."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepper.graph import Node
from stepper.importers.tensorflow.gradients import forward_name_in
from stepper.importers.tensorflow.traits import Operation
from stepper.importers.tensorflow.values import static_shape
from stepper.sources import MARKER, SourceLine, belongs_to, is_plumbing, read_markers

COMPUTED_BY = "TensorFlow"
# stepper's frames that stand in the middle of the program's own stack.
_HOOKS = tuple(str(Path(__file__).with_name(name)) for name in ("monitor", "gradients.py"))

_V1_GRADIENT = re.compile(r"(?:.*?/)??gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
_TAPE_GRADIENT = re.compile(r"(?:.*?/)??gradient_tape/(.+)/")


def attributes(op: Operation) -> dict[str, Any]:
    """An op's attributes as plain Python values."""
    # A constant's tensor is its value, and is not shown twice.
    names = (attr.name for attr in op.op_def.attr if attr.type != "tensor")
    return {name: _plain(op.get_attr(name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, tf.DType | tf.compat.v1.NameAttrList):
        return value.name
    return static_shape(value) if hasattr(value, "unknown_rank") else value


def trace_of(op: Operation) -> list[SourceLine]:
    """The user's lines that made an op, outermost first."""
    return _users_lines(SourceLine(f.filename, f.lineno, f.name) for f in op.traceback or ())


def traces_in(debug_info: Any) -> Mapping[str, list[SourceLine]]:
    """The source lines in a `GraphDebugInfo`, by the name of the node."""
    files = list(debug_info.files)
    lines = {
        number: SourceLine(files[frame.file_index], frame.line, frame.func)
        for number, frame in debug_info.frames_by_id.items()
    }
    return {
        name: _users_lines(map(lines.__getitem__, debug_info.traces_by_id[number].frame_id))
        for name, number in debug_info.name_to_trace_id.items()
    }


def _users_lines(stack: Iterable[SourceLine]) -> list[SourceLine]:
    lines: list[SourceLine] = []
    for line in stack:
        if line.function.startswith(MARKER[:-1]) or forward_name_in([line]):
            lines.append(line)
        elif belongs_to(line.file, "stepper") and not line.file.startswith(_HOOKS):
            # What led up to stepper's own call is no part of the model.
            lines.clear()
        elif not (is_plumbing(line.file) or belongs_to(line.file, "tensorflow")):
            lines.append(line)
    return lines


def place_of(name: str, lines: Sequence[SourceLine]) -> dict[str, Any]:
    """The fields of a node that say where it is, by its name and the lines that made it."""
    layer, lines = read_markers(line for line in lines if not forward_name_in([line]))
    outside = [line for line in lines if not belongs_to(line.file, "keras", "tf_keras")]
    return {"trace": outside or lines, "module": layer or name.rpartition("/")[0]}


def forward_of(op: Operation, lines: Sequence[SourceLine]) -> Operation | None:
    """The op that this one is part of the gradient of, by its name or the lines that made it."""
    if op.type.endswith("Grad"):
        for tensor in op.inputs:
            if tensor.op.type + "Grad" == op.type:
                return tensor.op
    noted = "" if _V1_GRADIENT.match(op.name) else forward_name_in(lines)
    if name := noted or forward_name(op.name):
        with suppress(KeyError):
            return op.graph.get_operation_by_name(name)
    return None


def forward_name(name: str) -> str:
    """The name of the op that an op of this name is part of the gradient of, or nothing."""
    match = _V1_GRADIENT.match(name) or _TAPE_GRADIENT.match(name)
    return match[1] if match else ""


def link_gradient_bodies(node: Node) -> None:
    """The gradient of a loop, branch or call takes that one's outputs, and mirrors its bodies."""
    bodies = {body for tensor in node.inputs for body in tensor.node.bodies}
    for inner in (each for body in node.bodies for each in body.nodes.values()):
        name = forward_name(inner.name)
        found = [body.nodes[name] for body in bodies if name in body.nodes]
        if len(found) == 1:
            inner.forward, inner.module = found[0], found[0].module
