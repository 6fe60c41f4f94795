"""Ctrl-C, at a chosen line of stepper's own code."""

import sys
from pathlib import Path

import stepper as st

PACKAGE = str(Path(st.__file__).parent)


def interrupt_at(count, work):
    """Raises KeyboardInterrupt at the `count`-th line that `work` runs. Says if it got that far."""

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        count -= event == "line"
        if not count:
            # Python stops tracing when a trace function raises.
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return not count
