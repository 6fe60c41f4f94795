"""Follows the NaNs that a program takes out of torch, to see whether numpy leaves them out.

`np.nanmean` and its like cannot be patched, as other libraries know them by their identity. So
they are seen by a profile function, which is set only while some NaNs are unaccounted for.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from stepper.importers.torch.layouts import is_dense
from stepper.importers.torch.screen import Screen
from stepper.internal_errors import guard
from stepper.sources import belongs_to


@dataclass(eq=False)
class NansRead:
    """The NaNs in a tensor that Python has read, and whether numpy has skipped them since."""

    #: True for each element that is a NaN.
    places: torch.Tensor
    are_skipped: bool = False


def nans_in(tensor: torch.Tensor) -> NansRead | None:
    """The NaNs in a tensor that is being read, if any. The read costs a sync in any case."""
    if not (is_dense(tensor) and tensor.is_floating_point() and tensor.itemsize > 1):
        return None
    return NansRead(tensor.isnan()) if Screen.of([tensor]).has_nan else None


def watch_numpy(
    reads: Sequence[NansRead], caller: FrameType, is_wanted: Callable[[], bool]
) -> None:
    """Mark each read whose NaNs reach a function such as `np.nanmean`. `caller` made the last."""
    frame: FrameType | None = caller
    while frame and any(belongs_to(frame.f_code.co_filename, each) for each in ("torch", "numpy")):
        # The function may have been given the tensor itself.
        reads[-1].are_skipped |= _skips_nans(frame)
        frame = frame.f_back
    waiting = {read: read.places.cpu().numpy() for read in reads if not read.are_skipped}

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _skips_nans(frame):
            with guard:
                given = _nan_pattern(frame.f_locals[frame.f_code.co_varnames[0]])
            for read, places in [*waiting.items()]:
                # By their pattern, since the numbers may have been scaled or stacked on the way.
                if places.tobytes() in given and not all(given):
                    read.are_skipped = True
                    del waiting[read]
        if not (waiting and is_wanted()):
            sys.setprofile(None)

    # A profiler of the program's own is left in its place.
    if getattr(sys.getprofile(), "__code__", sys.getprofile()) in (None, on_event.__code__):
        sys.setprofile(on_event)


def _skips_nans(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name.startswith("nan") and belongs_to(code.co_filename, "numpy")


def _nan_pattern(value: Any) -> bytes:
    """A byte for each element, which is 1 for a NaN."""
    # If it is no array of numbers, that is for the function itself to say.
    with suppress(TypeError, ValueError, RuntimeError):
        return bytes(np.isnan(np.asarray(value)).tobytes())
    return b""
