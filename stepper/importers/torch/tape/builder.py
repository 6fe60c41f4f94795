"""Builds an ordinary graph from a tape."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any
from weakref import WeakSet

import torch

from stepper.closure import upstream
from stepper.engine.traits import GENERATOR, traits_of
from stepper.graph import Graph, Kernel, Node, Role, State, Tensor
from stepper.importers.torch import ops, private, traits
from stepper.importers.torch.kernels import (
    Blank,
    Drawing,
    Failure,
    Fixed,
    GeneratorStore,
    OpKernel,
    Read,
    Redraw,
    flat,
)
from stepper.importers.torch.screen import Screen
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Ref,
    TapeEntry,
    TapeMark,
    called_in,
    current_value,
    input_refs,
    layout_in,
    lines_of,
    refs_in,
    written_refs,
)
from stepper.importers.torch.tape.memory import StorageState, TapeMemory, last_writes
from stepper.importers.torch.tape.recording import ProgramNames, RejectedCall, TapeRecording
from stepper.importers.torch.tensors import shape_of
from stepper.sources import belongs_to, read_markers
from stepper.text import unique
from stepper.training import OptimizerState, Parameter, Training, find_phases


class TapeBuilder:
    """Goes through a tape once. Nodes get their names last, when it is known which are kept."""

    def __init__(self, recording: TapeRecording, name: str = "") -> None:
        self.graph = Graph(name, sources_float=True)
        self.values = TapeMemory(recording)
        self.graph.is_recording = not recording.is_model_graph
        #: For a live graph, the state of each generator.
        self.generators: dict[GeneratorStore, State] = {}
        #: What the real run gave, for some outputs of each op.
        self.fingerprints: dict[Tensor, torch.Tensor | None] = {}
        #: The op that gave each tensor, and which of its results that was.
        self.made_by: dict[Tensor, tuple[TapeEntry, Ref]] = {}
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
        self._places = OpLocator(recording)
        self._build()

    def _build(self) -> None:
        tape, first_node = self._recording.tape, 0
        events = self._recording.events()
        named_at = last_writes(events, self.values.named_by_key, tape.gradients_used_at)
        for position, event in enumerate(events):
            if position == tape.begins:
                first_node = len(self.values.nodes)
            if isinstance(event, ExternalInput):
                self.values.add_external(event)
            elif isinstance(event, TapeMark):
                self._mark(event)
            elif event is not None:
                self._add_entry(event)
                self._last_place = event.place
            for named, ref in named_at.get(position, ()):
                self.values.name_value(named, ref)
        if self._recording.rejected_call is not None:
            self._add_rejected_call(self._recording.rejected_call)
        if self.failed is None:
            self.values.add_updates()
        self.values.results += as_used(self._gradients, self.values.nodes)
        if not self._recording.has_own_outputs:
            # What the call itself has made may yet be masked, just after it ends.
            self.values.results += kept_for_later(self.values, self.values.nodes[:first_node])
        if self._last_read is not None and self._recording.is_cut_short:
            self.values.results += tested_by(self._last_read)
        self._finish(
            first_node,
            from_skipped_steps(
                self.values, self._recording.scaler_overflows, self.graph.loss_scale
            ),
        )

    # Events

    def _mark(self, mark: TapeMark) -> None:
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
        self, name: str, op: str, inputs: list[Tensor], reader: OpKernel | None, recorded: Any
    ) -> None:
        node = self.values.node(name, op, [], inputs=inputs, role=Role.EFFECT, meaning="read")
        is_torchs = bool(node.trace) and belongs_to(node.trace[-1].file, "torch")
        refuses = self._recording.is_model_graph and not any(
            t.dtype and t.dtype.kind == "f" for t in inputs
        )
        node.compute = Read(node, reader, recorded, refuses)
        # A number that the program has tested for NaN is as good as read.
        self.values.results += [tensor for tensor in tested_by(node) if tensor.shape == ()]
        if not is_torchs:
            node.control_inputs = [self._last_read] if self._last_read else []
            self._last_read = node

    def _add_entry(self, entry: TapeEntry) -> None:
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

    def _add_op(self, entry: TapeEntry, inputs: list[Tensor]) -> None:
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
                entry._replace(garbage=None) if self._recording.is_model_graph else entry,
                [*results],
            ),
        )
        for position, (ref, tensor) in enumerate(zip(refs, node.outputs, strict=False)):
            memory = self.values.memories.setdefault(ref[0], StorageState())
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

    def _add_rejected_call(self, rejected_call: RejectedCall) -> None:
        module = self._recording.names.modules.get(id(rejected_call.module), "")
        self.values.where = {"trace": rejected_call.trace, "module": module}
        self.failed = self.values.node(
            rejected_call.function.rpartition(".")[2],
            rejected_call.function,
            [],
            inputs=[*map(self.values.value, rejected_call.inputs)],
            compute=Failure(rejected_call.error),
        )

    def _drawing(self, node: Node, entry: TapeEntry, compute: Kernel) -> Kernel:
        if entry.draw is None:
            return compute
        generator, recorded = entry.draw
        draw = Drawing(generator, compute, len(node.outputs))
        if not self._recording.is_model_graph:
            return Redraw(draw, recorded)
        state = self.generators.setdefault(generator, State("random generator"))
        # A draw follows every earlier one, whatever is fetched or injected, as it does in eager.
        earlier = self._last_draws.get(state)
        node.control_inputs = [*node.control_inputs, *([earlier] if earlier else [])]
        node.updates, self._last_draws[state] = (state,), node
        return draw

    # Names

    def _finish(self, first_node: int, scaler_overflows: set[Tensor]) -> None:
        graph, results = (
            self.graph,
            [t for t in dict.fromkeys(self.values.results) if t not in scaler_overflows],
        )
        own = [
            node for node in self.values.nodes[first_node:] if node.role in (Role.OP, Role.EFFECT)
        ]
        # What Python read while it set up is a result too, but the call does not wait for it.
        sources = (
            [*self._arguments, *self.values.starts.values()]
            if self._recording.is_model_graph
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
        if not self._recording.is_model_graph:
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
        graph.training = find_training(graph, self.values, self._recording.names, graph.loss_scale)


def _like(ref: Ref) -> torch.Tensor | None:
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


_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_MOST_LEVELS = 8


class OpLocator:
    """Where each op is. One that autograd ran is where its forward op is."""

    def __init__(self, recording: TapeRecording) -> None:
        self._recording = recording
        self._forward: dict[int, Node] = {}
        self._last: TapeEntry | None = None
        #: Autograd's numbers for the op that is being read.
        self._numbers = range(0)

    def enter(self, entry: TapeEntry) -> dict[str, Any]:
        """Go on to the next op. Returns the fields of its node that say where it is."""
        first, last = entry.number - 1, self._last
        # Each level of `torch.func.grad` takes a number. Those after a write may be that write's.
        if last and not last.facts.writes and entry.number - last.number <= _MOST_LEVELS:
            first = min(first, last.number)
        self._last, self._numbers = entry, range(first, entry.number)
        return self._of(entry)

    def note(self, entry: TapeEntry, node: Node) -> None:
        """Take in an op's node, whose gradient may follow."""
        for number in self._numbers if entry.gradient_of is None or entry.has_grad_enabled else ():
            # The gradient of a gradient belongs to the same forward op.
            self._forward.setdefault(number, node.forward or node)

    def _of(self, entry: TapeEntry) -> dict[str, Any]:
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
                name, where = (
                    entry.facts.name.strip("_"),
                    self._of(entry._replace(gradient_of=None)),
                )
                meaning = traits.meaning(entry.facts.name)
                return Node(
                    f"{name} of the call before",
                    ops.full_name(entry.facts.op),
                    meaning=meaning,
                    **where,
                )
        return None


def name_by_call(calls: Sequence[tuple[Any, Node]]) -> None:
    """Where torch ran several ops for one call, such as `linear`, the last one takes that name."""
    for (place, _), group in groupby(calls, key=itemgetter(0)):
        nodes, called = [node for _, node in group], called_in(place).strip("_")
        is_composite = hasattr(torch.ops.aten, called) and all(
            node.name != called for node in nodes
        )
        if called and is_composite and nodes[-1].forward is None:
            nodes[-1].name = called


def meaning_of(entry: TapeEntry) -> str:
    """An op's shared word. On a CPU, dropout draws its mask with a plain `bernoulli_`."""
    word = traits.meaning(entry.facts.name)
    # The place of an exported program's op is its metadata, and no stack.
    if word not in ("bernoulli", "sort") or isinstance(entry.place, Mapping):
        return word
    called = called_in(entry.place)
    if word == "sort":
        # It puts the NaNs last, where the ops that follow leave them.
        return "nanquantile" if called == "nanquantile" else word
    return "dropout" if "dropout" in called or "attention" in called else word


def draw_of(entry: TapeEntry) -> dict[str, str]:
    """For an op that drew random numbers, the attribute that tells its generator's states apart."""
    # Attention counts as random even where it drops nothing.
    names = entry.facts.argument_names
    is_idle = "dropout_p" in names and not attributes(entry).get("dropout_p")
    if entry.draw is None or is_idle:
        return {}
    return {GENERATOR: hashlib.blake2b(entry.draw[1].numpy().data, digest_size=6).hexdigest()}


def cuts_gradient(entry: TapeEntry, last_place: Any) -> bool:
    """Whether it is the program's own `detach`. Autograd's come with the op that they save for."""
    if entry.facts.name != "detach" or entry.gradient_of is not None or entry.place == last_place:
        return False
    lines = lines_of(entry.place)
    return entry.has_grad_enabled and bool(lines) and not belongs_to(lines[-1].file, "torch")


def attributes(entry: TapeEntry) -> dict[str, Any]:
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


_MASKING = ("nan_to_num", "where", "masked_fill", "gather", "scatter")


def tested_by(read: Node) -> list[Tensor]:
    """The floats that the truth value which Python read is a test of, such as `isfinite`."""
    tested: list[Tensor] = []
    waiting, seen = (
        [t for t in read.inputs if t.dtype == bool and t.shape == ()],
        set[Node](),
    )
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


def as_used(gradients: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
    """The gradients that a program was handed or, if it masks one, what it makes of that one."""
    if not gradients:
        return []
    # Each gradient, by itself and by its forms in other shapes and dtypes.
    forms = {gradient: gradient for gradient in gradients}
    masked: dict[Tensor, Tensor] = {}
    for node in nodes:
        for tensor in filter(forms.__contains__, node.inputs):
            if node.word in _MASKING or traits_of(node).skips_nan:
                masked[forms[tensor]] = node.outputs[0]
            elif traits_of(node).layout or traits_of(node).selects:
                forms |= dict.fromkeys(node.outputs, forms[tensor])
    used = [masked.get(gradient, gradient) for gradient in gradients]
    for tensor in used:
        tensor.may_hold_mask = False
    return used


def kept_for_later(values: TapeMemory, nodes: Sequence[Node]) -> list[Tensor]:
    """These nodes' finite values that the program has kept and not used, as its predictions.

    A NaN that one of these hides would leave no sign for a later call to find.
    """
    unused = set(nodes) - {tensor.node for node in values.nodes for tensor in node.inputs}
    kept = []
    for key, memory in values.memories.items():
        for layout, tensor in memory.views.items() if memory.external is None else ():
            real = current_value((key, *layout)) if layout and tensor.node in unused else None
            if real is not None:
                screen = Screen()
                screen.add(real)
                kept += [tensor] if screen.is_finite else []
    return kept


def from_skipped_steps(
    values: TapeMemory, scaler_overflows: WeakSet[Any], scale: Tensor | None
) -> set[Tensor]:
    """The tensors that follow from an earlier skipped step, and that nothing is trained by."""
    unnamed = ((key(), m) for key, m in values.memories.items() if key not in values.named_by_key)
    memories = {owner: m for owner, m in unnamed if isinstance(owner, torch.UntypedStorage)}
    sources = {
        t for owner, memory in memories.items() if owner in scaler_overflows for t in memory.sources
    }
    after, scaled = set(sources), set(filter(None, [scale]))
    for node in values.nodes if sources or scale else ():
        for tensors in (after, scaled):
            tensors.update(node.outputs if not tensors.isdisjoint(node.inputs) else ())
    for owner, memory in memories.items():
        if any(t in after or t in scaled for _, t in memory.pieces):
            scaler_overflows.add(owner)
    return {tensor for tensor in after if tensor.may_hold_mask}


def find_training(
    graph: Graph, memory: TapeMemory, names: ProgramNames, loss_scale: Tensor | None
) -> Training | None:
    """The losses and parameters of a finished graph, or None if it has no gradient or update."""
    nodes = graph.nodes.values()
    has_gradients = any(node.forward for node in nodes) or any(n.owner for n in names.tensors)
    if not (has_gradients or names.settings or loss_scale):
        return None

    def in_graph(tensor: Tensor | None) -> Tensor | None:
        # A node that nothing needs was left out, and its tensors got no names.
        return tensor if tensor is not None and tensor.name else None

    weights = [n.name for n in names.tensors if n.kind == "parameter" and n.name in memory.starts]
    parameters: dict[str, Parameter] = {}
    for name in dict.fromkeys([*weights, *(named.owner for named in names.tensors)]):
        if isinstance(value := graph.find(name), Tensor):
            optimizer, settings = names.settings.get(name, ("", {}))
            new_value = in_graph(memory.ends.get(name)) if name in memory.starts else None
            parameters[name] = Parameter(value, new_value, optimizer=optimizer, settings=settings)
    for named in names.tensors:
        if (parameter := parameters.get(named.owner)) is None:
            continue
        start, end = in_graph(memory.starts.get(named.name)), in_graph(memory.ends.get(named.name))
        if named.kind == "gradient":
            parameter.gradient = end
            parameter.old_gradient = in_graph(memory.old_gradients.get(named.name))
        elif start or end:
            parameter.state[named.key] = OptimizerState(start, end)
    # Autograd starts from `ones_like(loss)`, also under `torch.func.grad`, where no hook sees it.
    seeds = (node for node in nodes if node.word == "ones_like")
    losses = [seed.inputs[0] for seed in seeds if any(n.forward for n in seed.outputs[0].consumers)]
    return Training(losses, loss_scale, [*parameters.values()], find_phases(nodes))
