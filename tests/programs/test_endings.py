"""Nothing is lost when a finding, `quit` or a signal ends a program. Each needs a process."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.support import ROOT

HEAD = """
import atexit, multiprocessing as mp, os, signal, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import stepper as st, stepper.programs.pending_writes as saves
saves.PATIENCE, saves._GAP = 1.0, 0.2
fork = mp.get_context("fork")
def root(value):
    with st.Session(st.Graph()) as sess:
        sess.run(st.sqrt(st.constant(float(value), name="x"), name="root"))
def save(delay=0):
    time.sleep(delay)
    with open("part", "wb", buffering=0) as file:
        for _ in range(8):
            file.write(bytes(1)), time.sleep(0.2)
    os.replace("part", "last")
def once_begun(then=lambda: root(-1)):
    while not os.path.exists("part"): time.sleep(0.01)
    then()
"""


@pytest.fixture
def start(tmp_path):
    """Starts a command on a script, in its own session and with its own temporary folder."""
    (tmp_path / "tmp").mkdir()

    def run(text, *words):
        (tmp_path / "s.py").write_text(HEAD + textwrap.dedent(text))
        return psutil.Popen(
            [sys.executable, "-m", "stepper", *words],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "tmp")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell has the jobs that it starts in the background ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return run


def soon(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


SHELL = "for i in 1 2 3 4 5 6 7 8; do head -c1 /dev/zero; sleep .2; done > part; mv part last"
SAVES = {
    "finally": "try: root(-1)\nfinally: save()",
    "a thread that has not begun": "threading.Thread(target=save, args=[0.2]).start()\nroot(-1)",
    "a daemon thread": "threading.Thread(target=save, daemon=True).start()\nroot(-1)",
    "an executor's queue": "pool = ThreadPoolExecutor(1)\n"
    "pool.submit(time.sleep, 0.2), pool.submit(save)\nroot(-1)",
    "a pool that unwinding ends": "with fork.Pool(1) as pool: pool.apply_async(save), once_begun()",
    "a shell": f"subprocess.Popen({SHELL!r}, shell=True)\nroot(-1)",
    "the main thread": "threading.Thread(target=once_begun).start()\nsave()\ntime.sleep(600)",
    "the finally of a child": "def work():\n    try: root(-1)\n    finally: save()\n"
    "fork.Process(target=work).start()",
    "the finally of a sibling": "def work():\n    try:\n        while True: root(1)\n"
    "    finally: save()\nfork.Process(target=work).start()\ntime.sleep(0.2)\nroot(-1)",
    "an exit handler after a hang": "atexit.register(save)\n"
    "threading.Thread(target=time.sleep, args=[600]).start()\nroot(-1)",
}


@pytest.mark.parametrize("place", SAVES)
def test_a_finding_waits_for_a_save(start, tmp_path, place):
    running = start(SAVES[place], "check", "s.py")
    out, err = running.communicate(timeout=120)
    assert (running.returncode, out.count('starts at node "root"')) == (1, 1)
    assert (tmp_path / "last").read_bytes() == bytes(8)
    assert err.count("Waiting for the program to finish writing part.") == 1
    assert ("Cut off" in err) == ("hang" in place)


def test_quit_waits_for_a_save(start, tmp_path):
    running = start("fork.Process(target=save, daemon=True).start()\nroot(1)", "s.py", "-c", "quit")
    running.communicate(timeout=120)
    assert (running.returncode, (tmp_path / "last").read_bytes()) == (0, bytes(8))


def test_what_hangs_is_named_and_a_log_is_no_save(start):
    text = """
        def log(file):
            while True: print("alive", file=file, flush=True), time.sleep(0.05)
        threading.Thread(target=log, args=[open("log", "w")], name="heartbeat").start()
        (database := open("database", "w+b", buffering=0)).write(bytes(8))
        print(subprocess.Popen(["sleep", "600"]).pid)
        try: root(-1)
        finally: time.sleep(600)
    """
    out, err = start(text, "check", "s.py").communicate(timeout=120)
    line, pid = len((HEAD + text.rstrip()).splitlines()), out.split()[0]
    named = f"the code at s.py:{line}, the thread heartbeat, the process {pid} (sleep), which"
    assert f"Cut off {named}" in err
    assert "Waiting" not in err


def test_ctrl_c_ends_the_wait(start):
    text = "def slow():\n    while True: save()\nthreading.Thread(target=slow).start()\nroot(-1)"
    running = start(text, "check", "s.py")
    assert any("Waiting" in line for line in running.stderr)
    running.send_signal(signal.SIGINT)
    assert "Traceback" not in running.communicate(timeout=120)[1]


PREEMPTED = """
    def write():
        with open("saved", "a") as file: file.write("saved ")
        sys.exit()
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: write())
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    try:
        for step in range(10**6):
            root(1)
            if asked: root(4), write()
            if step == 2: print("ready", flush=True)
    except KeyboardInterrupt: write()
"""
CHECK, PROMPT, DIFF = ["check", "s.py"], ["s.py", "-c", "run -t 999999"], ["diff", "s.py"]


@pytest.mark.parametrize(
    ("words", "number", "saves", "status"),
    [
        (CHECK, signal.SIGTERM, 1, 0),
        (CHECK, signal.SIGHUP, 0, -signal.SIGHUP),
        (PROMPT, signal.SIGUSR1, 1, 0),
        (DIFF, signal.SIGTERM, 2, 143),
        (DIFF, signal.SIGUSR1, 2, 128 + signal.SIGUSR1),
        (DIFF, signal.SIGINT, 2, 130),
        (DIFF, signal.SIGUSR2, 0, 128 + signal.SIGUSR2),
    ],
)
def test_a_signal_reaches_the_program(start, tmp_path, words, number, saves, status):
    (tmp_path / "saved").touch()
    running = start(PREEMPTED, *words)
    assert any("ready" in line for line in running.stdout)
    family = running.children(recursive=True)
    os.killpg(running.pid, number)
    running.communicate(timeout=120)
    assert (running.returncode, (tmp_path / "saved").read_text()) == (status, "saved " * saves)
    assert not any(process.is_running() for process in family)
    assert soon(lambda: not os.listdir(tmp_path / "tmp"))


def test_the_ctrl_c_that_stops_at_the_prompt_spares_the_programs_workers(start):
    text = """
        (worker := fork.Process(target=time.sleep, args=[600], daemon=True)).start()
        try:
            for step in range(10**6):
                root(1), time.sleep(0.01)
                if step == 20: print("ready", flush=True)
        finally: worker.join(0.3), print("alive:", worker.is_alive())
    """
    running = start(text, *PROMPT)
    assert any("ready" in line for line in running.stdout)
    os.killpg(running.pid, signal.SIGINT)
    assert running.stdout.read().endswith("alive: True\n")
    running.communicate(timeout=120)
