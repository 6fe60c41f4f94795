"""Builds an ordinary graph from a tape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any
from weakref import WeakSet

import torch

from stepper.closure import upstream
from stepper.engine.traits import traits_of
from stepper.graph import Graph, Kernel, Node, Role, State, Tensor, Value
from stepper.importers.torch import ops, private, traits
from stepper.importers.torch.kernels import drawing_from
from stepper.importers.torch.layouts import Layout
from stepper.importers.torch.recording import kernels
from stepper.importers.torch.recording.memory import Memory
from stepper.importers.torch.recording.names import Named, Names
from stepper.importers.torch.recording.places import called_in, lines_of
from stepper.importers.torch.recording.tape import (
    Arrival,
    Entry,
    Key,
    Mark,
    Ref,
    Tape,
    is_cause,
    layout_in,
    ref_of,
    refs_in,
)
from stepper.importers.torch.stores import GeneratorStore
from stepper.importers.torch.tensors import dtype_of, shape_of
from stepper.sources import SourceLine, belongs_to

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@dataclass
class Recording:
    """A tape that has ended, with all else that its graph is made from."""

    tape: Tape
    names: Names
    #: The error that the call ended with. If an op raised it, the graph ends at that op.
    error: BaseException | None = None
    #: Whether the program ended here, before the call could.
    is_cut_short: bool = False
    #: Whether a loss scaler skipped the step, or may yet.
    is_scaled: bool = False
    #: The ops of the call before, whose gradients this one may hold, by autograd's numbers.
    earlier_ops: Mapping[int, Entry] = field(default_factory=dict)
    #: Memory that holds what came of an earlier skipped step, such as its gradients' norm. Its NaNs
    #: are the scaler's doing. Building a graph adds to this.
    excused: WeakSet[Any] = field(default_factory=WeakSet)
    #: Whether the graph must not share memory with the program.
    is_private: bool = False
    #: Whether the graph stands for a model, to be run on other inputs and with new random numbers.
    is_live: bool = False
    #: Whether only the marked outputs are the graph's, and not its losses and what was read too.
    has_own_outputs: bool = False
    #: The source lines and the module of an op, from its `place`.
    locate: Callable[[Any], tuple[Sequence[SourceLine], str | None]] = lambda at: (
        lines_of(at),
        None,
    )


class GraphBuilder:
    """Goes through a tape once. Nodes get their names last, when it is known which are kept."""

    def __init__(self, recording: Recording, name: str = "") -> None:
        self.graph = Graph(name, sources_float=True)
        self.memories: dict[Key, Memory] = {}
        #: Each tensor's layout, or a tensor or a number like it.
        self.examples: dict[Tensor, Any] = {}
        self.feeds: dict[Tensor, Value] = {}
        #: Each variable's name and first value, and for a live graph its generators.
        self.variables: dict[State, tuple[Named, Value]] = {}
        self.generators: dict[GeneratorStore, State] = {}
        #: What the real run gave, for some outputs of each op.
        self.fingerprints: dict[Tensor, torch.Tensor | None] = {}
        self.failed: Node | None = None
        self._recording = recording
        self._nodes: list[Node] = []
        self._results: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._arguments: dict[Tensor, str] = {}
        self._starts: dict[str, Tensor] = {}
        self._states: dict[Tensor, State] = {}
        self._forward: dict[int, Node] = {}
        self._last_draws: dict[State, Node] = {}
        self._last_read: Node | None = None
        self._last_collective: Node | None = None
        #: Each op's node, with the call in Python that it is part of.
        self._calls: list[tuple[Any, Node]] = []
        #: The lines and the module of the event that is being read.
        self._where: dict[str, Any] = {}
        self._named_by_key: dict[Key, list[tuple[Named, Ref]]] = {}
        self._named_by_id = {id(named.tensor): named for named in recording.names.tensors}
        for named in recording.names.tensors:
            ref = ref_of(named.tensor)
            self._named_by_key.setdefault(ref[0], []).append((named, ref))
        self._build()

    def _build(self) -> None:
        tape, first_node = self._recording.tape, 0
        events = self._events()
        last_writes = _last_writes(events, self._named_by_key)
        for position, event in enumerate(events):
            if position == tape.begins:
                first_node = len(self._nodes)
            if isinstance(event, Arrival):
                self._arrive(event)
            elif isinstance(event, Mark):
                self._mark(event)
            elif event is not None:
                self._add_entry(event)
            for named, ref in last_writes.get(position, ()):
                self._name_value(named, ref)
        if self.failed is None:
            self._add_updates()
        if self._last_read is not None and self._recording.is_cut_short:
            self._results += _tested_by(self._last_read)
        self._finish(first_node, self._excuse())

    def _excuse(self) -> set[Tensor]:
        """The tensors that follow from an earlier skipped step, and that nothing is trained by."""
        excused, scale = self._recording.excused, self.graph.loss_scale
        unnamed = ((key(), m) for key, m in self.memories.items() if key not in self._named_by_key)
        memories = {owner: m for owner, m in unnamed if isinstance(owner, torch.UntypedStorage)}
        sources = {
            t for owner, memory in memories.items() if owner in excused for t in memory.sources
        }
        after, scaled = set(sources), set(filter(None, [scale]))
        for node in self._nodes if sources or scale else ():
            for tensors in (after, scaled):
                tensors.update(node.outputs if not tensors.isdisjoint(node.inputs) else ())
        for owner, memory in memories.items():
            if any(t in after or t in scaled for _, t in memory.pieces):
                excused.add(owner)
        return {tensor for tensor in after if tensor.may_hold_mask}

    def _events(self) -> list[Any]:
        """The events up to the op that ended the call, with None for a failure that was caught."""
        events: list[Any] = []
        for event in self._recording.tape.events:
            event = Entry(*event) if type(event) is tuple else event
            has_failed = isinstance(event, Entry) and event.error is not None
            is_last = has_failed and is_cause(event.error, self._recording.error)
            events.append(None if has_failed and not is_last else event)
            if is_last:
                break
        return events

    # Values

    def _node(self, name: str, op: str, examples: Sequence[Any], **fields: Any) -> Node:
        node = Node(name, op, **{**self._where, **fields})
        is_fixed = self._recording.error is None
        node.outputs = [
            Tensor("", node, slot, dtype_of(each), shape_of(each), is_fixed, may_hold_mask=True)
            for slot, each in enumerate(examples)
        ]
        self.examples.update(zip(node.outputs, examples, strict=True))
        self._nodes.append(node)
        return node

    def _value(self, ref: Ref) -> Tensor:
        """The tensor that holds what a reference reads at this point."""
        memory, layout = self.memories.setdefault(ref[0], Memory()), layout_in(ref)
        if layout not in memory.views:
            pieces, is_filled = memory.showing(layout)
            if memory.arrival is not None and not is_filled:
                memory.underlay(layout, self._source(memory, layout, None))
                pieces, _ = memory.showing(layout)
            if layout not in memory.views:
                assert layout is not None
                compute = kernels.assembling(
                    layout, [each for each, _ in pieces if each is not None]
                )
                if layout.bytes and not pieces:
                    compute = kernels.refusing("it reads memory that no op has written")
                inputs = [tensor for _, tensor in pieces]
                node = self._node(
                    "view", "view", [layout], inputs=inputs, compute=compute, meaning="view"
                )
                node.forward = inputs[-1].node.forward if inputs else None
                if layout.covers(layout._replace(shape=(1,), strides=(1,))) and len(pieces) > 1:
                    memory.write(layout, node.outputs[0])
                memory.views[layout] = node.outputs[0]
        return memory.views[layout]

    def _arrive(self, arrival: Arrival) -> None:
        key, layout = arrival.ref[0], layout_in(arrival.ref)
        memory = self.memories[key] = Memory(arrival)
        known = (
            {}
            if arrival.is_received
            else {layout_in(ref): n for n, ref in self._named_by_key.get(key, ())}
        )
        # A parameter may have been given other memory since, by an assignment to its `.data`.
        if (named := self._named_by_id.get(id(arrival.tensor))) and not arrival.is_received:
            known.setdefault(layout, named)
        if not any(each is None or layout is None or each.covers(layout) for each in known):
            memory.underlay(layout, self._source(memory, layout, None))
        for each, named in known.items():
            memory.views[each] = tensor = self._source(memory, each, named)
            memory.pieces.append((each, tensor))

    def _source(self, memory: Memory, layout: Layout | None, named: Named | None) -> Tensor:
        """A node for what a layout held on arrival."""
        assert memory.arrival is not None
        value = memory.at_start(layout, self._recording.is_private)
        example, nowhere = layout or value, {"trace": (), "module": "", "forward": None}
        if memory.arrival.is_received:
            sent = self._last_collective
            assert sent is not None
            where = {"trace": sent.trace, "module": sent.module, "forward": None}
            fields = {"inputs": sent.inputs, "meaning": "collective", **where}
            return self._node(
                sent.name, sent.op, [example], compute=lambda *_: (value,), **fields
            ).outputs[0]
        if named is None or named.kind == "gradient":
            name = (
                f"{named.name}/before"
                if named
                else self._recording.names.locals.get(id(memory.arrival.tensor))
            )
            node = self._node(
                name or "input", "placeholder", [example], role=Role.PLACEHOLDER, **nowhere
            )
            self.feeds[node.outputs[0]] = value
            memory.sources.append(node.outputs[0])
            return node.outputs[0]
        node = self._node(named.name, named.kind, [example], **{**nowhere, "module": named.module})
        tensor = self._starts[named.name] = node.outputs[0]
        tensor.trainable = (
            isinstance(named.tensor, torch.nn.Parameter) and named.tensor.requires_grad
        )
        tensor.may_hold_mask = not named.tensor.requires_grad
        state = self._states[tensor] = State(named.name, tensor)
        node.role, node.reads, node.compute = Role.VARIABLE, (state,), _identity
        self.variables[state] = named, value
        return tensor

    def _name_value(self, named: Named, ref: Ref) -> None:
        """Give the value that a gradient, or a tensor that the call made, ends up with its name."""
        if named.kind != "gradient" and named.name in self._starts:
            return
        tensor = self._named_copy(self._value(ref), named.name, named.module)
        tensor.may_hold_mask = named.kind in ("buffer", "state")
        self.memories[ref[0]].write(layout_in(ref), tensor)
        self._results.append(tensor)

    def _named_copy(self, value: Tensor, name: str, module: str) -> Tensor:
        where = {"trace": value.node.trace, "forward": value.node.forward, "module": module}
        examples = [self.examples[value]]
        return self._node(
            name, "identity", examples, inputs=[value], compute=_identity, **where
        ).outputs[0]

    def _add_updates(self) -> None:
        self._where = {}
        for state, (named, _) in self.variables.items():
            ref, start = (
                ref_of(named.tensor if named.successor is None else named.successor),
                state.tensor,
            )
            assert start is not None
            if (
                self._starts[named.name] is start
                and ref[0] in self.memories
                and (value := self._value(ref)) is not start
            ):
                where = {"trace": value.node.trace, "module": named.module}
                fields = {"inputs": [start, value], "updates": (state,), "compute": _second}
                self._node(f"{named.name}/update", "update", [], **fields, **where)
        for key, memory in self.memories.items():
            arrival = memory.arrival
            if arrival is not None and arrival.is_written and key not in self._named_by_key:
                self._results.append(self._value(arrival.ref))

    # Events

    def _mark(self, mark: Mark) -> None:
        self._where = (
            {"trace": self._recording.locate(mark.place)[0]} if mark.kind == "read" else {}
        )
        tensor = self._value(mark.ref)
        if mark.kind == "argument":
            self._arguments.setdefault(tensor, mark.name)
        elif mark.kind == "scale":
            if self._recording.is_scaled and self.graph.loss_scale is None:
                self.graph.loss_scale = tensor
        elif mark.kind == "read":
            self._add_read(
                mark.name, mark.name, [tensor], kernels.has_fingerprint(mark.fingerprint)
            )
        else:
            if mark.name:
                tensor = self._named_copy(tensor, mark.name, tensor.node.module)
            tensor.may_hold_mask &= mark.kind != "loss" and not mark.name
            is_shown = mark.kind == "output" or not self._recording.has_own_outputs
            (self._outputs if is_shown else self._results).append(tensor)
            if mark.kind == "loss":
                self._arguments.setdefault(tensor, "loss")

    def _add_read(
        self, name: str, op: str, inputs: list[Tensor], test: Callable[..., bool]
    ) -> None:
        node = self._node(name, op, [], inputs=inputs, role=Role.EFFECT, meaning="read")
        is_torchs = bool(node.trace) and belongs_to(node.trace[-1].file, "torch")
        refuses = self._recording.is_live and not any(
            t.dtype and t.dtype.kind == "f" for t in inputs
        )
        node.compute = kernels.comparing(test, lambda: inputs[0].name, node.source, refuses)
        # A number that the program has tested for NaN is as good as read.
        self._results += [*inputs, *(tensor for tensor in _tested_by(node) if tensor.shape == ())]
        if not is_torchs:
            node.control_inputs = [self._last_read] if self._last_read else []
            self._last_read = node

    def _add_entry(self, entry: Entry) -> None:
        facts = entry.facts
        self._where = self._place_of(entry)
        if facts.relocates and entry.error is None:
            return
        if facts.is_collective:
            sent = [self._value(ref) for ref in refs_in([*facts.leaving(entry.args)])]
            self._results += sent
            self._last_collective = Node(
                facts.name.strip("_"), ops.full_name(facts.op), sent, **self._where
            )
            return
        inputs = [*map(self._value, kernels.input_refs(entry))]
        if facts.is_read and entry.error is None:
            self._add_read("item", ops.full_name(facts.op), inputs, kernels.gives_recorded(entry))
        else:
            self._add_op(entry, inputs)

    def _add_op(self, entry: Entry, inputs: list[Tensor]) -> None:
        facts, written = entry.facts, kernels.written_refs(entry)
        results = {
            i: r
            for i, r in enumerate(kernels.flat(entry.result))
            if type(r) is tuple and r not in written
        }
        fresh = {ref[0] for ref in results.values()} - self.memories.keys()
        is_known = all(
            r[0] not in fresh and layout_in(r) in self.memories[r[0]].views
            for r in results.values()
        )
        if results and is_known and not written:
            # It only gave another name to what has one, as `detach` does.
            return
        refs = [*results.values(), *written]
        examples: list[Any] = [layout_in(ref) or _like(ref) for ref in refs]
        if entry.error is not None and not written:
            results = dict.fromkeys(range(len(private.schema_of(facts.op).returns)), ())
            examples = [None] * len(results)
        node = self._node(
            facts.name.strip("_"),
            ops.full_name(facts.op),
            examples,
            inputs=inputs,
            control_inputs=[self._last_read] if self._last_read else [],
            attrs=_attributes(entry),
            meaning=traits.meaning(facts.name),
            computed_by="torch",
        )
        node.compute = self._drawing(
            node,
            entry,
            kernels.replaying(
                entry._replace(garbage=None) if self._recording.is_live else entry, [*results]
            ),
        )
        for position, (ref, tensor) in enumerate(zip(refs, node.outputs, strict=False)):
            memory = self.memories.setdefault(ref[0], Memory())
            if ref[0] in fresh or position >= len(refs) - len(written):
                memory.write(layout_in(ref), tensor)
            else:
                memory.views.setdefault(layout_in(ref), tensor)
        self._calls.append(((entry.place, id(entry.module)), node))
        if entry.error is not None:
            self.failed = node
        for ref, tensor in zip(refs, node.outputs, strict=False):
            if entry.fingerprints and ref in entry.fingerprints:
                self.fingerprints[tensor] = entry.fingerprints[ref]
        if node.forward is None and (entry.gradient_of is None or entry.has_grad_enabled):
            self._forward.setdefault(entry.number - 1, node)

    def _drawing(self, node: Node, entry: Entry, compute: Kernel) -> Kernel:
        if entry.draw is None:
            return compute
        generator, recorded = entry.draw
        draw = drawing_from(generator, compute, len(node.outputs))
        if not self._recording.is_live:
            return lambda *values: draw(*values, recorded)[:-1]
        state = self.generators.setdefault(generator, State("random generator"))
        # A draw follows every earlier one, whatever is fetched or injected, as it does in eager.
        earlier = self._last_draws.get(state)
        node.control_inputs = [*node.control_inputs, *([earlier] if earlier else [])]
        node.updates, self._last_draws[state] = (state,), node
        return draw

    def _place_of(self, entry: Entry) -> dict[str, Any]:
        trace, module = self._recording.locate(entry.place)
        if module is None:
            module = self._recording.names.modules.get(id(entry.module), "")
        # The user's own backward or hook, and a checkpoint's second pass, have their own lines.
        is_autograds = not trace or belongs_to(trace[-1].file, "torch")
        if entry.gradient_of is not None and is_autograds and not (trace and entry.module):
            forward = self._forward_of(entry.gradient_of)
            if forward is not None:
                return {"trace": forward.trace, "module": forward.module, "forward": forward}
        return {"trace": trace, "module": module}

    def _forward_of(self, number: int) -> Node | None:
        # An update of a view takes several numbers, of which only the first has an owner.
        for earlier in range(number, number - 4, -1):
            if earlier in self._forward:
                return self._forward[earlier]
            if (entry := self._recording.earlier_ops.get(earlier)) is not None:
                name, where = (
                    entry.facts.name.strip("_"),
                    self._place_of(entry._replace(gradient_of=None)),
                )
                meaning = traits.meaning(entry.facts.name)
                return Node(
                    f"{name} of the call before",
                    ops.full_name(entry.facts.op),
                    meaning=meaning,
                    **where,
                )
        return None

    # Names

    def _finish(self, first_node: int, excused: set[Tensor]) -> None:
        graph, results = self.graph, [t for t in dict.fromkeys(self._results) if t not in excused]
        own = [node for node in self._nodes[first_node:] if node.role in (Role.OP, Role.EFFECT)]
        # What Python read while it set up is a result too, but the call does not wait for it.
        sources = (
            [*self._arguments, *self._starts.values()]
            if self._recording.is_live
            else self._arguments
        )
        kept = upstream([*own, *results, *self._outputs, *sources])
        nodes = [node for node in self._nodes if node in kept]
        for tensor, name in self._arguments.items():
            if tensor.node.role is Role.PLACEHOLDER:
                tensor.node.name = name
        if not self._recording.is_live:
            _name_by_call(self._calls)
        # The program's own names get first pick.
        for node in sorted(nodes, key=lambda node: bool(node.computed_by) or node.op == "view"):
            node.name = graph.unique_name(node.name)
            for tensor in node.outputs:
                tensor.name = node.name if len(node.outputs) == 1 else f"{node.name}:{tensor.slot}"
        for node in nodes:
            graph.add(node)
        for tensor, name in self._arguments.items():
            if graph.find(name) is None:
                graph.input_aliases[name] = tensor
        self.feeds = {tensor: value for tensor, value in self.feeds.items() if tensor.node in kept}
        self.variables = {
            s: v for s, v in self.variables.items() if s.tensor and s.tensor.node in kept
        }
        graph.inputs = [
            *dict.fromkeys(t for t in (*self._arguments, *self.feeds) if t in self.feeds)
        ]
        graph.outputs = (
            self._outputs if self._recording.has_own_outputs else [*dict.fromkeys(self._outputs)]
        )
        graph.targets = [*results, *own]


def _name_by_call(calls: Sequence[tuple[Any, Node]]) -> None:
    """Where torch ran several ops for one call, such as `linear`, the last one takes that name."""
    for (place, _), group in groupby(calls, key=itemgetter(0)):
        nodes, called = [node for _, node in group], called_in(place).strip("_")
        is_composite = hasattr(torch.ops.aten, called) and all(
            node.name != called for node in nodes
        )
        if called and is_composite and nodes[-1].forward is None:
            nodes[-1].name = called


def _identity(value: Value) -> Sequence[Value]:
    return (value,)


def _second(start: Value, new: Value, stored: Value) -> Sequence[Value]:
    return (new,)


def _like(ref: Ref) -> torch.Tensor | None:
    """A stand-in for a tensor that is not dense, if the tensor is still there to say what it is."""
    tensor = ref[0]()
    return tensor.detach() if isinstance(tensor, torch.Tensor) and not tensor.is_nested else None


def _last_writes(
    events: Sequence[Any], named: Mapping[Key, list[tuple[Named, Ref]]]
) -> dict[int, list[tuple[Named, Ref]]]:
    """The named tensors, by the position of the last event that made or changed each."""
    last: dict[str, tuple[int, Named, Ref]] = {}
    seen: set[Key] = set()
    for position, event in enumerate(events):
        changed: list[Ref] = []
        if isinstance(event, Arrival):
            seen.add(event.ref[0])
            for each, _ in named.get(event.ref[0], ()):
                last.pop(each.name, None)
            changed = [event.ref] if event.is_received else []
        elif isinstance(event, Entry) and event.error is None:
            changed = [ref for ref in refs_in(event.result) if ref[0] not in seen]
            changed += kernels.written_refs(event)
            seen.update(ref[0] for ref in changed)
        for ref in changed:
            written = layout_in(ref)
            for each, own in named.get(ref[0], ()):
                layout = layout_in(own)
                if written is None or layout is None or written.overlaps(layout):
                    last[each.name] = position, each, own
    by_position: dict[int, list[tuple[Named, Ref]]] = {}
    for position, each, own in last.values():
        by_position.setdefault(position, []).append((each, own))
    return by_position


def _tested_by(read: Node) -> list[Tensor]:
    """The floats that the truth value which Python read is a test of, such as `isfinite`."""
    tested: list[Tensor] = []
    waiting, seen = [t for t in read.inputs if t.dtype == bool], set[Node]()
    for tensor in waiting:
        node = tensor.node
        is_test = traits_of(node).guard or (
            traits_of(node).compares and len({*node.inputs}) < len(node.inputs)
        )
        if node not in seen and len(seen) < 16:
            seen.add(node)
            tested += node.inputs[:1] if is_test else ()
            waiting += [earlier for earlier in node.inputs if earlier.dtype == bool]
    return tested


def _attributes(entry: Entry) -> dict[str, Any]:
    """The arguments that are no tensors, and for an op that indexes, the axes that it does."""
    facts = entry.facts
    arguments = dict(zip(facts.argument_names, entry.args, strict=False)) | entry.kwargs
    attrs = {name: ops.plain(value) for name, value in arguments.items() if not any(refs_in(value))}
    if facts.name in _INDEXING:
        attrs["axes"] = [
            axis for axis, index in enumerate(arguments["indices"]) if index is not None
        ]
    elif traits.meaning(facts.name) == "label_loss":
        attrs = {"ignore_index": -100, "axes": [min(1, len(entry.args[0][2]) - 1)], **attrs}
    return attrs
