"""Work that Ctrl-C must not leave half done."""

from __future__ import annotations

from collections.abc import Callable


def despite_interrupts(work: Callable[[], object]) -> None:
    """Do `work` to its end, and only then pass on a Ctrl-C that came meanwhile.

    An interrupt starts it again, so it must be short, and safe to repeat from any point.
    """
    interrupt = None
    while True:
        try:
            work()
            break
        except KeyboardInterrupt as caught:
            interrupt = caught
    if interrupt is not None:
        raise interrupt
