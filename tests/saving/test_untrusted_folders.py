"""Folders of an earlier version, damaged ones, and those that someone has tampered with."""

import contextlib
import importlib.util
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies

import stepper as st
from stepper.errors import StepperError
from tests.support import ROOT, stepper

CASES = ROOT / "tests/cases/saved_call_version_1"
NEEDS = {"native": "numpy", "onnx": "onnxruntime", "torch": "torch", "tensorflow": "tensorflow"}
KINDS = [kind for kind, package in NEEDS.items() if importlib.util.find_spec(package)]


def copy_of(kind):
    pytest.importorskip(NEEDS[kind])
    shutil.rmtree("call", ignore_errors=True)
    return shutil.copytree(CASES / kind, Path("call"))


def refusal():
    done = stepper("check", "call")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    return done.err


@pytest.mark.filterwarnings("ignore::stepper.errors.SavedCallWarning")
@pytest.mark.parametrize("kind", NEEDS)
def test_version_1_opens(kind):
    folder, verb = copy_of(kind), "diff" if kind == "onnx" else "check"
    then = json.loads((folder / "report.json").read_text())
    done = stepper(verb, folder, "--json")
    assert done.status == 1
    for field in ("kind", "node", "op", "source", "run"):
        assert json.loads(done.out).get(field) == then.get(field)
    sess, actual = st.load(folder), np.load(folder / "actual.npz")
    for name in actual:
        np.testing.assert_allclose(sess.run(name), actual[name], 1e-5)


def test_a_newer_version_is_refused():
    (copy_of("native") / "call.json").write_text('{"version": 3, "all else": "has changed"}')
    assert "version 3" in refusal() and "Upgrade stepper" in refusal()


def test_windows_line_ends_do_no_harm():
    for file in copy_of("native").glob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    manifest = Path("call/call.json")
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes())
    assert stepper("check", "call").status == 1


@pytest.mark.parametrize("name", ["call.json", "graph.json", "inputs.npz", "stored.npz"])
def test_a_file_that_is_cut_off_or_missing_is_named(name):
    file = copy_of("native") / name
    file.write_bytes(file.read_bytes()[:-9])
    assert f"call is damaged: {name} is cut off" in refusal()
    file.unlink()
    assert f"call is damaged: {name} is missing" in refusal()


@pytest.mark.parametrize("name", ["graph.json", "variables.npz", "report.json"])
def test_no_link_leads_outside(name):
    (copy_of("native") / name).rename(name)
    os.symlink(f"../{name}", f"call/{name}")
    assert f"{name} leads outside" in refusal()


def test_no_name_leads_outside():
    manifest = copy_of("native") / "call.json"
    manifest.write_text(manifest.read_text().replace('"actual.npz"', '"../actual.npz"'))
    assert "../actual.npz leads outside" in refusal()


def test_no_weight_lies_outside(rewrite):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(copy_of("onnx") / "model.onnx")
    Path("mine").write_bytes(model.graph.initializer[0].raw_data)
    os.symlink("../mine", "call/weights")
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights")
    model.graph.initializer[0].ClearField("raw_data")
    rewrite("call/model.onnx", lambda data: model.SerializeToString())
    assert "outside" in refusal()


def test_nothing_is_unpickled(rewrite):
    np.savez(pickled := io.BytesIO(), x=np.array([{}]))
    rewrite(copy_of("native") / "inputs.npz", lambda data: pickled.getvalue())
    assert "pickled objects, which stepper never loads" in refusal()


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten.save.default", "aten._reshape_alias.default", "eval"]
)
def test_only_ops_that_compute_are_known(rewrite, op):
    file = copy_of("torch") / "graph.json"
    rewrite(file, lambda data: data.replace(b"aten.sqrt.default", op.encode()))
    assert f"its op '{op}' is not one" in refusal()


def test_no_known_op_takes_a_path_or_a_storage():
    torch = pytest.importorskip("torch")
    from stepper.importers.torch.saved.records import op_named

    names = [n.replace("::", ".") for n in torch._C._dispatch_get_all_op_names()]
    ops = filter(None, (op_named(n if n.count(".") == 2 else f"{n}.default") for n in names))
    arguments = [argument for op in ops for argument in op._schema.arguments]
    assert len(arguments) > 5000
    assert [a for a in arguments if "Storage" in str(a.type)] == []
    assert [a for a in arguments if any(w in a.name for w in ("file", "path", "dir"))
            and "str" in str(a.type)] == []  # fmt: skip


@pytest.mark.parametrize("strides", ["[-1, 1]", "[1]", "[1000000000000000, 1]"])
def test_strides_reach_no_other_memory(rewrite, strides):
    file = copy_of("torch") / "graph.json"
    rewrite(file, lambda data: data.replace(b'"strides": [2, 1]', f'"strides": {strides}'.encode()))
    assert "strides" in refusal() or "more than this machine's memory" in refusal()


def test_a_view_with_unchecked_strides_is_saved_as_a_checked_one(rewrite):
    torch = pytest.importorskip("torch")
    view = torch.ops.aten._reshape_alias.default
    st.debug(lambda x: view(x, [3], [2]), (torch.arange(6.0),), commands=["save call"])
    assert st.load("call").run()[0].tolist() == [0, 2, 4]
    rewrite("call/graph.json", lambda data: data.replace(b"[3], [2]", b"[3], [200000]"))
    assert "out of bounds" in st.check("call").cause


def test_a_print_reaches_no_file(rewrite, sess):
    node = st.print(st.constant(1.0), output_stream="file://log.txt")
    st.debug(sess, node, commands=["save call"])
    Path("log.txt").unlink(missing_ok=True)
    rewrite("call/graph.json", lambda data: data.replace(b'"stderr"', b'"file://log.txt"'))
    assert stepper("call", typed="cont").err == "1\n" and not os.path.exists("log.txt")


ODD = [None, True, -1, 0, 7, 2**70, 1.5, "", "x", "../x", [], [[]], {}, {"input": None}, {"a": 1}]


def places_in(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    return [place for key in keys for place in [(data, key), *places_in(data[key])]]


def changed(content, is_json, random):
    if not is_json or random.random() < 0.1:
        at, end = random.randrange(len(content)), random.choice([1, 9, len(content)])
        return content[:at] + random.randbytes(random.randrange(3)) + content[at + end :]
    places = places_in(data := json.loads(content))
    (holder, key), (other, other_key) = random.choice(places), random.choice(places)
    if random.random() < 0.2:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(random.choice([other[other_key], random.choice(ODD)])))
    return json.dumps(data).encode()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(kind=strategies.sampled_from(KINDS), random=strategies.randoms(use_true_random=True))
def test_any_change_opens_or_gets_one_line(rewrite, kind, random):
    files = sorted(file for file in copy_of(kind).iterdir() if file.is_file())
    file = random.choice([*files, *(f for f in files if f.stem in ("graph", "model"))] * 3)
    content = changed(file.read_bytes(), file.suffix == ".json", random)
    if file.name in ("call.json", "report.json"):
        file.write_bytes(content)
    else:
        rewrite(file, lambda data: content)
    try:
        sess = st.load("call")
    except StepperError as error:
        assert "\n" not in str(error) and str(error).startswith(("call is", "Cannot open call"))
        return
    # What opens may compute something else, or fail at a node, but that is all.
    with contextlib.suppress(StepperError):
        sess.run()
