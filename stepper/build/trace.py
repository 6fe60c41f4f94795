"""The user's call stack, for a node to remember."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from stepper.sources import SourceLine, is_plumbing


class Traces:
    """Nodes made from the same place share one trace."""

    def __init__(self) -> None:
        # Code is slow to hash, so its id is the key. Keeping the code keeps that id its own.
        self._known: dict[tuple[int, ...], tuple[tuple[SourceLine, ...], list[CodeType]]] = {}

    def capture(self) -> tuple[SourceLine, ...]:
        """The lines that led to this call, outermost first, without stepper's own."""
        frames, places = [], list[int]()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and is_plumbing(frame.f_code.co_filename):
            frame = frame.f_back
        while frame is not None:
            frames.append(frame)
            places += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        key = tuple(places)
        if key not in self._known:
            users = (f for f in reversed(frames) if not is_plumbing(f.f_code.co_filename))
            trace = (SourceLine(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in users)
            self._known[key] = tuple(trace), [each.f_code for each in frames]
        return self._known[key][0]
