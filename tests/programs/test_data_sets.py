"""`--feeds FOLDER`, in one process and on Dask's workers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from stepper.analysis.precision.draft import _Check
from stepper.cli import data_sets
from tests.onnx_support import model, onnx
from tests.support import stepper

TEXT = "g (float[1] x, float[1] k) => (float[1] y) { a = Add (x, w)  b = %s (a)  y = Div (k, b) }"
SQUARES = "g (float[1] x) => (float[1] y) { n = Neg (x)  s = Mul (n, n)  y = Sqrt (s) }"
VALUES = {"a": 2, "b": -3, "c": 0, "d": -9, "e": 5}
CHECK = "check", "m.onnx", "--feed", "k=k.npy", "--json", "--feeds"
DIFF = "diff", "abs.onnx", "relu.onnx", "--feed", "k=k.npy", "--json", "--feeds"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, op in {"m": "Sqrt", "abs": "Abs", "relu": "LeakyRelu"}.items():
        apart = {"save_as_external_data": True, "location": f"{name}.bin", "size_threshold": 0}
        onnx.save(model(TEXT % op, w=np.float32([0])), f"{name}.onnx", **apart)
    np.save("k.npy", np.float32([1]))
    Path("in puts").mkdir()
    for name, value in VALUES.items():
        np.savez(f"in puts/{name}.npz", x=[value])
    Path("in puts/torn.NPZ").write_bytes(b"PK")


def many(count):
    Path("many").mkdir()
    for number in range(count):
        np.savez(f"many/{number:04}.npz", x=[number % 7 - 1])
    return "many"


def test_failures_are_grouped_by_node():
    report = json.loads(stepper(*CHECK, "in puts").out)
    assert (report["checked"], report["unread"]) == (5, ["torn.NPZ"])
    assert report["groups"] == [
        {"node": "b_node", "op": "Sqrt", "files": ["b.npz", "d.npz"]},
        {"node": "y_node", "op": "Div", "files": ["c.npz"]},
    ]
    assert '  2 at "b_node" (Sqrt): b.npz, d.npz' in report["notes"]


def test_diff_reports_on_the_worst_input():
    # 1 / (0.01 x) is further from 1 / |x| the smaller x is.
    np.savez("in puts/f.npz", x=[-0.5])
    done = stepper(*DIFF, "in puts", "-c", "pt x")
    report = json.loads(done.out)
    assert (done.status, report["failed"]) == (1, ["b.npz", "d.npz", "f.npz"])
    assert (report["worst"], report["groups"][0]["files"]) == ("f.npz", ["f.npz", "b.npz", "d.npz"])
    assert "[-0.5]" in done.err


def test_agreement_needs_every_file():
    os.remove("in puts/c.npz"), os.remove("in puts/b.npz"), os.remove("in puts/d.npz")
    assert stepper(*DIFF, "in puts").status == 2
    os.remove("in puts/torn.NPZ")
    assert json.loads(stepper(*DIFF, "in puts").out)["summary"] == "The models agree on 2 files."


def test_the_runtime_that_agrees_is_named():
    if find_spec("openvino") is None:
        pytest.skip("needs OpenVINO")
    Path("one").mkdir()
    np.savez("one/a.npz", x=[2], k=[1])
    done = stepper("diff", "abs.onnx", "--runtime", "openvino", "--feeds", "one")
    assert done.out == "Stepping and OpenVINO agree on 1 file.\n"


def test_onnx_test_data_by_position_or_by_name():
    def write(number, *tensors):
        Path(f"zoo/test_data_set_{number}").mkdir(parents=True)
        for at, (name, value) in enumerate(tensors):
            proto = onnx.numpy_helper.from_array(np.float32([value]), name)
            onnx.save_tensor(proto, f"zoo/test_data_set_{number}/input_{at}.pb")

    write(0, ("", -1), ("", 1)), write(1, ("k", -1), ("x", 1)), write(2, ("", 1), ("", 1))
    Path("zoo/test_data_set_2/input_1.pb").write_bytes(b"\xff")
    report = json.loads(stepper("check", "m.onnx", "--feeds", "zoo", "--json").out)
    assert (report["failed"], report["unread"]) == (["test_data_set_0"], ["test_data_set_2"])
    assert stepper("check", "m.onnx", "--feeds", "zoo/test_data_set_1").status == 0


def test_ctrl_c_keeps_the_results_so_far(monkeypatch):
    def interrupted(judge, models, file):
        if file.name == "c.npz":
            raise KeyboardInterrupt
        return report_on(judge, models, file)

    report_on = data_sets.report_on
    monkeypatch.setattr(data_sets, "report_on", interrupted)
    done = stepper(*CHECK, "in puts")
    report = json.loads(done.out)
    assert (done.status, report["failed"], report["not_reached"]) == (130, ["b.npz"], 4)


def test_workers_need_a_folder():
    assert "need --feeds with a folder" in stepper("check", "m.onnx", "--jobs", "2").err


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_the_model(process):
    # A child may have ended since it was listed.
    with suppress(psutil.NoSuchProcess):
        return any("onnxruntime" in each.path for each in process.memory_maps())


def is_a_worker(process):
    with suppress(psutil.NoSuchProcess):
        return "spawn_main" in str(process.cmdline())


def test_local_workers_give_the_same_answer_although_one_is_killed():
    pytest.importorskip("distributed")
    command = [sys.executable, "-m", "stepper", *CHECK, many(300), "--jobs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        main = psutil.Process(running.pid)
        worker = wait_for(lambda: next(filter(has_the_model, main.children()), running.poll()))
        family = [main, *main.children()]
        sockets = [s for p in family for s in p.net_connections() if s.status == "LISTEN"]
        worker.send_signal(signal.SIGKILL)
        out = running.stdout.read()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert (running.returncode, out) == (1, stepper(*CHECK, "many").out)
    assert not psutil.wait_procs(family[1:], timeout=30)[1]


def test_ctrl_c_while_local_workers_start():
    pytest.importorskip("distributed")
    command = [sys.executable, "-m", "stepper", *CHECK, many(300), "--jobs", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as running:
        main = psutil.Process(running.pid)
        wait_for(lambda: any(map(is_a_worker, main.children())))
        time.sleep(0.1)
        os.killpg(running.pid, signal.SIGINT)
        out, err = running.communicate()
    assert (running.returncode, json.loads(out)["stopped_by"]) == (130, "Ctrl-C")
    assert "Traceback" not in err


def test_a_cluster_with_no_shared_disk_gives_the_same_answer(tmp_path):
    distributed = pytest.importorskip("distributed")
    (far := tmp_path / "far").mkdir()
    with ExitStack() as undo:

        def start(*arguments):
            # Elsewhere, the relative paths of the command line lead to nothing.
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen(command, cwd=far, stderr=subprocess.DEVNULL)
            undo.callback(process.wait)
            undo.callback(process.kill)

        start("scheduler", "--port", "0", "--scheduler-file", "s.json")
        for _ in range(2):
            start("worker", "--scheduler-file", "s.json", "--no-nanny", "--local-directory", ".")
        client = undo.enter_context(distributed.Client(scheduler_file=far / "s.json", timeout=120))
        for command in (CHECK, DIFF):
            spread = stepper(*command, "in puts", "--scheduler", client.scheduler.address)
            assert (spread.status, spread.out) == (1, stepper(*command, "in puts").out), spread.err
        os.remove("in puts/torn.NPZ")
        # Only the last feed overflows, so a worker must find that the first plan is too small.
        onnx.save(model(SQUARES), "squares.onnx")
        np.savez("in puts/z.npz", x=[300])
        plan = "precision", "squares.onnx", "--to", "float16", "--json", "--feeds", "in puts"
        plan += "-w", "mixed.onnx"
        with mock.patch.object(_Check, "of", autospec=True, side_effect=_Check.of) as here:
            spread = stepper(*plan, "--scheduler", client.scheduler.address)
        assert json.loads(spread.out)["keep"] == ["s_node", "y_node"], spread.err
        # The workers check the mixed model on all but the two feeds of the search.
        assert here.call_count == 2 < json.loads(spread.out)["checked"]
        assert spread.out == stepper(*plan).out
        assert not list(far.rglob("*.onnx"))

        # As if the scheduler had another version of stepper.
        client.run_on_scheduler(exec, f"import {data_sets.__name__} as v; del v.report_on")
        done = stepper(*CHECK, "in puts", "--scheduler", client.scheduler.address)
        assert done.status == 2 and done.err.startswith("ERROR: The scheduler needs stepper")


def test_a_scheduler_that_is_not_there(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("stepper.cli.workers._SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        done = stepper(*CHECK, "in puts", "--scheduler", address)
    assert (done.status, done.err) == (2, f"ERROR: Cannot reach a Dask scheduler at {address}.\n")


def test_what_a_folder_holds_besides_feeds_is_named():
    Path("in puts/torn.NPZ").unlink()
    Path("in puts/more").mkdir()
    np.savez("in puts/more/f.npz", x=[-1])
    np.save("in puts/g.npy", [-1])
    done = stepper("diff", "abs.onnx", "abs.onnx", "--feed", "k=k.npy", "--feeds", "in puts")
    assert "Not read, as they are not .npz files: g.npy, more/." in done.out


def test_a_folder_that_passes_has_the_figures_of_its_noisiest_file():
    signature, x = "g (float[4] x) => (float[4] y)", np.float32([1.3, -2.2, 0.4, 3.1])
    coded = "{ q = QuantizeLinear (x, step, zero)  y = DequantizeLinear (q, step, zero) }"
    onnx.save(model(signature + "{ y = Identity (x) }"), "f.onnx")
    onnx.save(model(signature + coded, step=np.float32(0.5), zero=np.int8(0)), "q.onnx")
    Path("feeds").mkdir()
    for name, size in {"a": 9, "b": 2, "c": 7}.items():
        np.savez(f"feeds/{name}.npz", x=size * x)
    done = stepper("diff", "f.onnx", "q.onnx", "--feeds", "feeds", "--json")
    report, noise = json.loads(done.out), 2 * x - np.rint(4 * x) / 2
    assert (done.status, report["worst"], len(report["ranking"])) == (0, "b.npz", 1)
    assert report["snr_db"] == pytest.approx(10 * np.log10(4 * x @ x / (noise @ noise)), abs=0.01)
