"""Keeps what an effect gave in a queue, which a loop can reach and which outlasts a failure."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from stepper.importers.tensorflow.functions import Site
from stepper.importers.tensorflow.watching.definitions import (
    Definition,
    NodeDef,
    Ref,
    inputs_of,
    op_def,
    waiting_for,
)

_numbers = itertools.count()


class Effect(NamedTuple):
    """An op that cannot happen twice, or that has a random stream of its own."""

    site: Site
    #: The op itself, or the compiled call that hands its outputs out.
    node: NodeDef
    outputs: list[Ref]


class Log:
    """The queue of one effect. An entry has its outputs and a 0, since it may have none."""

    def __init__(self, function: Definition, effect: Effect) -> None:
        self.op: str = effect.node.op
        self._dtypes = [*(function.dtypes[ref] for ref in effect.outputs), tf.int32]
        self._queue = {"component_types": self._dtypes, "shared_name": f"stepper_{next(_numbers)}"}
        self._handle = tf.raw_ops.FIFOQueueV2(**self._queue)

    def take_all(self) -> list[Sequence[Any]]:
        """Empty the queue, and return the outputs of each time that the effect fired."""
        return [
            tf.raw_ops.QueueDequeueV2(handle=self._handle, component_types=self._dtypes)[:-1]
            for _ in range(int(tf.raw_ops.QueueSizeV2(handle=self._handle)))
        ]

    def put_back(self, fired: Sequence[Sequence[Any]]) -> None:
        """Fill the queue with what `take_all` gave."""
        for outputs in fired:
            tf.raw_ops.QueueEnqueueV2(handle=self._handle, components=[*outputs, 0])

    def write_in(self, function: Definition, effect: Effect) -> Ref:
        """Have a function log the effect before it uses the outputs. Gives a True once it has."""
        entry = [*effect.outputs, function.constant(0, f"^{effect.node.name}")]
        queue = function.add("FIFOQueueV2", **self._queue)
        function.add("QueueEnqueueV2", [*queue, *entry], Tcomponents=self._dtypes)
        logged = function.waiting_for_last()
        function.proto.signature.is_stateful = True
        for ref in effect.outputs:
            function.reroute(ref, function.apply("Identity", ref, logged))
        return function.constant(True, logged)

    def recall_in(self, function: Definition, effect: Effect) -> Ref:
        """Have a function take from the queue in the effect's place. Gives a True once it has."""
        node = effect.node
        (queue,) = function.add("FIFOQueueV2", **self._queue)
        (size,) = function.add("QueueSizeV2", [queue, f"^{node.name}"])
        # To take from an empty queue is to wait for ever.
        is_there = function.apply("Greater", size, function.constant(0))
        function.add("Assert", [is_there, size], T=[tf.int32])
        *recalled, last = function.add(
            "QueueDequeueV2", [queue, function.waiting_for_last()], component_types=self._dtypes
        )
        for slot, (ref, instead) in enumerate(zip(effect.outputs, recalled, strict=True)):
            function.reroute(ref, _with_shape(function, node, slot, instead))
        waits = [ref for ref in node.input if ref.startswith("^")]
        waits += [waiting_for(ref) for ref in inputs_of(node) if ":" in ref]
        node.CopyFrom(type(node)(name=node.name, op="NoOp", input=dict.fromkeys(waits)))
        function.proto.signature.is_stateful = True
        return function.constant(True, waiting_for(last))


def _with_shape(function: Definition, node: NodeDef, slot: int, ref: Ref) -> Ref:
    """What TensorFlow knows of a tensor's shape decides which ops it fuses."""
    if [each.name for each in op_def(node).input_arg[:1]] == ["shape"]:
        shape = node.input[0]
        return function.apply("Reshape", ref, shape, Tshape=function.dtypes[shape])
    if "output_shapes" in node.attr and function.dtypes[ref] not in (tf.variant, tf.resource):
        shape = tf.TensorShape(node.attr["output_shapes"].list.shape[slot])
        return function.apply("EnsureShape", ref, shape=shape)
    return ref
