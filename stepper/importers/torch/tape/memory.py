"""Turns memory that ops overwrite into values that never change.

A program writes in place and through views, but a graph's tensors are immutable. So each storage is
tracked as a list of *pieces*: a layout, and the tensor that was written there. When an op reads a
layout that no single tensor holds, a `view` node assembles it from the pieces.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stepper.graph import Kernel, Node, Role, State, Tensor, Value
from stepper.importers.torch.kernels import (
    ConstantKernel,
    ViewKernel,
    ZeroingKernel,
    cannot_replay,
    replace_variable,
)
from stepper.importers.torch.layouts import Layout
from stepper.importers.torch.nodes import NodeFactory
from stepper.importers.torch.tape.events import (
    ExternalInput,
    Key,
    Ref,
    TapeEntry,
    layout_in,
    ref_of,
    refs_in,
    written_parts,
    written_refs,
)
from stepper.importers.torch.tape.recording import NamedTensor, TapeRecording
from stepper.importers.torch.tensors import unchanged_nonfinite
from stepper.importers.torch.traits import plain_name


@dataclass
class StorageState:
    """What one storage holds at one point of the tape. A layout of None means all of it."""

    external: ExternalInput | None = None
    #: The writes that have not been fully overwritten, in order.
    pieces: list[tuple[Layout | None, Tensor]] = field(default_factory=list)
    #: The tensor that holds what each layout reads now, where there is one already.
    views: dict[Layout | None, Tensor] = field(default_factory=dict)
    #: The inputs that stand for what it held before the tape began.
    sources: list[Tensor] = field(default_factory=list)
    #: Whether `resize_` may have added memory that no op has written.
    has_grown: bool = False
    _start: torch.UntypedStorage | None = None

    def write(self, layout: Layout | None, tensor: Tensor) -> None:
        """Note that a layout now holds a new value."""
        self.pieces = [piece for piece in self.pieces if not _covers(layout, piece[0])]
        self.views = {other: t for other, t in self.views.items() if not _overlaps(layout, other)}
        self.pieces.append((layout, tensor))
        self.views[layout] = tensor

    def write_beneath(self, layout: Layout | None, tensor: Tensor) -> None:
        """Note what a layout held before the tape began, beneath all that was written since."""
        if not any(_overlaps(layout, other) for other, _ in self.pieces):
            self.views[layout] = tensor
        self.pieces.insert(0, (layout, tensor))

    def pieces_under(
        self, layout: Layout | None
    ) -> tuple[list[tuple[Layout | None, Tensor]], bool]:
        """The pieces that a layout may read, in order, and whether they are sure to fill it."""
        found = []
        for piece in reversed(self.pieces):
            if _overlaps(layout, piece[0]):
                found.append(piece)
                if _covers(piece[0], layout):
                    return found[::-1], True
        return found[::-1], False

    def at_start(self, layout: Layout | None, copies_memory: bool) -> torch.Tensor:
        """What a layout held before the tape began. It is a copy if `copies_memory` asks."""
        external = self.external
        assert external is not None
        if layout is None or external.storage is None:
            contents = next(iter(external.saved.values()), external.tensor).detach()
            return contents.clone() if copies_memory else contents
        if self._start is None:
            self._start = (
                external.storage.clone() if copies_memory or external.saved else external.storage
            )
            if external.saved:
                external.restore(self._start)
        return layout.over(self._start)


def _overlaps(first: Layout | None, second: Layout | None) -> bool:
    return first is None or second is None or first == second or first.overlaps(second)


def _covers(outer: Layout | None, inner: Layout | None) -> bool:
    return outer is None or (inner is not None and outer.covers(inner))


class TapeMemory(NodeFactory):
    """Makes a recorded graph's nodes, and knows which tensor holds each part of the memory."""

    def __init__(self, recording: TapeRecording) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.storages: dict[Key, StorageState] = {}
        self.feeds: dict[Tensor, Value] = {}
        #: For each of the graph's variables, the program's tensor and its value before the call.
        self.variables: dict[State, tuple[NamedTensor, Value]] = {}
        #: By a variable's name, the graph's tensor for its value before the call.
        self.starts: dict[str, Tensor] = {}
        #: By a variable's or a gradient's name, its last value, if the call made or changed it.
        self.ends: dict[str, Tensor] = {}
        #: By a gradient's name, what `.grad` held before the call.
        self.old_gradients: dict[str, Tensor] = {}
        #: The memory that each input and each variable stands for.
        self.externals: dict[Tensor, ExternalInput] = {}
        #: What leaves the call, besides its outputs.
        self.results: list[Tensor] = []
        #: The lines and the module of the event that is being read.
        self.where: dict[str, Any] = {}
        #: Describes the latest collective. Each input that it filled gets a node like it.
        self.last_collective: Node | None = None
        #: The named tensors that lie in each storage.
        self.named_by_key: dict[Key, list[tuple[NamedTensor, Ref]]] = {}
        self._recording = recording
        self._named_by_id = {id(named.tensor): named for named in recording.names.tensors}
        for named in recording.names.tensors:
            ref = ref_of(named.tensor)
            self.named_by_key.setdefault(ref[0], []).append((named, ref))

    def node(self, name: str, op: str, examples: Sequence[Any], **fields: Any) -> Node:
        """Add a node, at the lines and in the module of the event that is being read."""
        node = super().node(name, op, examples, **{**self.where, **fields})
        for tensor in node.outputs:
            # To repair a call that failed, a value of another shape may have to be injected.
            tensor.declared, tensor.may_hold_mask = self._recording.error is None, True
        self.nodes.append(node)
        return node

    def value(self, ref: Ref) -> Tensor:
        """The tensor that holds what a `Ref` reads at this point. It may take a new node."""
        storage, layout = self.storages.setdefault(ref[0], StorageState()), layout_in(ref)
        if layout not in storage.views:
            pieces, is_filled = storage.pieces_under(layout)
            if storage.external is not None and not is_filled:
                storage.write_beneath(layout, self._source(storage, layout, None))
                pieces, _ = storage.pieces_under(layout)
            if layout not in storage.views:
                assert layout is not None
                compute: Kernel = ViewKernel(
                    layout, [each for each, _ in pieces if each is not None]
                )
                if layout.bytes and not (pieces or storage.has_grown):
                    compute = cannot_replay("it reads memory that no op has written")
                inputs = [tensor for _, tensor in pieces]
                node = self.node(
                    "view", "view", [layout], inputs=inputs, compute=compute, meaning="view"
                )
                if len(pieces) > 1:
                    # Writes of the same values to other elements make another node.
                    node.attrs = {"places": [[p.offset, *p.strides] for p, _ in pieces if p]}
                node.forward = inputs[-1].node.forward if inputs else None
                # A view with no gaps replaces its pieces, so that the next read has fewer inputs.
                if layout.covers(layout._replace(shape=(1,), strides=(1,))) and len(pieces) > 1:
                    storage.write(layout, node.outputs[0])
                storage.views[layout] = node.outputs[0]
        return storage.views[layout]

    def add_external(self, external: ExternalInput) -> None:
        """Add the inputs and variables that stand for memory which the tape did not make."""
        key, layout = external.ref[0], layout_in(external.ref)
        storage = self.storages[key] = StorageState(external)
        known = (
            {}
            if external.is_received
            else {layout_in(ref): n for n, ref in self.named_by_key.get(key, ())}
        )
        # A parameter may have been given other memory since, by an assignment to its `.data`.
        if (named := self._named_by_id.get(id(external.tensor))) and not external.is_received:
            known.setdefault(layout, named)
        if not any(each is None or layout is None or each.covers(layout) for each in known):
            storage.write_beneath(layout, self._source(storage, layout, None))
        for each, named in known.items():
            storage.views[each] = tensor = self._source(storage, each, named)
            storage.pieces.append((each, tensor))

    def _source(
        self, storage: StorageState, layout: Layout | None, named: NamedTensor | None
    ) -> Tensor:
        """The placeholder, variable or collective that stands for part of an external input."""
        assert storage.external is not None
        value = storage.at_start(layout, self._recording.copies_memory)
        example = layout or value
        nowhere = {"trace": (), "module": "", "forward": None}
        if storage.external.is_received:
            sent = self.last_collective
            assert sent is not None
            where = {"trace": sent.trace, "module": sent.module, "forward": None}
            fields = {"inputs": sent.inputs, "meaning": "collective", **where}
            return self.node(
                sent.name, sent.op, [example], compute=ConstantKernel([value]), **fields
            ).outputs[0]
        if named is None or named.kind == "gradient":
            name = (
                f"{named.name}/before"
                if named
                else self._recording.names.locals.get(id(storage.external.tensor))
            )
            node = self.node(
                name or "input", "placeholder", [example], role=Role.PLACEHOLDER, **nowhere
            )
            self.feeds[node.outputs[0]] = value
            if named is not None:
                self.old_gradients[named.name] = node.outputs[0]
            self.externals[node.outputs[0]] = storage.external
            storage.sources.append(node.outputs[0])
            return node.outputs[0]
        nowhere["module"] = named.module
        state = self.variable(named.name, named.kind, example, named.tensor, **nowhere)
        assert state.tensor is not None
        tensor = self.starts[named.name] = state.tensor
        self.externals[tensor] = storage.external
        tensor.may_hold_mask = not named.tensor.requires_grad
        self.variables[state] = named, value
        return tensor

    def name_value(self, named: NamedTensor, ref: Ref) -> None:
        """Name the final value of a gradient, or of a variable that this call created."""
        if named.kind != "gradient" and named.name in self.starts:
            return
        tensor = self.alias(self.value(ref), named.name, named.module)
        tensor.may_hold_mask = named.kind in ("buffer", "state")
        tensor.is_buffer = named.kind == "buffer"
        self.ends[named.name] = tensor
        self.storages[ref[0]].write(layout_in(ref), tensor)
        self.results.append(tensor)

    def add_updates(self) -> None:
        """Add an update for each changed variable. Other memory that was written is a result."""
        self.where = {}
        for state, (named, _) in self.variables.items():
            ref = ref_of(named.tensor if named.successor is None else named.successor)
            if self.starts[named.name] is not state.tensor or ref[0] not in self.storages:
                continue
            if (value := self.value(ref)) is not state.tensor:
                self.ends[named.name] = value
                update = self.update(state, value, replace_variable)
                if stepped := self._recording.names.settings.get(named.name):
                    # So that the prompt shows them with the node.
                    update.attrs = {"optimizer": stepped[0], **stepped[1]}
        for key, storage in self.storages.items():
            external = storage.external
            if external is not None and key not in self.named_by_key:
                self.results += [
                    self.zeroed(
                        self.value(ref), unchanged_nonfinite(external.saved[ref], now), "written"
                    )
                    for ref, now in written_parts(external)
                ]

    def zeroed(self, value: Tensor, places: torch.Tensor | None, name: str) -> Tensor:
        """A value with zeros where `places` is true, so that NaNs there are no finding."""
        if places is None:
            return value
        return self.node(
            name,
            "identity",
            [self.examples[value]],
            inputs=[value],
            compute=ZeroingKernel(places),
            trace=value.node.trace,
        ).outputs[0]


def last_writes(
    events: Sequence[Any], named: Mapping[Key, list[tuple[NamedTensor, Ref]]], used_at: int
) -> dict[int, list[tuple[NamedTensor, Ref]]]:
    """The named tensors, by the position of the last event that made or changed each.

    Writes to a gradient after it was applied, from the event `used_at` on, do not count.
    """
    last: dict[str, tuple[int, NamedTensor, Ref]] = {}
    seen: set[Key] = set()
    for position, event in enumerate(events):
        changed: list[Ref] = []
        op = plain_name(event.facts.name) if isinstance(event, TapeEntry) else ""
        is_after_use = op == "zero" or op.startswith("_fused_")
        is_after_use |= position >= used_at and bool(op) and event.gradient_of is None
        if isinstance(event, ExternalInput):
            seen.add(event.ref[0])
            for each, _ in named.get(event.ref[0], ()):
                last.pop(each.name, None)
            changed = [event.ref] if event.is_received else []
        elif isinstance(event, TapeEntry) and event.error is None:
            changed = [ref for ref in refs_in(event.result) if ref[0] not in seen]
            changed += written_refs(event)
            seen.update(ref[0] for ref in changed)
        for ref in changed:
            written = layout_in(ref)
            for each, own in named.get(ref[0], ()):
                layout = layout_in(own)
                if is_after_use and each.kind == "gradient" and each.name in last:
                    # The gradient is what it was when a step took it, or before it was cleared.
                    continue
                if written is None or layout is None or written.overlaps(layout):
                    last[each.name] = position, each, own
    by_position: dict[int, list[tuple[NamedTensor, Ref]]] = {}
    for position, each, own in last.values():
        by_position.setdefault(position, []).append((each, own))
    return by_position
