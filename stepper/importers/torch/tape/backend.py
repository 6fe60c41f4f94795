"""A recorded call, which replays from the values that it began with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from stepper.closure import reach, upstream
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.engine.traits import traits_of
from stepper.errors import OpError, UnimplementedError
from stepper.graph import Node, Tensor, Value
from stepper.importers.torch.kernels import cannot_replay, identity
from stepper.importers.torch.layouts import write
from stepper.importers.torch.tape.builder import TapeBuilder
from stepper.importers.torch.tape.recording import TapeRecording
from stepper.importers.torch.tensors import matches_fingerprint
from stepper.importers.torch.values import TorchValues
from stepper.saving.saver import ReplayBackend


class RecordedBackend(ReplayBackend, TorchValues):
    """The backend of a recorded call. Every run starts from the values that the call began with.

    No run changes the program's own tensors. Only `write_back` does.
    """

    def __init__(self, recording: TapeRecording, name: str = "") -> None:
        with torch.no_grad():
            builder = TapeBuilder(recording, name)
        super().__init__(builder.graph, builder.memory.examples)
        self.example_feeds = builder.memory.feeds
        #: The node that the call ended at, if an op's failure ended it.
        self.failed = builder.failed
        self.starts = {state: value for state, (_, value) in builder.memory.variables.items()}
        #: The tape's op or memory behind each tensor, by which `TapeChecksums` finds its checksum.
        self.made_by, self.externals = builder.made_by, builder.memory.externals
        self._by_id = {id(named.tensor): named for named in recording.names.tensors}
        self._storages = {} if recording.copies_memory else builder.memory.storages
        if builder.fingerprints:
            self._refuse_what_differs(builder.fingerprints)
        if builder.skipped_nans:
            self._keep_faulty_nans(builder.skipped_nans)

    def resolve(self, key: Any) -> Any:
        """A parameter, a buffer or a gradient of the program's stands for its node."""
        return super().resolve(self._by_id[id(key)].name if id(key) in self._by_id else key)

    def _refuse_what_differs(self, fingerprints: Mapping[Tensor, torch.Tensor | None]) -> None:
        """Replay once. The first op that gives other values than it really did is made to fail."""

        def differs(frame: Frame, node: Node) -> bool:
            for tensor in filter(fingerprints.__contains__, node.outputs):
                if not matches_fingerprint(fingerprints[tensor], frame.value(tensor)):
                    node.compute = cannot_replay(
                        "it gave the program other values. It is not deterministic, or it reads "
                        "memory that is uninitialized or was written from outside torch"
                    )
                    return True
            return False

        try:
            Session(self).start().trial(muted=True).advance(differs)
        except OpError as error:
            if error.op is not self.failed and not isinstance(error, UnimplementedError):
                error.op.compute = cannot_replay(error.reason)

    def _keep_faulty_nans(self, zeroings: Sequence[Node]) -> None:
        """Replay once, and switch off each of these nodes that would hide a real fault.

        They zero the NaNs that the program gave to a function such as `np.nanmean`. That is right
        for a missing metric, such as the 0 / 0 of a class with no samples. But the program may also
        print or save the array, unseen. So a NaN from any other source, or one that went through a
        module, stays a result.
        """
        before, faulty = upstream(zeroings), set[Tensor]()

        def note_faulty(frame: Frame, node: Node) -> bool:
            for tensor in node.outputs if node in before else ():
                if self.all_finite(frame.value(tensor)):
                    continue
                entry, _ = self.made_by.get(tensor, (None, None))
                inputs = [each for each in node.inputs if not self.all_finite(frame.value(each))]
                is_passed_on = bool(inputs) and faulty.isdisjoint(inputs)
                is_missing = is_passed_on or (not inputs and _may_mean_missing(node, frame))
                if not is_missing or (entry and entry.module is not None):
                    faulty.add(tensor)
            return False

        with suppress(OpError):
            Session(self).start().trial(muted=True).advance(note_faulty)
        for node in zeroings:
            if node.inputs[0] in faulty:
                node.compute = identity

    def write_back(self, run: Run) -> list[Value]:
        """Write what a finished run's injections changed into the program's own tensors.

        Returns the outputs of the op that had failed, if one had.
        """
        root, injected = run.root, run.context.overrides.get((), {})
        changed = reach(injected, lambda t: [out for node in t.consumers for out in node.outputs])
        with torch.inference_mode():
            for key, storage in self._storages.items():
                if (owner := key()) is None:
                    continue
                views = [(layout, t) for layout, t in storage.views.items() if t in injected]
                pieces = (
                    storage.pieces if changed.intersection(t for _, t in storage.pieces) else []
                )
                values = [
                    (layout, root.value(t).clone()) for layout, t in (*pieces, *views) if t.name
                ]
                for layout, value in values:
                    target = owner if layout is None else layout.over(owner)
                    if isinstance(target, torch.Tensor) and target.shape == value.shape:
                        write(target, value)
        return [root.value(tensor).clone() for tensor in self.failed.outputs] if self.failed else []


def _may_mean_missing(node: Node, frame: Frame) -> bool:
    """Whether a node made its NaN as `0 / 0`, as the mean of no elements, or as a constant."""
    if node.op_kind == "mean":
        return not frame.value(node.inputs[0]).numel()
    if node.op_kind == "div":
        return not frame.value(node.outputs[0]).isinf().any()
    return not node.inputs or traits_of(node).fills
