import contextlib
import io
import json
import os
import pickle
import zipfile

import pytest

import stepper as st
from stepper.errors import StepperError

torch = pytest.importorskip("torch")
nn = torch.nn

PROGRAM, INPUTS = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = "data/weights/", "data/constants/"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bn = nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.second.weight, self.offset = self.first.weight, torch.ones(2)

    def forward(self, X, mode, *, extra):
        y = self.bn(self.second(self.first(X))) + self.offset * extra["scale"]
        y = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))
        return {"y": y[y > 0], "half": y.flatten()[: X.shape[0] // 2] * y.max().item()}


@pytest.fixture(scope="module")
def saved():
    torch.manual_seed(0)
    module, args, kwargs = Net(), (torch.randn(6, 2), "fast"), {"extra": {"scale": torch.ones(2)}}
    shapes = torch.export.ShapesCollection()
    shapes[args[0]] = {0: torch.export.Dim.AUTO}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=shapes), file)
    return file.getvalue(), module, args, kwargs


def test_a_file_steps_with_its_saved_inputs(saved, tmp_path, assert_same, step_through):
    data, module, args, kwargs = saved
    path = tmp_path / "my model.PT2"
    path.write_bytes(data)
    session = st.load(path)
    assert [tensor.name for tensor in session.graph.inputs] == ["X", "extra_scale"]
    assert "second.weight" not in session.graph.nodes
    assert_same(step_through(session), module(*args, **kwargs))
    assert_same(session.backend.run_whole({}), module(*args, **kwargs))
    x = torch.randn(9, 2)
    assert_same(session.run(feed_dict={"X": x}), module(x, "fast", **kwargs))
    linear = session.graph.nodes["linear_1"]
    assert linear.module == "second" and linear.source.code.startswith("y = self.bn(")


def test_a_file_can_be_differentiated(tmp_path, module_of, assert_same):
    module = module_of(lambda self, x: self.fc(x).tanh().sum(), fc=nn.Linear(2, 2))
    torch.export.save(torch.export.export(module, (x := torch.randn(3, 2),)), tmp_path / "a.pt2")
    module(x).backward()
    session = st.load(tmp_path / "a.pt2", backward=True)
    assert_same([session.run("fc.weight.grad")], module.fc.weight.grad)


@pytest.mark.parametrize("kind", ["cut off", "text", "checkpoint", "broken program"])
def test_a_wrong_file_is_explained(kind, saved, tmp_path, capfd):
    path = tmp_path / "wrong.pt2"
    if kind == "checkpoint":
        torch.save({"weight": torch.ones(2)}, path)
    elif kind == "broken program":
        rewrite(saved[0], path, lambda files: files.update({PROGRAM: b'{"graph_module": 1}'}))
    else:
        path.write_bytes(saved[0][:-500] if kind == "cut off" else b"hello")
    with pytest.raises(StepperError, match=r"Cannot open .*wrong\.pt2: ") as raised:
        st.load(path)
    assert len(str(raised.value).splitlines()) <= 3
    assert capfd.readouterr() == ("", "")


def rewrite(data, path, change):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(files)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(f"archive/{name}", content)


class MakesMarker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


MAKE_MARKER = "__import__('os').mkdir('marker')"


def pickled():
    file = io.BytesIO()
    torch.save(MakesMarker(), file)
    return file.getvalue()


def edit(files, name, change):
    described = json.loads(files[name])
    change(described)
    files[name] = json.dumps(described).encode()


def in_inputs(files):
    files[INPUTS] = pickled()


def in_old_weights(files):
    files[WEIGHTS + "model.pt"] = pickled()


def in_a_weight(files):
    entry = {"path_name": "weight_99", "use_pickle": True, "is_param": False, "tensor_meta": None}
    edit(files, WEIGHTS + "model_weights_config.json", lambda c: c["config"].update(w=entry))
    files[WEIGHTS + "weight_99"] = pickled()


def in_a_constant(files):
    entry = {
        "path_name": "opaque_obj_0",
        "use_pickle": True,
        "is_param": False,
        "tensor_meta": None,
    }
    edit(files, CONSTANTS + "model_constants_config.json", lambda c: c["config"].update(c=entry))
    files[CONSTANTS + "opaque_obj_0"] = pickle.dumps(MakesMarker())


def in_a_size(files):
    files[PROGRAM] = files[PROGRAM].replace(b'"Symbol(', f'"{MAKE_MARKER} or Symbol('.encode())


def in_a_name(files):
    name = f'"extra_scale={MAKE_MARKER}"'.encode()
    files[PROGRAM] = files[PROGRAM].replace(b'"extra_scale"', name)


def in_a_guard(files):
    edit(files, PROGRAM, lambda program: program.update(guards_code=[f"{MAKE_MARKER} is None"]))


def in_the_structure(files):
    context = json.dumps({"__enum__": True, "fqn": "makes_marker:Kind", "name": "A"})
    structure = json.dumps([1, {"type": "builtins.dict", "context": context, "children_spec": []}])

    def change(program):
        program["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = structure

    edit(files, PROGRAM, change)


REFUSED = [in_inputs, in_old_weights, in_a_weight, in_a_constant, in_a_size, in_a_name]


@pytest.mark.parametrize("plant", [*REFUSED, in_a_guard, in_the_structure])
def test_opening_a_file_runs_none_of_its_code(plant, saved, tmp_path, monkeypatch):
    if plant in (in_a_weight, in_a_constant, in_a_guard) and torch.__version__ < "2.9":
        pytest.skip("a file of torch 2.8 has no such part")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (tmp_path / "makes_marker.py").write_text(MAKE_MARKER)
    rewrite(saved[0], tmp_path / "planted.pt2", plant)
    environment = dict(os.environ)
    if plant in REFUSED:
        with pytest.raises(StepperError, match="could run code"):
            st.load("planted.pt2")
    else:
        st.load("planted.pt2").backend.run_whole({})
    assert not (tmp_path / "marker").exists()
    assert dict(os.environ) == environment
    # torch's own loader shows that the payload is live.
    with contextlib.suppress(Exception):
        torch.export.load("planted.pt2").module()(*saved[2], **saved[3])
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("torch.os.mkdir", "could run code"),
        ("torch.ops.aten.from_file.default", "could run code"),
        ("torch.ops.absent.op.default", "Import the library"),
    ],
)
def test_only_known_ops_are_called(target, message, saved, tmp_path):
    def retarget(files):
        files[PROGRAM] = files[PROGRAM].replace(b"torch.ops.aten.sin.default", target.encode())

    rewrite(saved[0], tmp_path / "a.pt2", retarget)
    with pytest.raises(StepperError, match=message):
        st.load(tmp_path / "a.pt2")
