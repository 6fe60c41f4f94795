"""Steps, opening and plain runs on native chains, and the time to start."""

import compileall
import contextlib
import io
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np

import stepper as st
from benchmarks.measuring import Row, medians, megabytes, ratio, seconds, timed, timing
from stepper.analysis.filters import Filters
from stepper.engine.backend import Backend
from stepper.graph import Graph, Node, Pass, Role, Tensor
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


def counting_loop(passes, size, add_one=lambda x: (x + 1,)):
    """A session whose one output is `size` zeros, after a loop has added 1 in each pass."""

    def add(graph, name, *inputs, **fields):
        node = Node(name, name.title(), inputs, **fields)
        node.outputs = [Tensor(f"{name}:0", node, dtype=np.dtype("float32"))]
        return graph.add(node).outputs[0]

    def rule(x):
        for number in range(passes):
            (x,) = yield Pass(body, [x], number)
        return [x]

    graph, body = Graph(), Graph("body")
    body.inputs = [add(body, "carried", role=Role.PLACEHOLDER)]
    body.outputs = [add(body, "next", *body.inputs, compute=add_one)]
    zeros = add(graph, "zeros", role=Role.CONSTANT, compute=lambda: (np.zeros(size, np.float32),))
    graph.outputs = [add(graph, "loop", zeros, rule=rule, bodies=[body])]
    return st.Session(backend=Backend(graph))


def walking_back(passes, size, limit, clock):
    """Measures `back`, node by node, from the end of a loop's last pass to its entry."""

    def measure():
        with st.NodeStepper(counting_loop(passes, size), memory_limit=limit) as stepper:
            stepper.step(2 * passes + 1)
            return clock(lambda: [stepper.back() for _ in range(2 * passes)])

    return measure


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def going_back():
    for name, size, limit in (("", 4, None), (" of 40 kB under 1 MB", 10_000, 1_000_000)):
        walks = (walking_back(passes, size, limit, cpu_seconds) for passes in (1_000, 100))
        ours, theirs = medians(*walks, rounds=7)
        yield ratio(f"`back` through 1,000 passes{name}", ours, "100 passes", theirs, 13)
    peak = walking_back(1_000, 100_000, 16_000_000, peak_bytes)()
    yield ratio("Memory for `back` through 400 MB of passes", peak, "the limit", 16e6, 1, megabytes)


def opened(graph, y):
    return st.NodeStepper(st.Session(graph), y)


def prompt(stepper):
    repl = Repl(Filters(), Settings(), reads_input=False, fancy=False)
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
    yield from going_back()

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
