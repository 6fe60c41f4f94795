"""What `stepper diff` of two programs needs, as their calls grow in number."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measuring import megabytes, ratio, resident

# With its Adam state the model has 3 MB, so each call that was kept would show.
SCRIPT = """
import sys, torch
from torch import nn
torch.manual_seed(0)
steps, divides = int(sys.argv[1]), sys.argv[2]
model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(steps):
    x = torch.randn(32, 512)
    y = model(x) / 21 if divides == "once" else model(x) / 3 / 7
    optimizer.zero_grad()
    (y - x.mean(1, keepdim=True) / 21).square().mean().backward()
    optimizer.step()
"""


def peak(*arguments):
    """The sum of the peaks of the command's three processes, in bytes. They must agree."""
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        command = [sys.executable, "-m", "stepper", "diff", script, *map(str, arguments)]
        with psutil.Popen(command, stdout=sys.stderr) as running:
            while running.poll() is None:
                with suppress(psutil.Error, OSError, StopIteration):
                    for process in (running, *running.children()):
                        peaks[process.pid] = resident(pid=process.pid)
                with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    running.wait(0.05)
    assert running.returncode == 0 and len(peaks) == 3
    return sum(peaks.values())


def rows():
    few, many = (peak("--", steps, "once") for steps in (100, 2000))
    measure = "Peak memory of `diff` on a script run twice, 2,000 calls"
    yield ratio(measure, many, "100 calls", few, 1.05, megabytes)
    few, many = (peak("--", steps, "once", "--", steps, "twice") for steps in (10, 60))
    measure = "Peak memory of `diff` on programs that round differently, 60 calls"
    yield ratio(measure, many, "10 calls", few, 1.05, megabytes)
