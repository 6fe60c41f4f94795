"""Timing things in turn, measuring memory in a fresh process, and the table's rows."""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    ours: str
    against: str
    result: str
    target: str
    met: bool

    def show(self) -> bool:
        """Prints the row, and returns whether it missed."""
        print(f"| {' | '.join(self[:5])} | {'met' if self.met else '**missed**'} |", flush=True)
        return not self.met


def seconds(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.3g} µs"
    return f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"


def megabytes(value: float) -> str:
    return f"{value / 1e6:.0f} MB"


def ratio(measure, ours, peer, theirs, most, unit=seconds) -> Row:
    against = f"{peer}: {unit(theirs)}"
    return Row(
        measure, unit(ours), against, f"{ours / theirs:.2f}×", f"≤ {most}×", ours <= most * theirs
    )


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(*contenders: Callable[[], float], rounds: int = 15) -> list[float]:
    """Each contender returns a time. They take turns, and a first round warms them up."""
    samples = []
    for _ in range(rounds + 1):
        gc.collect()
        samples.append([contender() for contender in contenders])
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def timing(work: Callable[[], object], per: int = 1) -> Callable[[], float]:
    return lambda: timed(work) / per


def resident(kind: str = "VmHWM", pid: int | str = "self") -> int:
    """Bytes of a process in memory: at their peak, or with "VmRSS" now. Linux only."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(kind))


def in_own_process(function: Callable[..., float], *arguments: object) -> float:
    """What a module-level function returns when a fresh Python calls it."""
    call = f"{function.__name__}(*{arguments!r})"
    code = f"from {function.__module__} import {function.__name__}; print({call})"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], text=True, stdin=subprocess.DEVNULL
    )
    return float(printed.split()[-1])


def minilm_path() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch: int, length: int) -> dict:
    import numpy as np

    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
