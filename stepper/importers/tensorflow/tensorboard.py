"""Writes calls for TensorBoard's Debugger V2 dashboard: graphs, tensor health and source lines."""

from __future__ import annotations

import itertools
import os
import socket
import traceback
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.core.protobuf import debug_event_pb2 as events

from stepper.closure import Closure
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.graph import Graph, Node, Tensor, Value
from stepper.importers.tensorflow import private
from stepper.sources import SourceLine, is_plumbing
from stepper.text import one_line, printable
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import is_text, widened


class _WrittenGraph(NamedTuple):
    id: str
    names: dict[Node, str]


class TensorBoardWriter:
    """Call `begin` and `end` around each call, and `observe` just after each of its nodes."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        try:
            #: The folder to give to TensorBoard: `logdir`, or a new one in it if that is taken.
            self.logdir = _free_folder(Path(logdir))
            # A buffer of size 0 keeps every event, and not just the last thousand.
            self._writer = private.debug_events_writer.DebugEventsWriter(
                str(self.logdir), _new_id(), circular_buffer_size=0
            )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StepperError(f"Cannot write to {logdir}: {reason}") from error
        self._sources = _Sources(self._writer)
        self._tensor_ids = itertools.count(1)
        self._written: WeakKeyDictionary[Closure, dict[Graph, _WrittenGraph]] = WeakKeyDictionary()
        self._graphs: dict[Graph, _WrittenGraph] = {}
        self._call: Any = None
        self._fetched: dict[Tensor, Any] = {}

    def begin(self, run: Run) -> None:
        """Start the record of one call."""
        closure = run.closure
        if closure not in self._written:
            self._written[closure] = self._write_graphs(closure)
        self._graphs = self._written[closure]
        self._fetched = {t: None for t in closure.targets if isinstance(t, Tensor)}
        stack = [SourceLine(f.filename, f.lineno or 0, f.name) for f in traceback.extract_stack()]
        caller = [line for line in stack if not is_plumbing(line.file)]
        self._sources.write(caller)
        self._call = events.Execution(
            op_type=one_line(closure.graph.name) or "run",
            graph_id=self._graphs[closure.graph].id,
            tensor_debug_mode=events.FULL_HEALTH,
            code_location=self._sources.locate(caller),
        )
        # A dashboard that is reading along stops for good at a trace whose graph it lacks.
        self._writer.FlushNonExecutionFiles()

    def observe(self, frame: Frame, node: Node) -> None:
        """Record the outputs of a node that has just run."""
        graph = self._graphs[frame.closure.graph]
        for tensor in filter(frame.has_value, node.outputs):
            health = _health(frame.context.backend.to_numpy(frame.value(tensor)))
            if health is None:
                continue
            if tensor in self._fetched:
                self._fetched[tensor] = health
            trace = events.GraphExecutionTrace(
                tfdbg_context_id=graph.id,
                op_name=graph.names[node],
                output_slot=tensor.slot,
                tensor_debug_mode=events.FULL_HEALTH,
                tensor_proto=health,
            )
            self._writer.WriteGraphExecutionTrace(trace)

    def end(self) -> None:
        """Write the call itself, with the fetches that it reached, and flush."""
        call, self._call = self._call, None
        if call is not None:
            call.tensor_protos.extend(h for h in self._fetched.values() if h is not None)
            call.output_tensor_ids.extend(next(self._tensor_ids) for _ in call.tensor_protos)
            call.num_outputs = len(call.tensor_protos)
            self._writer.WriteExecution(call)
            self._writer.FlushExecutionFiles()

    def close(self) -> None:
        """Finish the log's files."""
        self.end()
        self._writer.Close()

    def _write_graphs(self, closure: Closure) -> dict[Graph, _WrittenGraph]:
        written = {closure.graph: self._write_graph(closure.graph, closure.order, closure.cut)}
        waiting = [closure.graph]
        for outer in waiting:
            for body in (body for node in written[outer].names for body in node.bodies):
                if body not in written:
                    nodes = list(body.nodes.values())
                    written[body] = self._write_graph(body, nodes, (), written[outer].id)
                    waiting.append(body)
        return written

    def _write_graph(
        self, graph: Graph, nodes: Sequence[Node], fed: Iterable[Node], outer_id: str = ""
    ) -> _WrittenGraph:
        graph_id, graph_name, cut = _new_id(), one_line(graph.name) or "graph", set(fed)
        # The dashboard splits a tensor's name at its colon, so a node's name can have none.
        unique = Graph().unique_name
        names = {node: unique(one_line(node.name).replace(":", "_")) for node in nodes}
        self._sources.write(line for node in nodes for line in node.trace)
        self._writer.WriteDebuggedGraph(
            events.DebuggedGraph(
                graph_id=graph_id, graph_name=graph_name, outer_context_id=outer_id
            )
        )
        for node in nodes:
            inputs = () if node in cut else node.inputs
            creation = events.GraphOpCreation(
                op_type=one_line(node.op),
                op_name=names[node],
                graph_name=graph_name,
                graph_id=graph_id,
                input_names=[f"{names[t.node]}:{t.slot}" for t in inputs if t.node in names],
                num_outputs=len(node.outputs),
                output_tensor_ids=[next(self._tensor_ids) for _ in node.outputs],
                code_location=self._sources.locate(node.trace),
            )
            self._writer.WriteGraphOpCreation(creation)
        return _WrittenGraph(graph_id, names)


class _Sources:
    """The source files and the lines in them that have been written."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._host = socket.gethostname()
        #: In the order written, which is how a line refers to its file.
        self._files: dict[str, list[str]] = {}
        self._ids: dict[SourceLine, str] = {}

    def write(self, lines: Iterable[SourceLine]) -> None:
        new = [line for line in dict.fromkeys(lines) if line not in self._ids]
        for file in dict.fromkeys([line.file for line in new if self._take(line)]):
            source = events.SourceFile(
                file_path=one_line(file), host_name=self._host, lines=self._files[file]
            )
            self._writer.WriteSourceFile(source)
        numbers = {file: number for number, file in enumerate(self._files)}
        for line in new:
            frame = events.StackFrameWithId(id=self._ids.setdefault(line, _new_id()))
            place = frame.file_line_col
            place.file_index, place.line = numbers[line.file], line.line
            place.func = one_line(line.function)
            self._writer.WriteStackFrameWithId(frame)

    def _take(self, line: SourceLine) -> bool:
        """Have the line in its file's text, and return whether that text is new."""
        is_new = line.file not in self._files
        if is_new:
            self._files[line.file] = [printable(each.rstrip("\n")) for each in line.file_lines()]
        text, recorded = self._files[line.file], one_line(line.recorded)
        if not recorded or line.line < 1:
            return is_new
        text += [""] * (line.line - len(text))
        if text[line.line - 1].strip() == recorded:
            return is_new
        text[line.line - 1] = recorded
        return True

    def locate(self, lines: Iterable[SourceLine]) -> Any:
        ids = [self._ids[line] for line in lines]
        return events.CodeLocation(host_name=self._host, stack_frame_ids=ids)


def _new_id() -> str:
    return uuid.uuid4().hex


def _free_folder(logdir: Path) -> Path:
    """The dashboard shows nothing for a folder with two programs' files, and looks no deeper."""
    logdir.mkdir(parents=True, exist_ok=True)
    folder, numbers = logdir, itertools.count(2)
    while folder is logdir and any(logdir.glob("*.metadata")):
        with suppress(FileExistsError):
            (inner := logdir / f"run-{next(numbers)}").mkdir()
            folder = inner
    return folder


def _health(value: Value) -> Any:
    """The vector of TensorFlow's FULL_HEALTH mode, or None for a value with no elements to see."""
    arrays = list(arrays_in(value))
    if not arrays:
        return None
    counts = np.zeros(6)
    for array in (widened(array) for array in arrays if not is_text(array.dtype)):
        nan, finite, negative, zero = (
            np.isnan(array),
            np.isfinite(array),
            array.real < 0,
            array == 0,
        )
        infinite = ~(finite | nan)
        kinds = infinite & negative, infinite & ~negative, nan, finite & negative, zero
        counts += [*map(np.count_nonzero, (*kinds, finite & ~(negative | zero)))]
    dtype, size = _dtype_number(arrays[0].dtype), sum(array.size for array in arrays)
    # The first two are the numbers of the tensor and of its device, which go unused.
    vector = [-1, -1, dtype, arrays[0].ndim, size, *counts]
    shape = {"dim": [{"size": len(vector)}]}
    float64 = tf.float64.as_datatype_enum
    return tensor_pb2.TensorProto(dtype=float64, tensor_shape=shape, double_val=vector)


def _dtype_number(dtype: np.dtype[Any]) -> int:
    """TensorFlow's number for a dtype, or 0 for one that it does not have."""
    try:
        return int(tf.as_dtype(dtype).as_datatype_enum)
    except TypeError:
        return 0
