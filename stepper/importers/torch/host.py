"""Takes over the calls of a PyTorch module in a running program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepper.engine.host import Host, OnCall, PendingCall, replaced
from stepper.engine.session import Session


class TorchHost(Host):
    """Whatever is done with a call is undone, since the module's own call follows."""

    @contextmanager
    def watching(self, on_call: OnCall, module_class: str | None) -> Iterator[None]:
        native_call, busy = torch.nn.Module.__call__, False

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal busy

            def start(**how: Any) -> Any:
                from stepper.importers.torch.formats import load

                return Session(undo.enter_context(load(module, args, kwargs).restored())).start(
                    **how
                )

            if type(module).__name__ == module_class and not (
                torch.compiler.is_compiling() or busy
            ):
                busy = True
                try:
                    with ExitStack() as undo:
                        on_call(PendingCall.beside(start))
                finally:
                    busy = False
            return native_call(module, *args, **kwargs)

        # torch's global hooks do not see keyword arguments.
        with replaced(torch.nn.Module, "__call__", call):
            yield


HOST = TorchHost()
