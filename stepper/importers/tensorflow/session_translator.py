"""What only a v1 session's graph has: reference variables, and resources that stay in it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from stepper.closure import reach
from stepper.graph import Graph, Node, Role, State, Tensor, Value
from stepper.importers.tensorflow import kernels, kinds, private
from stepper.importers.tensorflow.functions import Function, Library
from stepper.importers.tensorflow.kinds import Operation, Refused, TfNode
from stepper.importers.tensorflow.session_variables import SessionVariables
from stepper.importers.tensorflow.translator import Translator, Uses
from stepper.importers.tensorflow.values import Opaque
from stepper.importers.tensorflow.writers import FileWriters


class SessionTranslator(Translator):
    """A translator that has the session itself run the ops that cannot run eagerly."""

    def __init__(
        self, graph: Graph, session: Any, variables: SessionVariables, writers: FileWriters | None
    ) -> None:
        super().__init__(graph, Library(session.graph, in_session=True, writers=writers))
        self._session = session
        self._variables = variables
        self._by_shared_name: dict[tuple[bool, bytes, bytes], State] = {}
        self._trainable: set[str] = set()
        #: Handles and datasets, whose values never leave the session.
        self._resident: set[Tensor] = set()
        #: Tensors that share a reference variable's memory, and so see its later updates.
        self._views: dict[Tensor, State] = {}
        #: The views that some node passes over, to read the variable after an update.
        self.bypassed: set[Tensor] = set()
        #: Sets of reference updates, as bits: each variable's, and those at or before each node.
        self._updates_of: dict[State, int] = {}
        self._updates_by: dict[Node, int] = {}
        self._update_numbers = itertools.count()

    def _translate(self, op: Operation) -> None:
        if op.type in kinds.VARIABLES:
            self._translate_variable(op)
            return
        super()._translate(op)
        node = self.nodes[op]
        for state in (s for s in node.updates if s not in self._variables.writers):
            node.refusal = kinds.refusal(
                node, f"no op in the graph could put {state.name} back. Add an assignment to it."
            )
        self._updates_by[node] = self._updates_before(node)
        for state in self._updates_of.keys() & node.updates:
            own = 1 << next(self._update_numbers)
            self._updates_of[state] |= own
            self._updates_by[node] |= own

    def _translate_variable(self, op: Operation) -> None:
        is_reference = op.type in kinds.REFERENCE_VARIABLES
        name = op.get_attr("shared_name") or op.name.encode()
        key = is_reference, op.get_attr("container"), name
        if key in self._by_shared_name:
            self.add_second_handle(op, self._by_shared_name[key])
        else:
            dtype, shape = op.get_attr("dtype"), op.get_attr("shape")
            state = self.add_variable(op, dtype, shape, trainable=self._is_trainable(op))
            self._by_shared_name[key] = state
            self._variables.add(state, op)
            if state not in self._variables.readers:
                self.nodes[op].refusal = kinds.refusal(
                    self.nodes[op], "no op in the graph reads its value. Add a ReadVariableOp."
                )
            if is_reference:
                self._updates_of[state] = 0

    def _is_trainable(self, op: Operation) -> bool:
        listed = op.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
        if len(listed) != len(self._trainable):
            self._trainable = {variable.name for variable in listed}
        return op.outputs[0].name in self._trainable

    # Reference variables

    def _updates_before(self, node: TfNode) -> int:
        bits = 0
        for earlier in (*(tensor.node for tensor in node.inputs), *node.control_inputs):
            bits |= self._updates_by.get(earlier, 0)
        return bits

    def _late_reads(self, node: TfNode, op: Operation) -> Uses:
        """The inputs that show a reference variable as it is when this node runs.

        `a/read` copies nothing, so an op that waits for an update of `a` finds the new value in it.
        """
        before, late = self._updates_before(node), {}
        for place, (tensor, dtype) in enumerate(
            zip(node.inputs, private.input_types(op), strict=False)
        ):
            state = self._views.get(tensor) or self.handles.get(tensor)
            if state in self._updates_of and not private.is_reference(dtype):
                missed = before & self._updates_of[state] & ~self._updates_by.get(tensor.node, 0)
                if missed or tensor.node.op in kinds.REFERENCE_VARIABLES:
                    late[place] = state
        return late

    def _give_states(
        self, node: TfNode, op: Operation, read: Uses | None = None, updated: Uses | None = None
    ) -> None:
        late, inputs = self._late_reads(node, op), list(node.inputs)
        for place, state in late.items():
            assert state.tensor is not None
            if inputs[place] is not state.tensor:
                node.control_inputs = [*node.control_inputs, inputs[place].node]
                self.bypassed.add(inputs[place])
                inputs[place] = state.tensor
        node.inputs = inputs
        for tensor, output in zip(node.outputs, op.outputs, strict=True):
            if updated and private.is_reference(output.dtype):
                self.handles[tensor] = updated[0]
        super()._give_states(node, op, {**(read or {}), **late}, updated)

    def _define_forwarding(self, node: TfNode, op: Operation) -> None:
        for source, output in zip(node.inputs, node.outputs, strict=True):
            state = self._views.get(source) or self.handles.get(source)
            if state in self._updates_of and op.type != "Snapshot":
                self._views[output] = state
            if source in self._resident:
                self._keep_in_session(output)
        super()._define_forwarding(node, op)

    def _define_frame(self, node: TfNode, op: Operation, functions: Sequence[Function]) -> None:
        before = self._updates_before(node)
        for state in self._late_reads(node, op).values():
            if before & self._updates_of[state]:
                raise Refused(
                    f"it takes the reference variable {state.name} after an update. Pass it "
                    "read_value(), made under the same control_dependencies."
                )
        super()._define_frame(node, op, functions)

    # Resources

    def _keep_in_session(self, tensor: Tensor) -> None:
        self._resident.add(tensor)
        tensor.dtype, tensor.feedable = None, False

    def _define_kernel(self, node: TfNode, op: Operation) -> None:
        if kinds.makes_handle(op):
            for tensor in node.outputs:
                self._keep_in_session(tensor)
            handles = [Opaque(f"{op.type} in the session") for _ in node.outputs]
            node.compute = lambda *values: handles
        elif kinds.uses_resources(op) or self._resident.intersection(node.inputs):
            self._define_in_session(node, op)
        elif kinds.is_seeded(op) and not self._repeated_with(op)[1]:
            # The session's kernel is the one that knows how far the stream has come.
            self._define_in_session(node, op)
        else:
            super()._define_kernel(node, op)

    def _can_feed(self, tensor: Any) -> bool:
        return not kinds.is_opaque(tensor) and self.tensor(tensor) not in self._resident

    def _repeated_with(self, op: Operation) -> tuple[list[Operation], list[Node]]:
        """The ops that the session runs for this one with all else fed, and the harmful ones."""

        def unfed(each: Operation) -> list[Operation]:
            if self.nodes[each].refusal:
                return []
            return [*(t.op for t in each.inputs if not self._can_feed(t)), *each.control_inputs]

        others = sorted(reach([op], unfed) - {op}, key=private.creation_rank)
        nodes = map(self.nodes.__getitem__, others)
        return others, [
            n for n in nodes if n.updates or n.bodies or n.refusal or n.role is Role.EFFECT
        ]

    def _define_in_session(self, node: TfNode, op: Operation) -> None:
        others, harmful = self._repeated_with(op)
        if harmful:
            raise Refused(
                f'only the session can run it, and that would run "{harmful[0].name}" again. '
                "Run the two in separate calls, or feed this node's outputs."
            )
        if any(map(kinds.is_opaque, op.outputs)):
            raise Refused("its result cannot leave the session. Feed what is computed from it.")
        wanted = [t for other in others for t in other.inputs if self._can_feed(t)]
        wanted += [other.outputs[0] for other in others if other.type in kinds.PLACEHOLDERS]
        extra = {self.tensor(t): t for t in wanted if self.tensor(t) not in node.inputs}
        node.inputs = [*node.inputs, *extra]
        tensors = [*op.inputs, *extra.values()]
        fed = {t.name: (place, t) for place, t in enumerate(tensors) if self._can_feed(t)}.values()

        def compute(*values: Value) -> Sequence[Value]:
            feeds = [(tensor, values[place]) for place, tensor in fed]
            return kernels.run_in(self._session, op.outputs, feeds, [op])

        node.compute, node.role, node.fires_once = compute, Role.EFFECT, kinds.fires_once(op)
