"""Copies a function so that it also says whether it may have hidden a NaN or an Inf.

The copy puts what each of its effects gave in a queue, where it outlasts a failure of the call.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from stepper.importers.tensorflow import private, traits
from stepper.importers.tensorflow.functions import CALLS, CASES, IFS, LOOPS, Site
from stepper.importers.tensorflow.monitor.definitions import (
    FunctionEditor,
    NodeDef,
    Ref,
    RegisteredFunctions,
    inputs_of,
    op_def,
    waiting_for,
)
from stepper.importers.tensorflow.monitor.screen import ScreenPlan, Test
from stepper.importers.tensorflow.monitor.stats import StatsPlan
from stepper.importers.tensorflow.private import context

_FRAMES = CALLS | IFS | CASES | LOOPS


class _Copy(NamedTuple):
    name: str
    #: The effects that it returns the outputs of, last of all, since XLA has no queues.
    returned: list[tuple[Site, list[Any]]]


class FunctionCopy:
    """The copy of a function, called `name`.

    After the function's own results it returns whether all was well, the outputs of the effects in
    `returned`, and last the vector of `stats`, if it was given those.
    """

    def __init__(
        self,
        name: str,
        *,
        screens: bool,
        sees_guards: bool = False,
        recalls: Mapping[Site, EffectLog] | None = None,
        stats: StatsPlan | None = None,
    ) -> None:
        """`screens` adds the tests for NaN and Inf, and `sees_guards` is as for `ScreenPlan`.

        With `recalls`, no effect fires. Each gives what is in its queue there.
        """
        self._recalls, self.stats = recalls, stats
        self._screens, self._sees_guards = screens, sees_guards
        self._functions = RegisteredFunctions()
        self._pure: dict[tuple[str, bool], _Copy] = {}
        self.logs: dict[Site, EffectLog] = {}
        #: How many of its ops cannot happen twice, or draw random numbers of their own.
        self.effects = 0
        #: Whether every op that it runs is screened, and every random number is kept.
        self.is_screened = self.is_repeatable = True
        self.has_tests, self.draws_in_xla = stats is not None, False
        self.saves_or_restores = False
        results = context.context().get_function_def(name).signature.output_arg
        self._sees_packed = any(result.type == tf.variant.as_datatype_enum for result in results)
        self.name, self.returned = self._copy(name, (), in_xla=False)

    @property
    def can_be_compared(self) -> bool:
        """Whether a call can be made again without the copy's additions, to compare the bits."""
        # Python may change a variable part way, which a second run would not.
        runs_python = any("PyFunc" in log.op for log in self.logs.values())
        return self.is_screened and not (self.draws_in_xla or runs_python)

    def _copy(self, name: str, path: Site, *, in_xla: bool, loop: NodeDef = None) -> _Copy:
        """Copy the function at `path`. A `loop`'s body also takes whether all was well so far."""
        key, effects_before = (name, in_xla), self.effects
        is_shared = loop is None and not self._returns_stats(path)
        if is_shared and key in self._pure:
            return self._pure[key]
        function = FunctionEditor.of(name)
        in_xla = in_xla or _is_compiled(function.proto)
        answers, turn = self._ask(function, outermost=not path), []
        if loop is not None:
            answers += self._ask_condition(function, loop, function.arguments, path[:-1], in_xla)
            answers.append(function.add_argument(tf.bool))
            # An effect waits for the pass before, so that its queue is in the order of the passes.
            turn.append(waiting_for(function.apply("Identity", answers[-1])))
        effects: list[Effect] = []
        for node in function.nodes.values():
            site, so_far = (*path, node.name), self.effects
            if node.op in _FRAMES:
                answers += self._copy_bodies(function, node, site, in_xla, effects)
            elif traits.must_be_logged(node.op, op_def(node)):
                self.effects += 1
                effects.append(Effect(site, node, function.outputs[node.name]))
            node.input.extend(turn if self.effects > so_far else ())
            self.is_screened &= node.op in _FRAMES or not _is_out_of_sight(node)
            self.saves_or_restores |= node.op in ("SaveV2", "RestoreV2")
        if not in_xla:
            answers += [self._keep(function, effect) for effect in effects]
        returned = [effect for effect in effects if in_xla and effect.outputs]
        self.draws_in_xla |= bool(returned)
        for ref in [all_of(function, answers), *(r for each in returned for r in each.outputs)]:
            function.add_result(ref)
        if self.stats is not None and path == self.stats.site:
            function.add_result(self.stats.measure_in(function))
        elif self.stats is not None and self._returns_stats(path):
            call = function.nodes[str(self.stats.site[len(path)])]
            function.add_result(function.add_output(call, tf.float32))
        copy = _Copy(
            self._functions.add(function),
            [(each.site, [function.dtypes[ref] for ref in each.outputs]) for each in returned],
        )
        if is_shared and self.effects == effects_before:
            self._pure[key] = copy
        return copy

    def _returns_stats(self, path: Site) -> bool:
        """Whether a function is the one that is measured, or one of its callers."""
        return self.stats is not None and self.stats.site[: len(path)] == path

    def _keep(self, function: FunctionEditor, effect: Effect) -> Ref:
        if self._recalls is not None:
            return self._recalls[effect.site].recall_in(function, effect)
        log = self.logs[effect.site] = EffectLog(function, effect)
        return log.write_in(function, effect)

    def _ask(self, function: FunctionEditor, *, outermost: bool) -> list[Ref]:
        """Add the tests of a function's tensors, and return their boolean results."""
        if not self._screens:
            return []
        hiding = ScreenPlan(
            function,
            outermost=outermost,
            sees_packed=self._sees_packed,
            sees_guards=self._sees_guards,
        )
        self.has_tests |= bool(hiding.tests)
        return [passes(function, ref, test) for ref, test in sorted(hiding.tests)]

    def _copy_bodies(
        self,
        function: FunctionEditor,
        node: NodeDef,
        site: Site,
        in_xla: bool,
        effects: list[Effect],
    ) -> list[Ref]:
        """Have a call, branch or loop run copies of its functions, and give their answers."""
        in_xla, answers = in_xla or _is_compiled(node), []
        loop = node if node.op in LOOPS else None
        for place, body in _bodies(node):
            copy = self._copy(body.name, (*site, place), in_xla=in_xla, loop=loop)
            body.name = copy.name if node.op in CALLS else self._without_returned(copy)
        if loop is not None:
            answers += self._ask_condition(
                function, loop, function.outputs[node.name], site, in_xla
            )
            loop.attr["cond"].func.name = self._copy_condition(loop, site, in_xla)
            loop.input.insert(len(inputs_of(loop)), function.constant(True))
        answers.append(function.add_output(node, tf.bool))
        for inner, dtypes in copy.returned if node.op in CALLS else ():
            effects.append(Effect(inner, node, [function.add_output(node, d) for d in dtypes]))
        return answers

    def _without_returned(self, copy: _Copy) -> str:
        """A loop or a branch of XLA's has no way to hand its random numbers out."""
        if not copy.returned:
            return copy.name
        self.is_repeatable = False
        function = FunctionEditor.of(copy.name)
        for _ in range(sum(len(dtypes) for _, dtypes in copy.returned)):
            function.drop_result()
        return self._functions.add(function)

    def _copy_condition(self, loop: NodeDef, site: Site, in_xla: bool) -> str:
        """A condition takes all that the body does, but may return only one thing."""
        copy = self._copy(loop.attr["cond"].func.name, (*site, 0), in_xla=in_xla)
        condition = FunctionEditor.of(self._without_returned(copy))
        goes_on, answer = condition.results
        condition.drop_result()
        condition.drop_result()
        is_pure = copy in self._pure.values()
        condition.add_result(goes_on, *([] if is_pure else [waiting_for(answer)]))
        condition.add_argument(tf.bool)
        return self._functions.add(condition)

    def _ask_condition(
        self,
        function: FunctionEditor,
        loop: NodeDef,
        values: Sequence[Ref],
        site: Site,
        in_xla: bool,
    ) -> list[Ref]:
        """Test a loop's condition by calling it once more, as it may return only one thing."""
        name = loop.attr["cond"].func.name
        condition = FunctionEditor.of(name)
        if not (self._screens and any(map(condition.is_float, condition.consumers))):
            return []
        copy = self._copy(name, (*site, 0), in_xla=in_xla)
        if copy not in self._pure.values():
            self.is_screened = False
            return []
        taken = [function.dtypes[ref] for ref in values]
        given = [condition.dtypes[condition.results[0]], tf.bool]
        return function.add("StatefulPartitionedCall", values, f=copy.name, Tin=taken, Tout=given)[
            1:
        ]


def passes(function: FunctionEditor, ref: Ref, test: Test) -> Ref:
    """A new boolean, which is true if a tensor passes a test."""
    dtype = function.dtypes[ref]
    if test == "fits":
        return _fits(function, ref)
    if dtype.is_complex:
        ref = function.apply("ComplexAbs", ref, Tout=dtype.real_dtype)
    elif dtype.size < 4:
        (ref,) = function.add("Cast", [ref], SrcT=dtype, DstT=tf.float32)
    if test == "moderate":
        return function.apply("IsFinite", function.apply("L2Loss", ref))
    if test == "choice":
        ref, test = function.apply("Max", ref, function.constant(-1)), "each_finite"
    flat, axis = function.apply("Reshape", ref, function.constant([-1])), function.constant(0)
    if test == "each_finite":
        return function.add("All", [function.apply("IsFinite", flat), axis])[0]
    total = function.apply("Sum", flat, axis)
    if test == "finite":
        return function.apply("IsFinite", total)
    return function.add("LogicalNot", [function.apply("IsNan", total)])[0]


def _fits(function: FunctionEditor, integers: Ref) -> Ref:
    """A new boolean, which is true if a cast was given no number outside the range of its type."""
    cast, dtype = function.producer(integers), function.dtypes[integers]
    assert cast is not None
    (given,) = function.add(
        "Cast", cast.input[:1], SrcT=function.dtypes[cast.input[0]], DstT=tf.float32
    )
    flat = function.apply("Reshape", given, function.constant([-1]))
    above = function.apply("Greater", flat, function.constant(float(dtype.min - 1)))
    below = function.apply("Less", flat, function.constant(float(dtype.max + 1)))
    (within,) = function.add("LogicalAnd", [above, below])
    return function.add("All", [within, function.constant(0)])[0]


def all_of(function: FunctionEditor, answers: Sequence[Ref]) -> Ref:
    """A new boolean, which is true if all of these are."""
    if not answers:
        return function.constant(True)
    together = function.apply("Pack", *answers, N=len(answers))
    return function.add("All", [together, function.constant(0)])[0]


def _bodies(node: NodeDef) -> list[tuple[int, Any]]:
    """What names each of a node's functions but a condition, and its place among them."""
    if node.op in LOOPS:
        return [(1, node.attr["body"].func)]
    if node.op in IFS:
        return [(0, node.attr["then_branch"].func), (1, node.attr["else_branch"].func)]
    return [
        *enumerate(node.attr["branches"].list.func if node.op in CASES else [node.attr["f"].func])
    ]


def _is_compiled(holder: Any) -> bool:
    return "_XlaMustCompile" in holder.attr and holder.attr["_XlaMustCompile"].b


def _is_out_of_sight(node: NodeDef) -> bool:
    """Whether it finds a variable by name, or runs a function that is no data set's."""
    calls = any("func" in attr.type for attr in op_def(node).attr)
    is_function = private.op_def_registry.get(node.op) is None
    return (
        is_function or node.op in traits.VARIABLES or (calls and not traits.makes_dataset(node.op))
    )


_queue_numbers = itertools.count()


class Effect(NamedTuple):
    """An op that cannot happen twice, or that has a random stream of its own."""

    site: Site
    #: The op itself, or the compiled call that hands its outputs out.
    node: NodeDef
    outputs: list[Ref]


class EffectLog:
    """A queue of what one effect gave, which a loop can reach and which outlasts a failure.

    An entry has the effect's outputs and a 0, since it may have no outputs.
    """

    def __init__(self, function: FunctionEditor, effect: Effect) -> None:
        self.op: str = effect.node.op
        self._dtypes = [*(function.dtypes[ref] for ref in effect.outputs), tf.int32]
        self._queue = {
            "component_types": self._dtypes,
            "shared_name": f"stepper_{next(_queue_numbers)}",
        }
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

    def write_in(self, function: FunctionEditor, effect: Effect) -> Ref:
        """Have a function log the effect before it uses the outputs. Gives a True once it has."""
        entry = [*effect.outputs, function.constant(0, f"^{effect.node.name}")]
        queue = function.add("FIFOQueueV2", **self._queue)
        function.add("QueueEnqueueV2", [*queue, *entry], Tcomponents=self._dtypes)
        logged = function.waiting_for_last()
        function.proto.signature.is_stateful = True
        for ref in effect.outputs:
            function.reroute(ref, function.apply("Identity", ref, logged))
        return function.constant(True, logged)

    def recall_in(self, function: FunctionEditor, effect: Effect) -> Ref:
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


def _with_shape(function: FunctionEditor, node: NodeDef, slot: int, ref: Ref) -> Ref:
    """What TensorFlow knows of a tensor's shape decides which ops it fuses."""
    if [each.name for each in op_def(node).input_arg[:1]] == ["shape"]:
        shape = node.input[0]
        return function.apply("Reshape", ref, shape, Tshape=function.dtypes[shape])
    if "output_shapes" in node.attr and function.dtypes[ref] not in (tf.variant, tf.resource):
        shape = tf.TensorShape(node.attr["output_shapes"].list.shape[slot])
        return function.apply("EnsureShape", ref, shape=shape)
    return ref
