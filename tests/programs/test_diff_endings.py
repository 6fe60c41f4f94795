"""The files of two programs under `stepper diff`, and how the programs end."""

import os
import textwrap
from pathlib import Path

import pytest

from tests.support import stepper

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process:DeprecationWarning"),
    pytest.mark.usefixtures("forked"),
]

HEAD = """
import os, shutil, subprocess, sys, threading, time
from pathlib import Path
import stepper as st
me = sys.argv[1]
def call(value=1.0):
    with st.Session(st.Graph()) as sess:
        sess.run(st.constant(value) + 1)
"""


@pytest.fixture
def diff(tmp_path, monkeypatch):
    """Compares a script with itself, as `a` and as `b`, in an empty folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(text):
        (tmp_path / "s.py").write_text(HEAD + textwrap.dedent(text))
        return stepper("diff", tmp_path / "s.py", "--", "a", "--", "b")

    return run


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def printed(done):
    return [line.partition(" | ")[2] for line in done.out.splitlines() if " | " in line]


@pytest.mark.parametrize("is_there", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        "Path('best').write_text(me)",
        "Path(f'{os.getcwd()}/../work/best').write_text(me)",
        "Path('part').write_text(me); os.replace('part', 'best')",
        "os.system(f'printf {me} > part'); os.replace('part', 'best')",
        "os.path.exists('best') and os.remove('best'); Path('best').write_text(me)",
    ],
)
def test_each_program_reads_back_its_own_file(diff, write, is_there):
    if is_there:
        Path("best").write_text("old")
    done = diff(f"call()\n{write}\ncall()\nprint(Path('best').read_text())")
    assert (done.status, printed(done), files()) == (0, ["a", "b"], {"best": "b"})


@pytest.mark.parametrize(
    ("module", "save", "load"),
    [
        ("torch", "lib.save(lib.tensor(ord(me)), 'best')", "lib.load('best')"),
        (
            "safetensors.numpy",
            "lib.save_file({'x': np.array(ord(me))}, 'best')",
            "lib.load_file('best')['x']",
        ),
        (
            "h5py",
            "with lib.File('best', 'w') as f: f['x'] = ord(me)",
            "lib.File('best')['x'][()]",
        ),
    ],
)
def test_a_file_that_native_code_writes(diff, module, save, load):
    pytest.importorskip(module)
    text = f"import numpy as np, {module} as lib\ncall()\n{save}\ncall()\nprint(chr(int({load})))"
    assert printed(diff(text)) == ["a", "b"]


def test_both_start_from_the_users_file(diff):
    Path("count").write_text("5")
    done = diff("""
        for _ in range(2):
            count = int(Path("count").read_text())
            Path("count").write_text(str(count + 1))
            call(float(count))
    """)
    assert (done.status, files()) == (0, {"count": "7"})


def test_checkpoints_in_rotation(diff):
    Path("last").write_text("old")
    done = diff("""
        for step in range(2):
            os.replace("last", "previous")
            Path("last").write_text(f"{me}{step}")
            os.mkdir("part")
            Path("part/model").write_text(f"{me}{step}")
            os.rename("part", f"step{step}")
            call()
        print(*(Path(name).read_text() for name in ("previous", "last", "step0/model")))
        shutil.rmtree("step0")
    """)
    assert (done.status, printed(done)) == (0, ["a0 a1 a0", "b0 b1 b0"])
    assert files() == {"previous": "b0", "last": "b1", "step1/model": "b1"}


def test_logs_and_separate_files_end_up_as_after_one_run_and_then_the_other(diff):
    Path("appended").write_text("old ")
    Path("a").write_text("old")
    diff("""
        with open("appended", "a", buffering=1) as one, open("new", "w", buffering=1) as other:
            for step in range(2):
                print(me, step, file=one), print(me, step, file=other)
                Path(me).write_text(me)
                call()
    """)
    logs = {"appended": "old a 0\na 1\nb 0\nb 1\n", "new": "b 0\nb 1\n"}
    assert files() == {"a": "a", "b": "b", **logs}


def test_a_thread_that_saves_waits_for_its_turn(diff):
    done = diff("""
        def save():
            for _ in range(20):
                Path("best").write_text(me)
                time.sleep(0.005)
        (thread := threading.Thread(target=save)).start()
        for _ in range(20):
            call()
        thread.join()
        print(Path("best").read_text())
    """)
    assert printed(done) == ["a", "b"]


@pytest.mark.parametrize(("value", "status"), [("1.0", 0), ("float(ord(me))", 1)])
def test_a_save_in_the_background_outlasts_the_comparison(diff, value, status):
    done = diff(f"""
        subprocess.Popen(f"exec > {{me}}; printf begun; sleep 0.5; printf ,done", shell=True)
        call({value})
    """)
    assert (done.status, files()) == (status, {"a": "begun,done", "b": "begun,done"})


def test_what_a_program_leaves_hanging_is_named(diff, monkeypatch):
    monkeypatch.setattr("stepper.programs.pending_writes.PATIENCE", 0.2)
    done = diff("print(subprocess.Popen(['sleep', '600']).pid)\ncall()")
    assert all(f"Cut off the process {pid} (sleep)" in done.err for pid in printed(done))
    assert (done.status, len(printed(done)), os.listdir()) == (0, 2, [])
