"""What a recorded op's node says of it: its lines, its forward op, its name and its attributes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from stepper.engine.traits import GENERATOR
from stepper.graph import Node
from stepper.importers.torch import ops, traits
from stepper.importers.torch.recording.ended import Recording
from stepper.importers.torch.recording.events import Entry, refs_in
from stepper.importers.torch.recording.places import called_in, lines_of
from stepper.sources import belongs_to, read_markers

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_MOST_LEVELS = 8


class Places:
    """Where each op is. One that autograd ran is where its forward op is."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._forward: dict[int, Node] = {}
        self._last: Entry | None = None
        #: Autograd's numbers for the op that is being read.
        self._numbers = range(0)

    def enter(self, entry: Entry) -> dict[str, Any]:
        """Go on to the next op. Returns the fields of its node that say where it is."""
        first, last = entry.number - 1, self._last
        # Each level of `torch.func.grad` takes a number. Those after a write may be that write's.
        if last and not last.facts.writes and entry.number - last.number <= _MOST_LEVELS:
            first = min(first, last.number)
        self._last, self._numbers = entry, range(first, entry.number)
        return self._of(entry)

    def note(self, entry: Entry, node: Node) -> None:
        """Take in an op's node, whose gradient may follow."""
        for number in self._numbers if entry.gradient_of is None or entry.has_grad_enabled else ():
            # The gradient of a gradient belongs to the same forward op.
            self._forward.setdefault(number, node.forward or node)

    def _of(self, entry: Entry) -> dict[str, Any]:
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


def meaning_of(entry: Entry) -> str:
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


def draw_of(entry: Entry) -> dict[str, str]:
    """For an op that drew random numbers, the attribute that tells its generator's states apart."""
    # Attention counts as random even where it drops nothing.
    names = entry.facts.argument_names
    is_idle = "dropout_p" in names and not attributes(entry).get("dropout_p")
    if entry.draw is None or is_idle:
        return {}
    return {GENERATOR: hashlib.blake2b(entry.draw[1].numpy().data, digest_size=6).hexdigest()}


def cuts_gradient(entry: Entry, last_place: Any) -> bool:
    """Whether it is the program's own `detach`. Autograd's come with the op that they save for."""
    if entry.facts.name != "detach" or entry.gradient_of is not None or entry.place == last_place:
        return False
    lines = lines_of(entry.place)
    return entry.has_grad_enabled and bool(lines) and not belongs_to(lines[-1].file, "torch")


def attributes(entry: Entry) -> dict[str, Any]:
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
