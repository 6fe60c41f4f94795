"""The other processes of a distributed program."""

from __future__ import annotations

import time
from contextlib import suppress

import torch

from stepper.importers.torch import private

# A launcher ends every rank as soon as one ends. One that only received a NaN must not end before
# the rank that made it has found it, which can take long. The other way round matters less.
_WAIT_FOR_THE_ORIGIN, _WAIT_FOR_RECEIVERS = 300.0, 5.0
_REPORTED, _FOUND = "stepper/reported", "stepper/found"


def rank() -> int | None:
    """This process's rank, if it is one of several."""
    is_one = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        torch.distributed.get_rank() if is_one and torch.distributed.get_world_size() > 1 else None
    )


def wait_for_the_others(was_received: bool) -> None:
    """Having shown a finding, give the other ranks time to show theirs."""
    if rank() is None:
        return
    # The store goes when the rank that serves it does, and then there is nothing to wait for.
    with suppress(RuntimeError):
        store, began = private.shared_store(), time.monotonic()
        store.add(_REPORTED, 1)
        store.add(_FOUND, int(not was_received))
        while store.add(_REPORTED, 0) < torch.distributed.get_world_size():
            if time.monotonic() - began > (
                _WAIT_FOR_RECEIVERS if store.add(_FOUND, 0) else _WAIT_FOR_THE_ORIGIN
            ):
                return
            time.sleep(0.05)
