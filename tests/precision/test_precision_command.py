"""`stepper precision`, with files."""

import itertools
import json
import pkgutil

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
    assert all(data[key] == as_check[key] for key in ("checked", "failed", "unread", "groups"))
    assert data["groups"] == [{"node": "unit_node", "op": "Div", "files": ["nan.npz"]}]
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


def interrupt(monkeypatch, target, at_call):
    original, calls = pkgutil.resolve_name(target), itertools.count(1)

    def until_then(*arguments):
        if next(calls) == at_call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(target, until_then)


def test_ctrl_c_keeps_the_plan_and_leaves_no_file(folder, monkeypatch):
    interrupt(monkeypatch, "stepper.analysis.precision.draft._Check.of", 2)
    done = precision("--feeds", "feeds", "-w", "out.onnx")
    assert done.status == 130 and done.out.splitlines() == [
        "Cannot tell: the work was not finished. Keeping 2 nodes in float32 is enough on 2 of 2 "
        "feeds, and fewer may do: square_node, mean_node.",
        "Stopped by Ctrl-C.",
    ]
    assert sorted(file.name for file in folder.iterdir()) == ["feeds", "m.onnx"]


def test_ctrl_c_does_not_claim_a_plan_for_feeds_that_it_was_not_tried_on(folder, monkeypatch):
    interrupt(monkeypatch, "stepper.analysis.precision.feeds._try", 1)
    assert "Keeping 0 nodes in float32 is enough on 1 of 2" in precision("--feeds", "feeds").out


def test_ctrl_c_keeps_the_failures(folder, monkeypatch):
    np.savez("feeds/a.npz", x=np.zeros_like(X))
    interrupt(monkeypatch, "stepper.analysis.precision.feeds._look_at", 2)
    done = precision("--feeds", "feeds", "--json")
    data = json.loads(done.out)
    assert (done.status, data["checked"], data["not_reached"]) == (130, 1, 1)
    assert data["failed"] == ["a.npz"] and "keep" not in data


def test_the_feed_that_is_nearest_the_tolerance_is_named(folder):
    # The two feeds have rows in common, which could make them tie.
    np.savez("feeds/a.npz", x=X**3)
    alone = {
        name: json.loads(precision("--feeds", f"feeds/{name}", "--json").out)["tolerance_used"]
        for name in ("a.npz", "b.npz")
    }
    assert alone["a.npz"] != alone["b.npz"]
    assert f"tolerance, on {max(alone, key=alone.get)}." in precision("--feeds", "feeds").out
