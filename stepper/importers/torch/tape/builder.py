"""Builds an ordinary graph from a tape, in one pass over its events.

An external input becomes a variable if it is a parameter, a buffer or optimizer state, and
otherwise a placeholder. An op becomes a node, whose inputs `TapeMemory` finds from its `Ref`s. A
mark names a tensor, or makes it an output or a result. At the end each changed variable gets an
update, and the nodes of setup that nothing needs are dropped.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from stepper.closure import upstream
from stepper.engine.traits import GENERATOR
from stepper.graph import Graph, Node, Role, Tensor
from stepper.importers.torch import ops, private, traits
from stepper.importers.torch.kernels import (
    Blank,
    ConstantKernel,
    FailingKernel,
    GeneratorStore,
    OpKernel,
    RandomKernel,
    ReadKernel,
    SeededKernel,
    flat,
)
from stepper.importers.torch.nodes import assign_name
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Ref,
    TapeEntry,
    TapeMark,
    called_in,
    input_refs,
    layout_in,
    lines_of,
    refs_in,
    written_refs,
)
from stepper.importers.torch.tape.memory import StorageState, TapeMemory, last_writes
from stepper.importers.torch.tape.recording import RejectedCall, TapeRecording
from stepper.importers.torch.tape.results import (
    find_training,
    from_skipped_steps,
    gradients_as_used,
    retained_finite_values,
    values_tested_by,
)
from stepper.importers.torch.tensors import shape_of
from stepper.sources import belongs_to, read_markers
from stepper.text import unique

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# The most levels of `torch.func.grad` that are expected around one op.
_MOST_LEVELS = 8


class TapeBuilder:
    """Makes the `graph` of a tape. Nodes are named last, once unused ones are gone."""

    def __init__(self, recording: TapeRecording, name: str = "") -> None:
        self.graph = Graph(name, sources_float=True)
        self.memory = TapeMemory(recording)
        self.graph.is_recording = not recording.is_model_graph
        #: The fingerprints of the real values, for the outputs that have one.
        self.fingerprints: dict[Tensor, torch.Tensor | None] = {}
        #: The op that gave each tensor, and which of its results that was.
        self.made_by: dict[Tensor, tuple[TapeEntry, Ref]] = {}
        #: The nodes that zero the NaNs which the program gave to a function like `np.nanmean`.
        self.skipped_nans: list[Node] = []
        #: The node of the op whose error ended the call.
        self.failed: Node | None = None
        self._recording = recording
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._loss_scale: Tensor | None = None
        #: The names of the marked arguments, and `loss` for each loss.
        self._arguments: dict[Tensor, str] = {}
        self._last_read: Node | None = None
        self._last_place: Any = None
        #: Each op's node, with the call in Python that it is part of.
        self._calls: list[tuple[Any, Node]] = []
        self._locator = OpLocator(recording)
        self._build()

    def _build(self) -> None:
        tape, setup_nodes = self._recording.tape, 0
        events = self._recording.events()
        named_at = last_writes(events, self.memory.named_by_key, tape.gradients_used_at)
        for position, event in enumerate(events):
            if position == tape.setup_end:
                setup_nodes = len(self.memory.nodes)
            if isinstance(event, ExternalInput):
                self.memory.add_external(event)
            elif isinstance(event, TapeMark):
                self._add_mark(event)
            elif event is not None:
                self._add_entry(event)
                self._last_place = event.place
            for named, ref in named_at.get(position, ()):
                self.memory.name_value(named, ref)
        if self._recording.rejected_call is not None:
            self._add_rejected_call(self._recording.rejected_call)
        if self.failed is None:
            self.memory.add_updates()
        self.memory.results += gradients_as_used(self._gradients, self.memory.nodes)
        if not self._recording.has_own_outputs:
            # Only of setup's nodes: the program may yet mask what the call itself has made.
            self.memory.results += retained_finite_values(
                self.memory, self.memory.nodes[:setup_nodes]
            )
        if self._last_read is not None and self._recording.is_cut_short:
            # The program may have ended because of this test, as after `assert x.isfinite().all()`.
            self.memory.results += values_tested_by(self._last_read)
        self._finish(
            setup_nodes,
            from_skipped_steps(self.memory, self._recording.scaler_overflows, self._loss_scale),
        )

    # Events

    def _add_mark(self, mark: TapeMark) -> None:
        self.memory.where = (
            {"trace": self._recording.locate(mark.place)[0]} if mark.kind == "read" else {}
        )
        tensor = self.memory.value(mark.ref)
        if mark.kind == "argument":
            self._arguments.setdefault(tensor, mark.name)
        elif mark.kind == "scale":
            if self._recording.is_scaled and self._loss_scale is None:
                self._loss_scale = tensor
        elif mark.kind == "attribute":
            path = unique(mark.name, {*self.graph.output_aliases})
            tensor = self.memory.alias(tensor, path)
            self.graph.output_aliases[path] = tensor
            self.memory.results.append(tensor)
        elif mark.kind == "read":
            self._add_read(mark.name, mark.name, [tensor], None, mark.fingerprint)
            left_out = mark.nans.places if mark.nans and mark.nans.are_skipped else None
            self.memory.results.append(result := self.memory.zeroed(tensor, left_out, "not_nan"))
            self.skipped_nans += [] if result is tensor else [result.node]
        elif mark.kind == "gradient":
            self._gradients.append(tensor)
        else:
            # It is an `output`, a `loss` or `differentiated`. A named output is a gradient.
            if mark.name:
                tensor = self.memory.alias(tensor, mark.name)
            tensor.may_hold_mask &= mark.kind != "loss" and not mark.name
            is_shown = mark.kind == "output" or not self._recording.has_own_outputs
            (self._outputs if is_shown else self.memory.results).append(tensor)
            if mark.kind == "loss":
                self._arguments.setdefault(tensor, "loss")

    def _add_read(
        self, name: str, op: str, inputs: list[Tensor], reader: OpKernel | None, recorded: Any
    ) -> None:
        """Add a node for a value that Python read. Later ops wait for it, as Python did."""
        node = self.memory.node(name, op, [], inputs=inputs, role=Role.EFFECT, meaning="read")
        is_torchs = bool(node.trace) and belongs_to(node.trace[-1].file, "torch")
        must_match = self._recording.is_model_graph and not any(
            t.dtype and t.dtype.kind == "f" for t in inputs
        )
        node.compute = ReadKernel(node, reader, recorded, must_match)
        # A number that the program has tested for NaN is as good as read.
        self.memory.results += [tensor for tensor in values_tested_by(node) if tensor.shape == ()]
        if not is_torchs:
            node.control_inputs = [self._last_read] if self._last_read else []
            self._last_read = node

    def _add_entry(self, entry: TapeEntry) -> None:
        facts = entry.facts
        self.memory.where = self._locator.enter(entry)
        if facts.only_changes_layout and entry.error is None:
            if facts.name.startswith("resize"):
                self.memory.storages[entry.args[0][0]].has_grown = True
            return
        if facts.is_collective:
            sent = [self.memory.value(ref) for ref in refs_in([*facts.outgoing(entry.args)])]
            self.memory.results += sent
            self.memory.last_collective = Node(
                facts.name.strip("_"), ops.full_name(facts.op), sent, **self.memory.where
            )
            return
        inputs = [*map(self.memory.value, input_refs(entry))]
        if facts.is_read and entry.error is None:
            numbers = [*flat(entry.result)]
            reader = _kernel_of(entry, range(len(numbers)))
            self._add_read("item", ops.full_name(facts.op), inputs, reader, numbers)
            self.memory.results += inputs
        else:
            self._add_op(entry, inputs)

    def _add_op(self, entry: TapeEntry, inputs: list[Tensor]) -> None:
        """Add an op's node. Its outputs are its new results, and then what it wrote to."""
        facts, written = entry.facts, written_refs(entry)
        results = {
            i: r for i, r in enumerate(flat(entry.result)) if type(r) is tuple and r not in written
        }
        fresh = {ref[0] for ref in results.values()} - self.memory.storages.keys()
        is_known = all(
            r[0] not in fresh and layout_in(r) in self.memory.storages[r[0]].views
            for r in results.values()
        )
        if results and is_known and not written:
            # It is a view that has a tensor already. Only a `detach` is worth a node of its own.
            if self.graph.is_recording and cuts_gradient(entry, self._last_place):
                op = ops.full_name(facts.op)
                self.memory.node(
                    "detach", op, [], inputs=inputs, compute=ConstantKernel([]), meaning="detach"
                )
            return
        refs = [*results.values(), *written]
        examples: list[Any] = [layout_in(ref) or _stand_in(ref) for ref in refs]
        if entry.error is not None and not written:
            results = dict.fromkeys(range(len(private.schema_of(facts.op).returns)), ())
            examples = [None] * len(results)
        replayed = entry if self.graph.is_recording else entry._replace(garbage=None)
        node = self.memory.op_node(
            facts.name.strip("_"),
            facts.op,
            examples,
            compute=_kernel_of(replayed, [*results]),
            inputs=inputs,
            control_inputs=[self._last_read] if self._last_read else [],
            attrs=attributes(entry) | (generator_digest(entry) if self.graph.is_recording else {}),
            meaning=meaning_of(entry),
        )
        if entry.draw is not None:
            self._make_random(node, *entry.draw)
        for position, (ref, tensor) in enumerate(zip(refs, node.outputs, strict=False)):
            storage = self.memory.storages.setdefault(ref[0], StorageState())
            if ref[0] in fresh or position >= len(refs) - len(written):
                storage.write(layout_in(ref), tensor)
            else:
                storage.views.setdefault(layout_in(ref), tensor)
        self._calls.append(((entry.place, id(entry.module)), node))
        if entry.error is not None:
            self.failed = node
        for ref, tensor in zip(refs, node.outputs, strict=False):
            self.made_by[tensor] = entry, ref
            if entry.fingerprints and ref in entry.fingerprints:
                self.fingerprints[tensor] = entry.fingerprints[ref]
        self._locator.note(entry, node)

    def _add_rejected_call(self, rejected_call: RejectedCall) -> None:
        module = self._recording.names.modules.get(id(rejected_call.module), "")
        self.memory.where = {"trace": rejected_call.trace, "module": module}
        self.failed = self.memory.node(
            rejected_call.function.rpartition(".")[2],
            rejected_call.function,
            [],
            inputs=[*map(self.memory.value, rejected_call.inputs)],
            compute=FailingKernel(rejected_call.error),
        )

    def _make_random(self, node: Node, generator: GeneratorStore, state: torch.Tensor) -> None:
        """A model's graph draws new numbers on each run. A replay draws the recorded ones."""
        if self._recording.is_model_graph:
            self.memory.draw_from(generator, node)
            self.memory.order_draws(node)
        else:
            assert node.compute is not None
            node.compute = SeededKernel(
                RandomKernel(generator, node.compute, len(node.outputs)), state
            )

    # The finished graph

    def _finish(self, setup_nodes: int, scaler_overflows: set[Tensor]) -> None:
        """Fill the graph. Of the first `setup_nodes` nodes, only those that are needed stay."""
        graph = self.graph
        # What Python read during setup is among the results too.
        results = [t for t in dict.fromkeys(self.memory.results) if t not in scaler_overflows]
        own = [
            node for node in self.memory.nodes[setup_nodes:] if node.role in (Role.OP, Role.EFFECT)
        ]
        # A model's graph keeps all its variables, even those that this call did not use.
        sources = (
            [*self._arguments, *self.memory.starts.values()]
            if self._recording.is_model_graph
            else self._arguments
        )
        kept = upstream([*own, *results, *self._outputs, *sources])
        nodes = [node for node in self.memory.nodes if node in kept]
        self._assign_names(nodes)
        for node in nodes:
            graph.add(node)
        for tensor, name in self._arguments.items():
            if graph.find(name) is None:
                graph.input_aliases[name] = tensor
        self.memory.feeds = {
            tensor: value for tensor, value in self.memory.feeds.items() if tensor.node in kept
        }
        self.memory.variables = {
            s: v for s, v in self.memory.variables.items() if s.tensor and s.tensor.node in kept
        }
        graph.inputs = [
            *dict.fromkeys(
                t for t in (*self._arguments, *self.memory.feeds) if t in self.memory.feeds
            )
        ]
        graph.outputs = (
            self._outputs if self._recording.has_own_outputs else [*dict.fromkeys(self._outputs)]
        )
        graph.targets = [*results, *own]
        graph.training = find_training(graph, self.memory, self._recording.names, self._loss_scale)

    def _assign_names(self, nodes: Sequence[Node]) -> None:
        for tensor in self.memory.feeds:
            if tensor in self._arguments:
                tensor.node.name = self._arguments[tensor]
            elif tensor.node.name in self._arguments.values():
                # The name is to stand for the argument, also where an op has made that.
                tensor.node.name += "_1"
        if self.graph.is_recording:
            name_by_call(self._calls)
        # Inputs and variables are named first, so that in a clash it is an op that gets a suffix.
        for node in sorted(nodes, key=lambda node: bool(node.computed_by) or node.op == "view"):
            assign_name(node, self.graph)


def _stand_in(ref: Ref) -> torch.Tensor | None:
    """A stand-in for a tensor that is not dense, if the tensor is still there to say what it is."""
    tensor = ref[0]()
    return tensor.detach() if isinstance(tensor, torch.Tensor) and not tensor.is_nested else None


def _kernel_of(entry: TapeEntry, kept: Sequence[int]) -> OpKernel:
    """The kernel that runs a recorded op again, and gives its results in the `kept` positions."""

    def blanked(value: Any, is_out: bool = False) -> Any:
        if type(value) is tuple:
            return Blank(layout_in(value) if is_out else None)
        return [blanked(item, is_out) for item in value] if type(value) is list else value

    outs = entry.outs or entry.kwargs
    kwargs = {
        name: blanked(outs[name], True) if name in entry.facts.outs else blanked(value)
        for name, value in entry.kwargs.items()
    }
    return OpKernel(
        entry.facts.op,
        blanked(entry.args),
        kwargs,
        kept=kept,
        has_grad_enabled=entry.has_grad_enabled,
        garbage=entry.garbage,
        shapes=[shape_of(layout_in(ref)) for ref in input_refs(entry)],
    )


# What a node says of its op: where it ran, its name, and its attributes


class OpLocator:
    """Finds each op's source lines and module. A backward op gets those of its forward op.

    Autograd numbers each forward op, and a backward op says which number it is the gradient of.
    """

    def __init__(self, recording: TapeRecording) -> None:
        self._recording = recording
        self._forward: dict[int, Node] = {}
        self._last: TapeEntry | None = None
        #: The sequence numbers that autograd gave to the op that is being read.
        self._numbers = range(0)

    def enter(self, entry: TapeEntry) -> dict[str, Any]:
        """Go on to the next op. Returns the fields of its node that say where it is."""
        first, last = entry.number - 1, self._last
        # An op owns all the numbers since the last op, as each level of `torch.func.grad` takes
        # one. But an in-place op can take more after it has run, so the next owns only its own.
        if last and not last.facts.writes and entry.number - last.number <= _MOST_LEVELS:
            first = min(first, last.number)
        self._last, self._numbers = entry, range(first, entry.number)
        return self._where(entry)

    def note(self, entry: TapeEntry, node: Node) -> None:
        """Remember an op's node under its sequence numbers, for its backward ops to find."""
        for number in self._numbers if entry.gradient_of is None or entry.has_grad_enabled else ():
            # The gradient of a gradient belongs to the same forward op.
            self._forward.setdefault(number, node.forward or node)

    def _where(self, entry: TapeEntry) -> dict[str, Any]:
        """A node's `trace` and `module` and, for an op of the backward pass, its `forward` node."""
        trace, module = self._recording.locate(entry.place)
        if module is None:
            layer, _ = read_markers(trace)
            module = layer or self._recording.names.modules.get(id(entry.module), "")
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
                name, op = f"{entry.facts.name.strip('_')} of the call before", entry.facts.op
                where = self._where(entry._replace(gradient_of=None))
                return Node(name, ops.full_name(op), meaning=ops.meaning(op), **where)
        return None


def name_by_call(calls: Sequence[tuple[Any, Node]]) -> None:
    """Where one Python call such as `F.linear` ran several ops, name the last after that call."""
    for (place, _), group in groupby(calls, key=itemgetter(0)):
        nodes, called = [node for _, node in group], called_in(place).strip("_")
        is_composite = hasattr(torch.ops.aten, called) and all(
            node.name != called for node in nodes
        )
        if called and is_composite and nodes[-1].forward is None:
            nodes[-1].name = called


def meaning_of(entry: TapeEntry) -> str:
    """An op's kind in `engine.traits`. For some, the Python function that ran it decides."""
    word = traits.meaning(entry.facts.name)
    # The place of an exported program's op is its metadata, and no stack.
    if word not in ("bernoulli", "sort") or isinstance(entry.place, Mapping):
        return word
    called = called_in(entry.place)
    if word == "sort":
        # It puts the NaNs last, where the ops that follow leave them.
        return "nanquantile" if called == "nanquantile" else word
    # On a CPU, dropout draws its mask with a plain `bernoulli_`.
    return "dropout" if "dropout" in called or "attention" in called else word


def generator_digest(entry: TapeEntry) -> dict[str, str]:
    """For an op that drew random numbers, a node attribute with a hash of its generator's state."""
    # Attention counts as random even where it drops nothing.
    names = entry.facts.argument_names
    is_idle = "dropout_p" in names and not attributes(entry).get("dropout_p")
    if entry.draw is None or is_idle:
        return {}
    return {GENERATOR: hashlib.blake2b(entry.draw[1].numpy().data, digest_size=6).hexdigest()}


def cuts_gradient(entry: TapeEntry, last_place: Any) -> bool:
    """Whether an op is the program's own `detach`, and not one that autograd adds to an op."""
    if entry.facts.name != "detach" or entry.gradient_of is not None or entry.place == last_place:
        return False
    lines = lines_of(entry.place)
    return entry.has_grad_enabled and bool(lines) and not belongs_to(lines[-1].file, "torch")


def attributes(entry: TapeEntry) -> dict[str, Any]:
    """An op's arguments that are no tensors. For an op that indexes, also the indexed axes."""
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
