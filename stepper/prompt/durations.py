"""Ranges of time as the user types them: `>1ms`, `<=50us` or `[100us, 2ms)`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from stepper.errors import StepperError

_TIME = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(us|ms|s|)\s*"
_PER_SECOND = {"": 1e6, "us": 1e6, "ms": 1e3, "s": 1.0}
_TESTS = {
    **dict.fromkeys((">", "("), operator.gt),
    **dict.fromkeys((">=", "["), operator.ge),
    **dict.fromkeys(("<", ")"), operator.lt),
    **dict.fromkeys(("<=", "]"), operator.le),
}


def duration_filter(text: str) -> Callable[[float], bool]:
    """Tells whether a number of seconds is in a range. A time with no unit is in microseconds."""
    if one := re.fullmatch(rf"([<>]=?){_TIME}", text):
        bounds = [one.group(1, 2, 3)]
    elif two := re.fullmatch(rf"([\[(]){_TIME},{_TIME}([\])])", text):
        bounds = [two.group(1, 2, 3), two.group(6, 4, 5)]
    else:
        raise StepperError(f"Bad range of time {text}. Write >1ms, <50us or [100us, 2s].")
    limits = [(_TESTS[sign], float(size) / _PER_SECOND[unit]) for sign, size, unit in bounds]
    if limits[0][1] > limits[-1][1]:
        raise StepperError(f"Bad range of time {text}: it ends before it starts.")
    return lambda seconds: all(test(seconds, limit) for test, limit in limits)
