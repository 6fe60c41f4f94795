"""`check` over a folder of feeds: two workers against one, and memory over many files."""

import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import psutil

from benchmarks.measuring import Row, megabytes, minilm_path, tokens
from stepper.cli import parse
from stepper.cli.check import check_feed
from stepper.cli.data_sets import DataSet, report_on
from stepper.cli.models import ModelFiles


def reports(model, folder, jobs):
    """Yields once for each file that is checked."""
    data_set = DataSet(
        ModelFiles(parse(["check", str(model), f"--feeds={folder}", f"--jobs={jobs}"]))
    )
    with data_set:
        for _, report in data_set.results(partial(report_on, check_feed), data_set.files):
            assert report.ok
            yield


def files_a_second(folder, jobs):
    # The first files wait for the workers to start and to open the model.
    times = [time.perf_counter() for _ in reports(minilm_path(), folder, jobs)][20:]
    return (len(times) - 1) / (times[-1] - times[0])


def family_memory():
    this = psutil.Process()
    return sum(each.memory_info().rss for each in (this, *this.children(recursive=True)))


def rows():
    os.environ["OMP_NUM_THREADS"] = "1"
    with TemporaryDirectory() as folder:
        for number in range(140):
            np.savez(Path(folder, f"{number}.npz"), **tokens(2, 128))
        one, two = (files_a_second(folder, jobs) for jobs in (1, 2))
    yield Row(
        "`check --jobs 2`, MiniLM, 2×128",
        f"{two:.1f} files/s",
        f"`--jobs 1`: {one:.1f} files/s",
        f"{two / one:.2f}×",
        "≥ 1.6×",
        two >= 1.6 * one,
    )

    text = '<ir_version: 10, opset_import: ["" : 18]> g (float[N] x) => (float[N] y) {y = Exp (x)}'
    with TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(text), model := Path(folder, "m.onnx"))
        for number in range(10_000):
            np.savez(Path(folder, f"{number}.npz"), x=np.zeros(10_000, np.float32))
        counts = enumerate(reports(model, folder, 2), 1)
        early, late = (family_memory() for count, _ in counts if count in (1_000, 10_000))
    yield Row(
        "Memory of all processes after 10,000 files of 40 kB, `--jobs 2`",
        megabytes(late),
        f"after 1,000: {megabytes(early)}",
        f"{late / early:.2f}×",
        "≤ 1.1×",
        late <= 1.1 * early,
    )
