"""The values inside a composite op, such as attention, which an export has as nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepper.graph import Value
from stepper.importers.torch import ops
from stepper.importers.torch.private import TorchDispatchMode
from stepper.importers.torch.tensors import to_numpy


def parts_of(call: Callable[[], object]) -> list[tuple[str, Value]]:
    seen: list[tuple[str, Value]] = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                # A copy, since a later part may work in place.
                seen.append((ops.meaning(op), to_numpy(result.clone())))
            return result

    with sdpa_kernel(SDPBackend.MATH), Recorder():  # type: ignore[no-untyped-call]
        call()
    return seen
