"""Measures a training step's loss and norms, for the run's history.

The copy of the step returns the loss and the gradients' norms. The weights' norms are taken from
the values that are kept of each call's variables anyway.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.backend import loss_scale_of
from stepper.importers.tensorflow.functions import CALLS, Site
from stepper.importers.tensorflow.gradients import TapeCall, only_gradients, tape_calls_in
from stepper.importers.tensorflow.monitor.definitions import (
    FunctionEditor,
    Ref,
    RegisteredFunctions,
    run,
)
from stepper.text import unique
from stepper.training import StepStats


class StatsPlan:
    """What to measure in one concrete function. It is false if that trains no weight."""

    def __init__(self, concrete: Any, updated: Mapping[int, int]) -> None:
        """`updated` has, by its handle's id, each variable's position among the kept values."""
        found = [*_tape_calls(concrete.graph, concrete.name.decode(), ())]
        #: The function that takes the gradients, which is the outermost or is called from it.
        self.site, name, calls = found[0] if len(found) == 1 else ((), "", [])
        nodes = FunctionEditor.of(name).nodes if calls else {}
        variables = {id(variable.handle): variable for variable in concrete.variables}
        gradients = {
            id(handle): gradient
            for handle, gradient in only_gradients(calls)
            if id(handle) in updated.keys() & variables.keys() and gradient.op.name in nodes
        }
        self._gradients = [*gradients.values()]
        taken: set[str] = set()
        names = [variables[key].name.removesuffix(":0") for key in gradients]
        self._modules = [name.rpartition("/")[0] or unique(name, taken) for name in names]
        scale = loss_scale_of(concrete)
        self._is_scaled = scale is not None and id(scale.handle) in updated
        loss = calls[0].loss if len(calls) == 1 else None
        if self._is_scaled and loss is not None:
            loss = loss.op.inputs[0] if loss.op.type == "Mul" else None
        # A loss that the function neither returns nor keeps is never computed.
        self._loss = loss if loss is not None and loss.op.name in nodes else None
        kept = [*gradients, *([id(scale.handle)] if self._is_scaled else [])]
        self._positions = [updated[key] for key in kept]
        self._functions = RegisteredFunctions()
        if gradients:
            self._weight_norms = self._define([tf.as_dtype(variables[k].dtype) for k in kept])

    def __bool__(self) -> bool:
        return bool(self._gradients)

    def _define(self, dtypes: Sequence[Any]) -> bytes:
        """A function that appends its other arguments' norms to a vector."""
        function = FunctionEditor()
        function.proto.signature.name = "norms"
        vector, *values = map(function.add_argument, [tf.float32, *dtypes])
        norms = function.apply("Pack", *(_norm(function, v) for v in values), N=len(values))
        function.add_result(function.apply("ConcatV2", vector, norms, function.constant(0), N=2))
        return self._functions.add(function).encode()

    def measure_in(self, function: FunctionEditor) -> Ref:
        """Have the function at `site` compute a vector of its loss and its gradients' norms."""
        loss = function.constant(0.0)
        if self._loss is not None:
            flat = _flat(function, function.ref_of(self._loss))
            loss = function.apply("Sum", flat, function.constant(0))
        norms = [_norm(function, _dense_rows(function, each)) for each in self._gradients]
        return function.apply("Pack", loss, *norms, N=1 + len(norms))

    def read(self, vector: Any, before: Sequence[Any]) -> StepStats:
        """One call's stats, from that vector and from the values that its variables began with."""
        (joined,) = run(self._weight_norms, [vector, *(before[p] for p in self._positions)], 1)
        loss, *norms = private.shared_array(joined).tolist()
        scale, stats = norms.pop() if self._is_scaled else None, StepStats()
        stats.fill(
            None if self._loss is None else loss,
            zip(self._modules, norms[len(self._modules) :], norms, strict=False),
            scale,
        )
        return stats


def _tape_calls(graph: Any, name: str, site: Site) -> Iterator[tuple[Site, str, list[TapeCall]]]:
    """This function and those that it calls outside any loop or branch, if they take gradients."""
    if calls := tape_calls_in(graph):
        yield site, name, calls
    for op in graph.get_operations():
        called = op.get_attr("f").name if op.type in CALLS else None
        if called and (inner := private.traced_graph(graph, called)) is not None:
            yield from _tape_calls(inner, called, (*site, op.name, 0))


def _dense_rows(function: FunctionEditor, gradient: Any) -> Ref:
    """A gradient or, of a sparse one, the rows that are not 0. Its indices may repeat."""
    if not isinstance(gradient, tf.IndexedSlices):
        return function.ref_of(gradient)
    rows, indices = function.ref_of(gradient.values), function.ref_of(gradient.indices)
    distinct, places = function.add("Unique", [indices], T=function.dtypes[indices])
    count = function.apply("Size", distinct)
    return function.apply("UnsortedSegmentSum", rows, places, count, Tindices=tf.int32)


def _flat(function: FunctionEditor, ref: Ref) -> Ref:
    """A tensor as a vector of float32."""
    if (dtype := function.dtypes[ref]).is_complex:
        ref = function.apply("ComplexAbs", ref, Tout=dtype.real_dtype)
    (ref,) = function.add("Cast", [ref], SrcT=function.dtypes[ref], DstT=tf.float32)
    return function.apply("Reshape", ref, function.constant([-1]))


def _norm(function: FunctionEditor, ref: Ref) -> Ref:
    half = function.apply("L2Loss", _flat(function, ref))
    return function.apply("Sqrt", function.apply("AddV2", half, half))
