"""What commands write takes the place of no input, and of an old file only once it is whole."""

import os
from pathlib import Path

import numpy as np
import pytest

from stepper.values.files import replacing
from tests.support import stepper

onnx = pytest.importorskip("onnx")

SCRIPT = "import stepper as st\nst.Session().run(st.negative(1.0, name='y'))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {y = Add(x, w)}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.save("x.npy", np.float32([3, 4]))
    np.savez("feeds.npz", x=np.float32([3, 4]))
    Path("train.py").write_text(SCRIPT)
    Path("old.txt").write_text("precious")


def on_the_model(*commands):
    options = (part for command in ("cont", *commands) for part in ("-c", command))
    return stepper("net.onnx", "--feeds", "feeds.npz", "--feed", "x=x.npy", *options)


@pytest.mark.parametrize("name", ["net.onnx", "weights", "x.npy", "feeds.npz"])
@pytest.mark.parametrize("command", ["dump", "pt y -w", "trace -w", "graph -w", "lp -w"])
def test_no_command_writes_over_an_input(command, name):
    before = Path(name).read_bytes()
    os.symlink(name, "soft")
    os.link(name, "hard")
    spellings = [name, "soft", "hard", f"../{Path.cwd().name}/./{name}"]
    done = on_the_model(*(f"{command} {spelling}" for spelling in spellings))
    assert done.out.count("Name another file") == len(spellings), done.out
    assert Path(name).read_bytes() == before


def test_a_trace_does_not_take_the_scripts_place():
    done = stepper("train.py", "--trace", "-w", "train.py")
    assert done.status == 2 and "it is the script" in done.err
    assert Path("train.py").read_text() == SCRIPT


def test_an_old_trace_stays_until_there_is_a_new_one():
    os.chmod("old.txt", 0o640)
    Path("broken.py").write_text("import nothing_of_the_kind")
    for script in ("absent.py", "broken.py"):
        assert stepper(script, "--trace", "-w", "old.txt").status
        assert Path("old.txt").read_text() == "precious"
    Path("late.py").write_text(SCRIPT + "assert open('old.txt').read() == 'precious'\n1 / 0")
    assert "ZeroDivisionError" in stepper("late.py", "--trace", "-w", "old.txt").err
    assert "y:0" in Path("old.txt").read_text()
    assert os.stat("old.txt").st_mode & 0o777 == 0o640


def test_a_file_that_is_replaced_keeps_its_permissions_and_links():
    os.chmod("old.txt", 0o600)
    os.symlink("old.txt", "link")
    assert not on_the_model("pt y -w link").status
    assert np.load("old.txt").tolist() == [4, 6] and os.path.islink("link")
    assert os.stat("old.txt").st_mode & 0o777 == 0o600


def test_a_write_that_is_interrupted_leaves_the_old_file_alone():
    before = sorted(os.listdir())
    with pytest.raises(KeyboardInterrupt), replacing(Path("old.txt")) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert Path("old.txt").read_text() == "precious" and sorted(os.listdir()) == before


def test_an_extract_that_is_interrupted_leaves_nothing(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = sorted(os.listdir())
    with monkeypatch.context() as patched:
        patched.setattr("stepper.sharing.save.save_archive", interrupt)
        on_the_model("extract y -w bug/report")
    assert sorted(os.listdir()) == before
    assert not on_the_model("extract y -w bug/report").status
    assert {*os.listdir("bug/report")} == {"call.json", "inputs.npz", "model.onnx", "actual.npz"}
