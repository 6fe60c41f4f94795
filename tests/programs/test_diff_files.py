"""Under `stepper diff`, each program sees its own files, and none of the user's is lost."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, stepper

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process:DeprecationWarning"),
    pytest.mark.usefixtures("forked"),
]

HEAD = """
import os, shutil, subprocess, sys, threading, time
from pathlib import Path
import stepper as st
me = sys.argv[1]
def call():
    with st.Session(st.Graph()) as sess:
        sess.run(st.constant(1.0) + 1)
"""

USERS = {"x": "<x>", "y": "<y>", "d/x": "<d/x>", "d/e/y": "<d/e/y>", "e/x": "<e/x>"}
PATHS = ["x", "y", "z", "d", "e", "f", "d/x", "d/y", "d/e", "d/e/y", "e/x", "f/x"]
OPERATIONS = [
    "Path({p!r}).write_text({text!r})",
    "append({p!r}, {text!r})",
    "Path({p!r}).read_text()",
    "os.path.exists({p!r})",
    "sorted(os.listdir(os.path.dirname({p!r}) or '.'))",
    "os.mkdir({p!r})",
    "os.rename({p!r}, {q!r})",
    "os.rename(os.path.abspath({p!r}), {q!r})",
    "shutil.copyfile({p!r}, {q!r})",
    "os.remove({p!r})",
    "os.rmdir({p!r})",
    "shutil.rmtree({p!r})",
]
HELPERS = """
import os, shutil
from pathlib import Path
def append(path, text):
    with open(path, "a") as file:
        file.write(text)
def attempt(operation):
    try:
        print(repr(operation()))
    except OSError as error:
        print(type(error).__name__)
def everything():
    return sorted((str(p), p.is_file() and p.read_text()) for p in Path().rglob("*"))
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def make(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        os.utime(name, (0, 0))


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def script(text, name="s.py"):
    Path("..", name).write_text(HEAD + textwrap.dedent(text))
    return f"../{name}"


def diff(text, *options):
    return stepper("diff", *options, script(text), "--", "a", "--", "b")


def printed(done, name):
    return [line.split(" | ")[1] for line in done.out.splitlines() if line.startswith(f"{name} |")]


def random_program(seed, name):
    rng, lines = random.Random(seed), []
    for step in range(4):
        for number in range(rng.randrange(5)):
            p, q = rng.sample(PATHS, 2)
            operation = rng.choice(OPERATIONS).format(p=p, q=q, text=f"[{name}{step}{number}]")
            lines.append(f"attempt(lambda: {operation})")
        lines += ["call()", "attempt(everything)"]
    return HELPERS + "\n".join(lines)


def alone(text, folder):
    """What a program prints under plain Python, and the files that it leaves."""
    folder.mkdir()
    with chdir(folder):
        make(USERS)
        lines = []
        exec(text, {"call": lambda: None, "print": lines.append})
        return lines, files()


def surviving(left):
    return {text for text in USERS.values() if any(text in each for each in left.values())}


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_against_plain_python(seed, tmp_path, monkeypatch):
    # Every third pair makes the same changes, as two runs of one script do.
    texts = random_program(seed, "a"), random_program(seed if seed % 3 == 0 else ~seed - 999, "b")
    (a_lines, a), (b_lines, b) = map(alone, texts, (tmp_path / "a", tmp_path / "b"))
    safe = surviving(a) & surviving(b)
    make(USERS)

    monkeypatch.setattr("stepper.programs.diff.files._MANY_ENTRIES", 2 if seed % 2 else 50)

    # A kill can land after any rename of `diff`'s own, and takes the temporary folder with it.
    rename, pid, lost = Path.rename, os.getpid(), set()

    def rename_and_look(source, target):
        rename(source, target)
        if os.getpid() == pid:
            lost.update(safe - surviving(files()))

    monkeypatch.setattr(Path, "rename", rename_and_look)
    done = stepper("diff", script(texts[0], "a.py"), script(texts[1], "b.py"), "--", "")
    assert done.status == 0, done
    assert (printed(done, "../a.py"), printed(done, "../b.py")) == (a_lines, b_lines)
    left = files()
    assert not lost and safe <= surviving(left)

    def is_untouched(name, by):
        related = [
            n
            for n in by | USERS
            if f"{n}/".startswith(f"{name}/") or f"{name}/".startswith(f"{n}/")
        ]
        return all(by.get(each) == USERS.get(each) for each in related)

    for own, other, other_folder in ((a, b, "b"), (b, a, "a")):
        for name, text in own.items():
            is_free = is_untouched(name, other) and not (tmp_path / other_folder / name).is_dir()
            if text != USERS.get(name) and is_free:
                assert left.get(name) == text
    assert all(text in [*a.values(), *b.values()] or "[a" in text for text in left.values())
    assert all(os.stat(name).st_nlink == 1 for name in left)


ROTATIONS = [
    "shutil.rmtree('out.bak', ignore_errors=True); os.rename('out', 'out.bak')",
    "os.system('rm -rf out.bak && mv \"ou\"? out.bak 2>/dev/null')",
    "subprocess.run(['rm', '-rf', 'out.bak']); subprocess.run(['mv', 'out', 'out.bak'])",
    "os.fork() or (shutil.rmtree('out.bak'), os.rename('out', 'out.bak'), os._exit(0)); os.wait()",
]
SAVE = "os.makedirs('out'); Path('out/model').write_text(me)"


@pytest.mark.parametrize("rotate", ROTATIONS)
def test_the_users_checkpoints_become_the_backup(rotate):
    make({"out/model": "mine", "out.bak/model": "older"})
    done = diff(f"{rotate}\n{SAVE}\ncall()")
    assert (done.status, files()) == (0, {"out/model": "b", "out.bak/model": "mine"})


def test_a_rotation_through_tensorflow():
    pytest.importorskip("tensorflow")
    make({"out/model": "mine", "out.bak/model": "older"})
    rotate = "tf.io.gfile.rmtree('out.bak'); tf.io.gfile.rename('out', 'out.bak')"
    done = diff(f"import tensorflow as tf\n{rotate}\n{SAVE}\ncall()")
    assert (done.status, files()) == (0, {"out/model": "b", "out.bak/model": "mine"})


def test_a_backup_that_the_candidate_would_overwrite_gets_another_name():
    make({"model": "mine"})
    diff("os.rename('model', 'old') if me == 'a' else Path('old').write_text(me)\ncall()")
    assert files() == {"old": "b", "old.reference": "mine"}


def test_a_child_process_works_on_in_its_programs_folder():
    done = diff("""
        os.mkdir("out")
        loop = f"for i in $(seq 40); do printf {me} >> out/log; sleep 0.005; done"
        child = subprocess.Popen(loop, shell=True)
        for _ in range(20):
            call()
        child.wait()
        print(Path("out/log").read_text())
    """)
    assert printed(done, "the reference") + printed(done, "the candidate") == ["a" * 40, "b" * 40]


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run(['mkdir', 'ckpt'], check=True)",
        "subprocess.run(['mkdir', 'ckpt'], check=True); call(); os.rename('ckpt', 'done')",
        "subprocess.run(['unlink', 'ckpt.old'], check=True)",
    ],
)
def test_a_failure_over_a_shared_path_is_no_finding(code):
    make({"ckpt.old": "mine"})
    done = diff(f"call()\n{code}", "--json")
    assert done.status == 2
    assert "the programs share ckpt" in json.loads(done.out)["summary"]


def test_a_folder_that_a_command_removes_for_both():
    make({"logs/old": "mine"})
    done = diff(
        "Path('logs', me).write_text(me)\ncall()\nme == 'b' and os.system('find logs -delete')"
    )
    assert (done.status, files()) == (0, {"logs/a": "a"})


def test_a_file_that_only_the_reference_makes_is_missing_for_the_candidate():
    done = diff("call()\nme == 'a' and Path('best').touch()\nopen('best').close()")
    assert (done.status, "Only the candidate fails with FileNotFound" in done.out) == (1, True)


def test_a_path_that_cannot_be_cloned_is_named_and_left_alone(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(28, "No space left on device")

    make({"out/model": "mine"})
    monkeypatch.setattr(shutil, "copystat", refuse)
    done = diff("call()\nshutil.rmtree('out')")
    assert (done.status, files()) == (2, {"out/model": "mine"})
    assert "work/out: No space left on device" in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing_when_both_programs_rotate_as_they_end(number):
    make({"out/model": "mine"})
    text = f"""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            call()
            print("ready")
            time.sleep(600)
        finally:
            {ROTATIONS[0]}
            {SAVE}
    """
    command = [sys.executable, "-m", "stepper", "diff", script(text), "--", "a", "--", "b"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as running:
        assert running.stdout.readline() == "the reference | ready\n"
        programs = running.children()
        running.send_signal(number)
        running.wait(60)
    for program in programs:
        with suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 60
            while program.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    last = "a" if number == signal.SIGKILL else "b"
    assert files() == {"out/model": last, "out.bak/model": "mine"}
