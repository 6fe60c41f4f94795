"""Steps, opening and plain runs on native chains, and the time to start."""

import compileall
import contextlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np

import stepper as st
from benchmarks.measuring import Row, medians, ratio, seconds, timed, timing
from stepper.analysis.filters import Filters
from stepper.prompt.calls import StoppedCall
from stepper.prompt.settings import Settings
from stepper.repl import Repl

X = np.ones(4, np.float32)


def chain(length):
    with st.Graph().as_default() as graph:
        y = x = st.constant(X)
        for _ in range(length - 1):
            y = st.add(y, x)
    return graph, y


def opened(graph, y):
    return st.NodeStepper(st.Session(graph), y)


def prompt(stepper):
    repl = Repl(Filters(), Settings(), reads_input=False)
    repl.attach(StoppedCall(1, stepper))
    return repl


def quietly(work):
    with contextlib.redirect_stdout(io.StringIO()):
        return work()


def stepping(stepper, step):
    """Times steps in the middle of the graph."""
    stepper.step(len(stepper.sorted_nodes()) // 2)

    def measure():
        took = quietly(lambda: timed(lambda: [step() for _ in range(200)]))
        stepper.back(200)
        return took / 200

    return measure


def rows():
    small, middle, large = chain(1_000), chain(10_000), chain(100_000)

    def by_call(graph):
        stepper = opened(*graph)
        return stepping(stepper, stepper.step)

    def by_command(graph):
        repl = prompt(opened(*graph))
        return stepping(repl.call.stepper, lambda: repl.onecmd_plus_hooks("step"))

    for name, make in (("One `step()`", by_call), ("One `step` command", by_command)):
        ours, theirs = medians(make(large), make(small))
        yield ratio(f"{name}, 100,000 nodes", ours, "1,000 nodes", theirs, 1.5)

    ours, theirs = medians(
        timing(lambda: opened(*large)), timing(lambda: opened(*middle)), rounds=9
    )
    yield ratio("Opening 100,000 nodes", ours, "10,000 nodes", theirs, 13)

    def numpy_loop():
        y = X
        for _ in range(9_999):
            y = np.add(y, X)

    sess = st.Session(middle[0])
    ours, theirs = medians(timing(lambda: sess.run(middle[1])), timing(numpy_loop), rounds=31)
    yield ratio("`Session.run`, 10,000 tiny ops", ours, "a numpy loop", theirs, 5)

    yield from looking(large)

    def process(*arguments):
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        return timing(lambda: subprocess.check_call([sys.executable, *arguments], **quiet))

    # As pip does when it installs.
    compileall.compile_dir(Path(st.__file__).parent, quiet=1)
    example = Path(__file__).parents[1] / "examples/opt_graph.py"
    ours, theirs = medians(
        process("-m", "stepper", example), process("-c", "import numpy, networkx, cmd2")
    )
    yield ratio(
        "`opt_graph.py`, start to exit", ours, "importing numpy, networkx and cmd2", theirs, 1.3
    )


def looking(large):
    repl = prompt(opened(*large))
    repl.call.stepper.cont()
    repl.call.stepper.override_tensor(large[1], np.zeros((1 << 14, 1 << 14), np.float32))
    looks = {
        "`lt`, 100,000 nodes": lambda: repl.onecmd_plus_hooks("lt"),
        "Tab completion, 100,000 nodes": lambda: repl.complete("Add_9999", "pt Add_9999", 3, 11),
        "`pt` of 1 GB": lambda: repl.onecmd_plus_hooks(f"pt {large[1].name}"),
    }
    for name, look in looks.items():
        (took,) = quietly(lambda look=look: medians(timing(look), rounds=5))
        yield Row(name, seconds(took), "", "", "≤ 100 ms", took <= 0.1)
