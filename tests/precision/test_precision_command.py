"""`stepper precision`, with files."""

import json

import numpy as np
import pytest

from tests.onnx_support import onnx
from tests.precision.models import X, norm, one_large
from tests.support import stepper


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(norm(), "m.onnx")
    (tmp_path / "feeds").mkdir()
    np.savez("feeds/a.npz", x=X)
    np.savez("feeds/b.npz", **one_large())
    return tmp_path


def precision(*arguments):
    return stepper("precision", "m.onnx", "--to", "float16", *arguments)


def test_one_feed(folder):
    done = precision("--feeds", "feeds/b.npz", "-w", "out.onnx")
    assert done.status == 0 and done.out.splitlines()[:3] == [
        "For the outputs to agree in float16 on 1 feed, 2 of 5 nodes must stay float32.",
        "  overflow  square_node (Mul): its output reaches 9e+04",
        "  overflow  mean_node (ReduceMean): its input square reaches 9e+04",
    ]
    assert "Wrote out.onnx, whose outputs agree node by node, and in a whole run." in done.out


def test_a_folder(folder):
    done = precision("--feeds", "feeds", "--json")
    data = json.loads(done.out)
    assert (done.status, data["checked"], data["failed"], data["unread"]) == (0, 2, [], [])
    assert data["keep"] == ["square_node", "mean_node"] and data["kept"][0]["feed"] == "b.npz"


def test_feeds_that_cannot_be_used_leave_the_plan_unproved(folder):
    np.savez("feeds/nan.npz", x=np.zeros_like(X))
    (folder / "feeds/torn.npz").write_text("PK")
    done = precision("--feeds", "feeds", "--json", "-w", "out.onnx")
    data = json.loads(done.out)
    as_check = json.loads(stepper("check", "m.onnx", "--feeds", "feeds", "--json").out)
    assert (data["checked"], data["failed"], data["unread"]) == (3, ["nan.npz"], ["torn.npz"])
    assert all(data[key] == as_check[key] for key in ("checked", "failed", "unread"))
    assert (done.status, data["keep"]) == (2, ["square_node", "mean_node"])
    assert not (folder / "out.onnx").exists()


def test_made_up_inputs_are_said_to_prove_little(folder):
    assert "Made-up inputs prove little" in precision().out
    assert json.loads(precision("--json").out)["made_up"] == ["x"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("m.onnx", "that is open"),
        ("feeds/a.npz", "end in .onnx"),
        ("no/m.onnx", "No such"),
    ],
)
def test_where_it_will_not_write(folder, target, words):
    done = precision("--feeds", "feeds", "-w", target)
    assert done.status == 2 and words in done.err and onnx.load("m.onnx") == norm()


def test_ctrl_c_leaves_no_file(folder, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("stepper.analysis.precision.writing.Draft._check", interrupt)
    assert precision("--feeds", "feeds", "-w", "out.onnx").status == 130
    assert sorted(file.name for file in folder.iterdir()) == ["feeds", "m.onnx"]
