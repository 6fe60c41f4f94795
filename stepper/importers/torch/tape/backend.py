"""A recorded call, which replays from the values that it began with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepper.closure import reach
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import OpError, UnimplementedError
from stepper.graph import Node, Tensor, Value
from stepper.importers.torch.kernels import cannot_replay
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
