"""What a .keras file may not make stepper do."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest

import stepper as st
from tests.support import stepper

keras, h5py = pytest.importorskip("keras"), pytest.importorskip("h5py")

CONFIG, WEIGHTS = "config.json", "model.weights.h5"


@pytest.fixture
def members(tmp_path):
    """What the file of a small model holds, by name."""
    layers = [keras.layers.Lambda(keras.ops.abs, name="odd"), keras.layers.Dense(1)]
    keras.Sequential([keras.Input((2,)), *layers]).save(tmp_path / "good.keras")
    with zipfile.ZipFile(tmp_path / "good.keras") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def refusal(tmp_path):
    """What `check` says of a file with these members, which must be one line."""

    def check(members):
        with zipfile.ZipFile(path := tmp_path / "bad.keras", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, contents in members.items():
                archive.writestr(name, contents)
        done = stepper("check", path)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
        return done.err

    return check


def function(module, name):
    entry = {"module": module, "class_name": "function", "config": name, "registered_name": name}
    return "keras.layers", "Lambda", {"function": entry}


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (function("keras.config", "disable_traceback_filtering"), "calls the function disable_"),
        (function("builtins", "print"), "calls the function print"),
        (function("os", "getcwd"), "calls the function getcwd"),
        (("keras.layers", "Lambda", {"function": {"class_name": "__lambda__"}}), "Python lambda"),
        (("keras.layers", "TorchModuleWrapper", {"module": ""}), "pickled PyTorch module"),
        (("keras.layers", "TFSMLayer", {"filepath": "other"}), "SavedModel from outside"),
        (("keras.layers", "FlaxLayer", {}), "calls a Python function"),
        (("keras.layers", "StringLookup", {"vocabulary": "words.txt"}), "from words.txt"),
        (("keras.callbacks", "CSVLogger", {"filename": "log"}), "custom class CSVLogger"),
        (("this", "Layer", {}), "custom class Layer"),
        ((None, "Mine", {}), "custom class Mine"),
    ],
)
def test_a_layer_that_is_not_known_to_be_harmless_is_refused(members, refusal, layer, reason):
    config, (module, kind, settings) = json.loads(members[CONFIG]), layer
    odd = config["config"]["layers"][1]
    odd |= {"module": module, "class_name": kind, "config": odd["config"] | settings}
    said = refusal(members | {CONFIG: json.dumps(config)})
    assert all(part in said for part in ("its layer odd", reason, "load it in Python"))
    assert "this" not in sys.modules


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_weights_from_another_file_are_refused(members, refusal, kind, tmp_path):
    other, name = str(tmp_path / "other.h5"), "layers/dense/vars/1"
    with h5py.File(weights := io.BytesIO(members[WEIGHTS]), "r+") as file:
        del file[name]
        if kind == "link":
            file[name] = h5py.ExternalLink(other, "bias")
        elif kind == "storage":
            file.create_dataset(name, (1,), "f", external=other)
        else:
            layout = h5py.VirtualLayout((1,), "f")
            layout[:] = h5py.VirtualSource(other, "bias", (1,))
            file.create_virtual_dataset(name, layout)
    assert f"{name} is a link" in refusal(members | {WEIGHTS: weights.getvalue()})


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"../outside": ""}, "would be unpacked outside"),
        ({"assets\\..\\..\\outside": ""}, "would be unpacked outside"),
        ({CONFIG: "{"}, "Expecting property name"),
        ({CONFIG: "[" * 100_000}, "while decoding a JSON array"),
        ({WEIGHTS: "text"}, "signature not found"),
        ({WEIGHTS: None}, "has no model.weights.h5"),
    ],
)
def test_a_damaged_archive_is_refused(members, refusal, changed, reason):
    kept = {name: held for name, held in (members | changed).items() if held is not None}
    assert reason in refusal(kept)


@pytest.mark.parametrize(
    ("name", "reason"), [("net.keras", "not a .keras file"), ("net.h5", "save it as a .keras file")]
)
def test_a_file_of_another_kind_is_refused(tmp_path, name, reason):
    (tmp_path / name).write_text("something else")
    assert reason in stepper("check", tmp_path / name).err


def test_operations_and_named_functions_open_and_a_custom_loss_is_left_out(tmp_path):
    rows = keras.Input((3,), name="rows")
    model = keras.Model(rows, keras.layers.Lambda(keras.ops.sqrt)(keras.ops.abs(rows)[:, :2] * 4))
    model.compile(loss=lambda true, predicted: predicted)
    with pytest.warns(UserWarning, match="lambda"):
        model.save(tmp_path / "net.keras")
    feed = {"rows": np.array([[-1, 4, 0], [9, 0, 0]], "f")}
    assert st.load(tmp_path / "net.keras").run(None, feed)[0].tolist() == [[2, 4], [6, 0]]
