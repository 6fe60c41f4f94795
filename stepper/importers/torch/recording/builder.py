"""Builds an ordinary graph from a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepper.closure import upstream
from stepper.graph import Graph, Kernel, Node, Role, State, Tensor
from stepper.importers.torch import ops, private
from stepper.importers.torch.kernels import Drawing, Fixed
from stepper.importers.torch.recording.descriptions import (
    Places,
    attributes,
    cuts_gradient,
    draw_of,
    meaning_of,
    name_by_call,
)
from stepper.importers.torch.recording.ended import Recording
from stepper.importers.torch.recording.events import (
    Arrival,
    Entry,
    Mark,
    Ref,
    input_refs,
    layout_in,
    refs_in,
    written_refs,
)
from stepper.importers.torch.recording.kernels import (
    Blank,
    Failure,
    Read,
    Redraw,
    Replay,
    _filled,
    flat,
)
from stepper.importers.torch.recording.memory import Memory
from stepper.importers.torch.recording.refusals import Refusal
from stepper.importers.torch.recording.results import as_used, excuse, kept_for_later, tested_by
from stepper.importers.torch.recording.values import Values, last_writes
from stepper.importers.torch.stores import GeneratorStore
from stepper.sources import belongs_to
from stepper.text import unique


class GraphBuilder:
    """Goes through a tape once. Nodes get their names last, when it is known which are kept."""

    def __init__(self, recording: Recording, name: str = "") -> None:
        self.graph = Graph(name, sources_float=True)
        self.values = Values(recording)
        self.graph.is_recording = not recording.is_live
        #: For a live graph, the state of each generator.
        self.generators: dict[GeneratorStore, State] = {}
        #: What the real run gave, for some outputs of each op.
        self.fingerprints: dict[Tensor, torch.Tensor | None] = {}
        #: The op that gave each tensor, and which of its results that was.
        self.made_by: dict[Tensor, tuple[Entry, Ref]] = {}
        self.failed: Node | None = None
        self._recording = recording
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._arguments: dict[Tensor, str] = {}
        self._last_draws: dict[State, Node] = {}
        self._last_read: Node | None = None
        self._last_place: Any = None
        #: Each op's node, with the call in Python that it is part of.
        self._calls: list[tuple[Any, Node]] = []
        self._places = Places(recording)
        self._build()

    def _build(self) -> None:
        tape, first_node = self._recording.tape, 0
        events = self._recording.events()
        named_at = last_writes(events, self.values.named_by_key, tape.stepped)
        for position, event in enumerate(events):
            if position == tape.begins:
                first_node = len(self.values.nodes)
            if isinstance(event, Arrival):
                self.values.arrive(event)
            elif isinstance(event, Mark):
                self._mark(event)
            elif event is not None:
                self._add_entry(event)
                self._last_place = event.place
            for named, ref in named_at.get(position, ()):
                self.values.name_value(named, ref)
        if self._recording.refusal is not None:
            self._add_refusal(self._recording.refusal)
        if self.failed is None:
            self.values.add_updates()
        self.values.results += as_used(self._gradients, self.values.nodes)
        if not self._recording.has_own_outputs:
            # What the call itself has made may yet be masked, just after it ends.
            self.values.results += kept_for_later(self.values, self.values.nodes[:first_node])
        if self._last_read is not None and self._recording.is_cut_short:
            self.values.results += tested_by(self._last_read)
        self._finish(
            first_node, excuse(self.values, self._recording.excused, self.graph.loss_scale)
        )

    # Events

    def _mark(self, mark: Mark) -> None:
        self.values.where = (
            {"trace": self._recording.locate(mark.place)[0]} if mark.kind == "read" else {}
        )
        tensor = self.values.value(mark.ref)
        if mark.kind == "argument":
            self._arguments.setdefault(tensor, mark.name)
        elif mark.kind == "scale":
            if self._recording.is_scaled and self.graph.loss_scale is None:
                self.graph.loss_scale = tensor
        elif mark.kind == "attribute":
            path = unique(mark.name, {*self.graph.output_aliases})
            tensor = self.values.named_copy(tensor, path, tensor.node.module)
            self.graph.output_aliases[path] = tensor
            self.values.results.append(tensor)
        elif mark.kind == "read":
            self._add_read(mark.name, mark.name, [tensor], None, mark.fingerprint)
            left_out = mark.nans.places if mark.nans and mark.nans.are_left_out else None
            self.values.results.append(self.values.zeroed(tensor, left_out, "not_nan"))
        elif mark.kind == "gradient":
            self._gradients.append(tensor)
        else:
            if mark.name:
                tensor = self.values.named_copy(tensor, mark.name, tensor.node.module)
            tensor.may_hold_mask &= mark.kind != "loss" and not mark.name
            is_shown = mark.kind == "output" or not self._recording.has_own_outputs
            (self._outputs if is_shown else self.values.results).append(tensor)
            if mark.kind == "loss":
                self._arguments.setdefault(tensor, "loss")

    def _add_read(
        self, name: str, op: str, inputs: list[Tensor], reader: Replay | None, recorded: Any
    ) -> None:
        node = self.values.node(name, op, [], inputs=inputs, role=Role.EFFECT, meaning="read")
        is_torchs = bool(node.trace) and belongs_to(node.trace[-1].file, "torch")
        refuses = self._recording.is_live and not any(
            t.dtype and t.dtype.kind == "f" for t in inputs
        )
        node.compute = Read(node, reader, recorded, refuses)
        # A number that the program has tested for NaN is as good as read.
        self.values.results += [tensor for tensor in tested_by(node) if tensor.shape == ()]
        if not is_torchs:
            node.control_inputs = [self._last_read] if self._last_read else []
            self._last_read = node

    def _add_entry(self, entry: Entry) -> None:
        facts = entry.facts
        self.values.where = self._places.enter(entry)
        if facts.relocates and entry.error is None:
            if facts.name.startswith("resize"):
                self.values.memories[entry.args[0][0]].has_grown = True
            return
        if facts.is_collective:
            sent = [self.values.value(ref) for ref in refs_in([*facts.leaving(entry.args)])]
            self.values.results += sent
            self.values.last_collective = Node(
                facts.name.strip("_"), ops.full_name(facts.op), sent, **self.values.where
            )
            return
        inputs = [*map(self.values.value, input_refs(entry))]
        if facts.is_read and entry.error is None:
            numbers = [*flat(entry.result)]
            reader = _kernel_of(entry, range(len(numbers)))
            self._add_read("item", ops.full_name(facts.op), inputs, reader, numbers)
            self.values.results += inputs
        else:
            self._add_op(entry, inputs)

    def _add_op(self, entry: Entry, inputs: list[Tensor]) -> None:
        facts, written = entry.facts, written_refs(entry)
        results = {
            i: r for i, r in enumerate(flat(entry.result)) if type(r) is tuple and r not in written
        }
        fresh = {ref[0] for ref in results.values()} - self.values.memories.keys()
        is_known = all(
            r[0] not in fresh and layout_in(r) in self.values.memories[r[0]].views
            for r in results.values()
        )
        if results and is_known and not written:
            # It only gave another name to what has one. Where a gradient is cut is worth knowing.
            if self.graph.is_recording and cuts_gradient(entry, self._last_place):
                op = ops.full_name(facts.op)
                self.values.node(
                    "detach", op, [], inputs=inputs, compute=Fixed([]), meaning="detach"
                )
            return
        refs = [*results.values(), *written]
        examples: list[Any] = [layout_in(ref) or _like(ref) for ref in refs]
        if entry.error is not None and not written:
            results = dict.fromkeys(range(len(private.schema_of(facts.op).returns)), ())
            examples = [None] * len(results)
        node = self.values.node(
            facts.name.strip("_"),
            ops.full_name(facts.op),
            examples,
            inputs=inputs,
            control_inputs=[self._last_read] if self._last_read else [],
            attrs=attributes(entry) | (draw_of(entry) if self.graph.is_recording else {}),
            meaning=meaning_of(entry),
            computed_by="torch",
        )
        node.compute = self._drawing(
            node,
            entry,
            _kernel_of(
                entry._replace(garbage=None) if self._recording.is_live else entry, [*results]
            ),
        )
        for position, (ref, tensor) in enumerate(zip(refs, node.outputs, strict=False)):
            memory = self.values.memories.setdefault(ref[0], Memory())
            if ref[0] in fresh or position >= len(refs) - len(written):
                memory.write(layout_in(ref), tensor)
            else:
                memory.views.setdefault(layout_in(ref), tensor)
        self._calls.append(((entry.place, id(entry.module)), node))
        if entry.error is not None:
            self.failed = node
        for ref, tensor in zip(refs, node.outputs, strict=False):
            self.made_by[tensor] = entry, ref
            if entry.fingerprints and ref in entry.fingerprints:
                self.fingerprints[tensor] = entry.fingerprints[ref]
        self._places.note(entry, node)

    def _add_refusal(self, refusal: Refusal) -> None:
        module = self._recording.names.modules.get(id(refusal.module), "")
        self.values.where = {"trace": refusal.trace, "module": module}
        self.failed = self.values.node(
            refusal.function.rpartition(".")[2],
            refusal.function,
            [],
            inputs=[*map(self.values.value, refusal.inputs)],
            compute=Failure(refusal.error),
        )

    def _drawing(self, node: Node, entry: Entry, compute: Kernel) -> Kernel:
        if entry.draw is None:
            return compute
        generator, recorded = entry.draw
        draw = Drawing(generator, compute, len(node.outputs))
        if not self._recording.is_live:
            return Redraw(draw, recorded)
        state = self.generators.setdefault(generator, State("random generator"))
        # A draw follows every earlier one, whatever is fetched or injected, as it does in eager.
        earlier = self._last_draws.get(state)
        node.control_inputs = [*node.control_inputs, *([earlier] if earlier else [])]
        node.updates, self._last_draws[state] = (state,), node
        return draw

    # Names

    def _finish(self, first_node: int, excused: set[Tensor]) -> None:
        graph, results = (
            self.graph,
            [t for t in dict.fromkeys(self.values.results) if t not in excused],
        )
        own = [
            node for node in self.values.nodes[first_node:] if node.role in (Role.OP, Role.EFFECT)
        ]
        # What Python read while it set up is a result too, but the call does not wait for it.
        sources = (
            [*self._arguments, *self.values.starts.values()]
            if self._recording.is_live
            else self._arguments
        )
        kept = upstream([*own, *results, *self._outputs, *sources])
        nodes = [node for node in self.values.nodes if node in kept]
        for tensor in self.values.feeds:
            if tensor in self._arguments:
                tensor.node.name = self._arguments[tensor]
            elif tensor.node.name in self._arguments.values():
                # The name is to stand for the argument, also where an op has made that.
                tensor.node.name += "_1"
        if not self._recording.is_live:
            name_by_call(self._calls)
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
        self.values.feeds = {
            tensor: value for tensor, value in self.values.feeds.items() if tensor.node in kept
        }
        self.values.variables = {
            s: v for s, v in self.values.variables.items() if s.tensor and s.tensor.node in kept
        }
        graph.inputs = [
            *dict.fromkeys(
                t for t in (*self._arguments, *self.values.feeds) if t in self.values.feeds
            )
        ]
        graph.outputs = (
            self._outputs if self._recording.has_own_outputs else [*dict.fromkeys(self._outputs)]
        )
        graph.targets = [*results, *own]


def _like(ref: Ref) -> torch.Tensor | None:
    """A stand-in for a tensor that is not dense, if the tensor is still there to say what it is."""
    tensor = ref[0]()
    return tensor.detach() if isinstance(tensor, torch.Tensor) and not tensor.is_nested else None


def _kernel_of(entry: Entry, kept: Sequence[int]) -> Replay:
    """The kernel of a recorded op."""
    args = _filled(entry.args, tuple, lambda ref: Blank())
    kwargs = {
        name: _filled((entry.outs or entry.kwargs)[name], tuple, lambda r: Blank(layout_in(r)))
        if name in entry.facts.outs
        else _filled(value, tuple, lambda ref: Blank())
        for name, value in entry.kwargs.items()
    }
    return Replay(entry.facts, args, kwargs, kept, entry.has_grad_enabled, entry.garbage)
