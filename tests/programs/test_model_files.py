"""Model files and feeds on the command line."""

import io
import json

import numpy as np
import pytest

from stepper.values.archives import load_archive, save_archive
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue
from tests.onnx_support import model, natively, onnx
from tests.support import ROOT, stepper

TEXT = "g (float[batch, width] x) => (float[batch, width] y) { t = Log (x)  y = Mul (t, w) }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(TEXT, w=np.float32(2)), "m.onnx")
    onnx.save(model(TEXT, w=np.float32(3)), "changed.onnx")
    np.save("pickled.npy", np.array([{}], object))
    np.savez("pickled.npz", x=np.array([{}], object))
    np.savez("other.npz", z=1)
    np.save("good.npy", np.ones((9, 9), np.float32))
    whole = (tmp_path / "m.onnx").read_bytes()
    for name, content in {
        "cut.onnx": whole[:60],
        "empty.onnx": b"",
        "text.onnx": b"hello\n",
        "m.txt": b"x",
        "w.pt": b"x",
        "text.npy": b"1,2",
        "text.npz": b"1,2",
        "in.json": b'{"x": [[1]]}',
        "empty.npy": b"",
        "cut.npy": (tmp_path / "good.npy").read_bytes()[:200],
        "cut.npz": (tmp_path / "other.npz").read_bytes()[:100],
        "archive.npy": (tmp_path / "other.npz").read_bytes(),
    }.items():
        (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "missing.onnx does not exist"),
        ("missing.py", "Cannot read missing.py"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "cut off"),
        ("text.onnx", "not an ONNX model"),
        ("m.txt", "not a kind of file that stepper opens"),
        ("w.pt", "Load the module in Python"),
        (".", "not a SavedModel"),
        ("m.onnx --feed xx=1", "no tensor named xx"),
        ("m.onnx --feed x", "NAME=VALUE"),
        ("m.onnx --feed x=[1]", "shape (1,) does not fit the declared shape (batch, width)"),
        ("m.onnx --feed x=[['a']]", "not a number"),
        ("m.onnx --feed x=1+", "Bad expression"),
        ("m.onnx --feed x=missing.npy", "Cannot read missing.npy"),
        ("m.onnx --feed x=pickled.npy", "pickled objects"),
        ("m.onnx --feed x=text.npy", "not a .npy file"),
        ("m.onnx --feeds pickled.npz", "pickled objects"),
        ("m.onnx --feeds text.npz", "not a .npz file"),
        ("m.onnx --feeds good.npy", "one array with no name. Give it as --feed NAME=good.npy"),
        ("m.onnx --feeds in.json", "in.json is not a .npz file. Write one with np.savez"),
        ("m.onnx --feed x=in.json", "in.json is not a .npy file. Write one with np.save"),
        ("m.onnx --feed x=other.npz", "Give it with --feeds"),
        ("m.onnx --feed x=archive.npy", "is an archive"),
        ("m.onnx --feed x=empty.npy", "empty.npy is empty"),
        ("m.onnx --feed x=cut.npy", "cut.npy is cut off"),
        ("m.onnx --feeds cut.npz", "cut.npz is cut off"),
        ("m.onnx --provider quantum", "no execution provider quantum. It has: "),
        ("m.onnx --custom-ops missing.so", "Cannot load custom ops from missing.so"),
        ("diff m.onnx m.onnx --custom-ops m.txt", "Cannot load custom ops from m.txt"),
        ("missing.py --custom-ops a.so", "--custom-ops does not apply to a script"),
        ("m.onnx --feeds other.npz", "none of the model's inputs"),
        ("m.onnx --fetch tt", "tt is not in the graph"),
        ("m.onnx --dim btach=3", "There are: batch, width."),
        ("m.onnx --memory-limit lots", "not a size"),
        ("m.onnx --signature a", "does not apply"),
        ("m.onnx --nonsense", "unrecognized arguments"),
        ("check empty.onnx", "is empty"),
        ("diff m.onnx cut.onnx", "cut off"),
        ("", "required"),
    ],
)
def test_a_wrong_call_gives_one_line_and_status_2(arguments, message):
    done = stepper(*arguments.split())
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err


def test_made_up_inputs():
    assert "Made up inputs: x float32 (2, 3)." in stepper("m.onnx").out
    assert "x float32 (7, 2)" in stepper("m.onnx", "--dim", "batch=7").out
    assert stepper("m.onnx", typed="pt x").out == stepper("m.onnx", typed="pt x").out
    assert "made-up inputs: x" in stepper("check", "m.onnx").out
    assert "made-up inputs: x" in stepper("m.onnx", typed="why y").out


def test_made_up_sizes_give_way_to_the_model():
    onnx.save(model("g (float[N] a, float[M] b) => (float[N] y) { y = Add (a, b) }"), "add.onnx")
    assert stepper("add.onnx", typed="run").status == 0


def test_minilm_steps_to_its_end_with_no_other_argument(minilm):
    done = stepper(
        minilm, typed="cont\npt attention_mask\neval `input_ids`.max() > 1\npt last_hidden_state"
    )
    assert done.status == 0
    for part in ("array([[1, 1, 1],\n       [1, 1, 1]])", "\nTrue\n", "shape: (2, 3, 384)"):
        assert part in done.out


def test_feeds_fetches_and_reading_a_dump_back():
    with open("My X.NPY", "wb") as file:
        np.save(file, np.float64([[1, np.e]]))
    first = stepper(
        "m.onnx", "--feed", "x=My X.NPY", "--memory-limit", "0", typed="cont\ndump d.npz\npt y"
    )
    assert "Made up" not in first.out
    again = stepper("m.onnx", "--feeds", "d.npz", "--fetch", "t", typed="cont\npt t\npt y")
    assert "Left out of d.npz, since they are not inputs: t, w, y." in again.out
    assert "y is not in the transitive closure" in again.out
    assert "shape: (1, 2)" in again.out


@pytest.mark.parametrize(
    ("dtype", "declared"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float"), ("float8_e4m3fn", "float8e4m3fn")],
)
def test_a_narrow_array_that_numpy_saved_is_a_feed(dtype, declared):
    import ml_dtypes

    x = np.array([1.5, -3], getattr(ml_dtypes, dtype))
    np.save("x.npy", x)
    np.savez("x.npz", x=x)
    text = f"g ({declared}[2] x) => (float[2] y) {{ y = Cast <to = 1> (x) }}"
    onnx.save(model(text, 21), "cast.onnx")
    for feed in ("--feed", "x=x.npy"), ("--feeds", "x.npz"):
        assert "[ 1.5, -3. ]" in stepper("cast.onnx", *feed, typed="cont\npt y").out


def test_no_file_that_a_model_names_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    proto = model(TEXT, w=np.float32(2))
    config = {"session_options": {"enable_profiling": 1, "optimized_model_filepath": "m.txt"}}
    proto.metadata_props.add(key="ort_config", value=json.dumps(config))
    onnx.save(proto, "m.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command in ("m.onnx -c cont", "check m.onnx", "diff m.onnx", "diff m.onnx m.onnx"):
        assert stepper(*command.split(), "--feed", "x=[[2, 3]]").status == 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_archive_loses_no_dtype(tmp_path):
    import ml_dtypes

    text = np.array(["é", "a\0"], object)
    values = {
        "a/b:0": np.float16([1]),
        "bf": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "i4": np.array([-7], ml_dtypes.int4),
        "text": text,
        "bytes": np.array([b"\xff\0"], object),
        "sequence": [np.int8([1]), text],
        "map": {"k": 2.5},
        "none": None,
        "sparse": SparseTensorValue(np.int64([[0]]), np.float32([1]), np.int64([2])),
        "ragged": RaggedTensorValue(np.int32([1]), np.int64([0, 1, 1])),
    }
    save_archive(tmp_path / "v.npz", values.items())
    loaded, others = load_archive(tmp_path / "v.npz", bool)
    assert ({name: repr(value) for name, value in loaded.items()}, others) == (
        {n: repr(v) for n, v in values.items()},
        [],
    )
    assert np.load(io.BytesIO((tmp_path / "v.npz").read_bytes()))["bf"][0] == 1.5


def test_check_gives_a_status_and_one_json_object():
    assert json.loads(stepper("check", "m.onnx", "--feed", "x=[[1]]", "--json").out)["ok"]
    done = stepper("check", "m.onnx", "--feed", "x=[[1, -1]]", "--json")
    expected = {
        "ok": False,
        "kind": "nan",
        "node": "t_node",
        "op": "Log",
        "tensor": "t",
        "frames": [],
    }
    assert done.status == 1
    assert json.loads(done.out).items() >= expected.items()
    done = stepper("check", "cut.onnx", "--json")
    assert (done.status, json.loads(done.out)["ok"]) == (2, False)


def test_check_names_the_files_of_a_folder_that_fail(tmp_path):
    (tmp_path / "inputs").mkdir()
    for name, value in {"a": 1, "b": 0, "c": 2, "d": -1}.items():
        np.savez(f"inputs/{name}.npz", x=[[value]])
    done = stepper("check", "m.onnx", "--feeds", "inputs", "--json")
    assert (done.status, json.loads(done.out)["failed"]) == (1, ["b.npz", "d.npz"])


def test_diff():
    feed = "--feed", "x=[[2, 3]]"
    assert stepper("diff", "m.onnx", "m.onnx", *feed).status == 0
    assert stepper("diff", "m.onnx", *feed).status == 0
    assert stepper("diff", "m.onnx", "changed.onnx", *feed, "--rtol", "0.5").status == 0
    done = stepper("diff", "m.onnx", "changed.onnx", *feed, "--json")
    expected = {"kind": "mismatch", "node": "y_node", "weight": "w"}
    assert done.status == 1
    assert json.loads(done.out).items() >= expected.items()
    assert (
        "-->(4 / 4)  [  H   ] y_node" in stepper("diff", "m.onnx", "changed.onnx", *feed, "-i").out
    )
    assert "the weight w is 3.0, not 2.0" in stepper("changed.onnx", *feed, typed="diff m.onnx").out


def test_diff_draws_the_error(tmp_path):
    pytest.importorskip("matplotlib")
    stepper("diff", "m.onnx", "changed.onnx", "--plot", "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_extract_gives_a_valid_model_that_reproduces_the_part():
    stepper("m.onnx", "--feed", "x=[[2, 3]]", typed="extract y_node -w part")
    part = onnx.load("part/model.onnx")
    onnx.checker.check_model(part, full_check=True)
    np.testing.assert_allclose(
        natively(part, dict(np.load("part/inputs.npz")))[0], 2 * np.log([[2, 3]]), 1e-6
    )


def test_extract_saves_a_node_that_fails():
    onnx.save(
        model("g (float[N, M] x) => (float[N, M] y) { t = Neg (x)  y = MatMul (t, t) }"), "bad.onnx"
    )
    stepper("bad.onnx", "--feed", "x=[[2, 3]]", typed="extract y_node -w part")
    onnx.checker.check_model("part/model.onnx")
    assert "MatMul" in stepper("check", "part/model.onnx", "--feeds", "part/inputs.npz").out


def test_an_archive_of_format_version_1_opens():
    values, _ = load_archive(ROOT / "tests/cases/archive_version_1.npz", bool)
    assert (values["half"].dtype.name, values["half"].tolist()) == ("bfloat16", [1.5])
    assert [item.tolist() for item in values["sequence"]] == [[1, 2], ["a\0"]]
