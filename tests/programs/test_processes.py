"""A program's threads and processes, and how it ends. Each test needs a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import EXAMPLES, ROOT, python

HEAD = """
import atexit, multiprocessing as mp, os, pickle, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
class Own: pass
if saves := sys.modules.get("stepper.programs.pending_writes"): saves.PATIENCE = 2
def root(value):
    import stepper as st
    with st.Session(st.Graph()) as sess:
        return float(sess.run(st.sqrt(st.constant(float(value), name="x"), name="root")))
AGAIN = [sys.executable, __file__]
if sys.argv[1:]:
    root(sys.argv[1])
elif __name__ == "__main__":
"""
FINDING = 'starts at node "root"'


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "s.py").write_text(HEAD + textwrap.indent(text, "    "))
        return tmp_path / "s.py"

    return write


def check(path, *options):
    return python("-m", "stepper", "check", path, *options)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


FAULTS = {
    "a thread after the end": "late = lambda: (threading.main_thread().join(), root(-1))\n"
    "threading.Thread(target=late).start()",
    "an exit handler": "atexit.register(root, -1)",
    "many threads": "list(ThreadPoolExecutor(4).map(root, [-1] * 8))",
    "a blocked main thread": "threading.Thread(target=root, args=[-1]).start()\n"
    "threading.Event().wait()",
    "a blocked thread": "threading.Thread(target=threading.Event().wait).start()\nroot(-1)",
    "a loop that catches all": "while True:\n    try: root(-1)\n    except BaseException: pass",
    "a pool of forks": "with mp.get_context('fork').Pool(2) as pool: pool.map(root, [-1] * 4)",
    "a spawned executor": "with ProcessPoolExecutor(1, mp.get_context('spawn')) as pool:\n"
    "    pool.submit(root, -1).result()",
    "a fork server": "mp.get_context('forkserver').Process(target=root, args=[-1]).start()",
    "a bare fork": "os.wait() if os.fork() else root(-1)",
    "a subprocess": "own = {'PYTHONPATH': os.getcwd()}\n"
    "subprocess.run([*AGAIN, '-1'], env=own, capture_output=True)",
}


@pytest.mark.parametrize("place", FAULTS)
def test_a_finding_anywhere_is_printed_once_and_ends_the_program(script, place):
    done = check(script(f"root(1)\n{FAULTS[place]}"))
    assert (done.returncode, done.stdout.count(FINDING)) == (1, 1)
    assert "Traceback" not in done.stderr


def test_a_finding_lets_the_program_clean_up_and_leaves_no_process(script):
    text = "sleeper = subprocess.Popen(['sleep', '600'])\natexit.register(print, sleeper.pid)\n"
    done = check(script(f"{text}try: root(-1)\nfinally: print(root(9))"))
    *_, cleaned_up, pid = done.stdout.split()
    assert cleaned_up == "3.0"
    assert has_ended(int(pid))


def test_a_finding_ends_a_python_whose_parent_has_gone(script, tmp_path):
    mark = tmp_path / "pid"
    code = f'import os, time; open("{mark}", "w").write(str(os.getpid())); time.sleep(600)'
    command = f"{shlex.join([sys.executable, '-c', code])} &"
    text = f"os.system({command!r})\n"
    text += (
        f"while not (os.path.exists('{mark}') and os.path.getsize('{mark}')): time.sleep(0.01)\n"
    )
    assert check(script(f"{text}root(-1)")).returncode == 1
    assert has_ended(int(mark.read_text()))


def test_a_fork_does_not_wait_for_the_threads_of_a_session_that_was_dropped(script, tmp_path):
    from tests.onnx_support import model, onnx

    onnx.save(model("g (float[1] x) => (float[1] y) { y = Sqrt (x) }"), tmp_path / "m.onnx")
    text = (
        "import gc, signal, numpy as np, onnxruntime as ort\n"
        "options = ort.SessionOptions()\noptions.intra_op_num_threads = 2\n"
        f"sess = ort.InferenceSession({str(tmp_path / 'm.onnx')!r}, options)\n"
        "sess.run(None, {'x': np.float32([1])})\ngc.collect()\ndel sess\n"
        "if os.fork(): print(os.wait()[1])\nelse: signal.alarm(20), gc.collect(), os._exit(0)"
    )
    assert check(script(text)).stdout.startswith("0\nClean")


def test_exit_handlers_run_after_a_finding_in_one(script):
    done = check(script("atexit.register(lambda: print(root(9)))\natexit.register(root, -1)"))
    assert (done.returncode, done.stdout[-4:], done.stderr) == (1, "3.0\n", "")


def test_a_healthy_program_ends_as_under_python(script):
    text = (
        "atexit.register(lambda: print('pickled', len(pickle.dumps(Own())) > 0))\n"
        "idle = ThreadPoolExecutor()\nidle.submit(root, 1).result()\n"
        "with mp.get_context('spawn').Pool(1) as pool: print(pool.map(root, [4, 9]))\n"
        "os.system('echo from a shell')\n"
        "if os.fork(): os.wait()\nelse: sys.exit()"
    )
    done = check(script(text), "--json")
    assert json.loads(done.stdout)["summary"] == "Clean: no NaN or Inf matters in 3 calls."
    assert all(part in done.stderr for part in ("pickled True", "[2.0, 3.0]", "from a shell"))


def test_a_python_that_imports_no_framework_is_left_as_it_is(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'own'")
    code = "import sys, sitecustomize as s; print(s.mark, {'stepper', 'numpy'} & {*sys.modules})"
    run = (
        f"subprocess.run([sys.executable, '-c', {code!r}], env={{'PYTHONPATH': {str(tmp_path)!r}}})"
    )
    assert check(script(f"root(1)\n{run}")).stdout.startswith("own set()\nClean")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("subprocess.run([sys.executable, '-u', '-I', '-c', ''])", "was not watched"),
        ("os.system(f'PYTHONPATH=. {sys.executable} -V')", "was not watched"),
        ("subprocess.Popen([sys.executable, '-c', 'input()'], stdin=os.pipe()[0])", "outlived"),
    ],
)
def test_a_python_that_is_not_seen_is_not_called_clean(script, text, reason):
    done = check(script(f"root(1)\n{text}"))
    assert (done.returncode, reason in done.stdout) == (2, True)


def test_commands_run_at_a_finding_in_another_process(script):
    done = check(script("mp.Process(target=root, args=[-7], name='loader').start()"), "-c", "pt x")
    assert (done.stdout.count(FINDING), done.stdout[-5:]) == (1, "-7.0\n")
    assert " loader\n" in done.stdout


def test_quit_in_a_thread_ends_the_program(script):
    done = python("-m", "stepper", script(FAULTS["a blocked main thread"]), typed="quit")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_prompt_does_not_open_in_a_fork(script):
    done = python("-m", "stepper", script("print(mp.get_context('fork').Pool(1).map(root, [4]))"))
    assert (done.returncode, done.stdout) == (2, "[2.0]\n")
    assert "1 call in other processes" in done.stderr


# Long lines fill the output's buffer before there is any progress to show.
@pytest.mark.parametrize("text", ["root(1)", "root(-1)", "while True: print(root(1), 999 * ' ')"])
def test_a_closed_pipe(script, text):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stepper", "check", script(text)]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_during_the_imports(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text(f"import signal\nsignal.raise_signal({signal.SIGINT:d})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # A shell has the jobs that it starts in the background ignore Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        done = check(EXAMPLES / "opt_graph.py")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
