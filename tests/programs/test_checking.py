"""`stepper check SCRIPT`: the program's own run, and the three answers."""

import json

import numpy as np
import pytest

from stepper.importers import Framework
from stepper.prompt.render import progress
from tests.support import stepper

NATIVE = """
import sys, time, numpy as np, stepper as st
x = st.placeholder(st.float32, name="x")
root, sess = st.sqrt(x, name="root"), st.Session()
"""
# A framework of the script's own, whose real run need not agree with stepping.
FOREIGN = f"""{NATIVE}
from stepper.engine.host import Step, SessionHost
from unittest.mock import patch
def call(real, start=lambda **how: sess.start(root, {{x: 4}}, **how), **more):
    with patch.object(SessionHost, "call", lambda *_: Step(start, lambda: real, **more)):
        return sess.run(None)
def refuse(**how):
    raise st.errors.StepperError("It is too odd.")
"""
TENSORFLOW = """
import numpy as np, tensorflow as tf
v1 = tf.compat.v1
with tf.Graph().as_default(), v1.Session() as sess:
"""


@pytest.fixture
def check(tmp_path):
    def run(text, *options):
        (tmp_path / "s.py").write_text(text)
        done = stepper("check", tmp_path / "s.py", "--json", *options)
        done.report = json.loads(done.out)
        return done

    return run


@pytest.mark.parametrize("kind", ["nan", "inf"])
def test_what_only_the_real_run_gives_is_a_finding(check, kind):
    done = check(f"{FOREIGN}print('got', call(2.5))\ncall(np.float32('{kind}'))")
    expected = {"kind": kind, "tensor": "root:0", "run": 2, "stepped": "finite", "node": None}
    assert (done.status, done.report.items() >= expected.items()) == (1, True)
    assert "got 2.5" in done.err


def test_the_program_goes_on_after_a_call_that_cannot_be_stepped(check):
    done = check(f"{FOREIGN}call(1.0, refuse)\nsess.run(root, {{x: -1}})")
    assert (done.status, done.report["run"], done.report["node"]) == (1, 2, "root")
    assert check(f"{FOREIGN}call(np.nan, refuse)").report["kind"] == "nan"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{FOREIGN}call(1.0)\ncall(1.0, refuse)", "call #2 could not be checked. It is too odd."),
        (f"{FOREIGN}call(1.0, lambda **how: sess.start(root, **how))", "Only when it is stepped"),
        (f"{FOREIGN}call(1.0, lambda **how: open('gone'))", "stepper itself failed"),
        (NATIVE, "never ran a graph"),
        (f"{NATIVE}sess.run(root, {{x: 1}})\nsys.exit(3)", "exited with 3 after 1 call"),
        (f"{NATIVE}sess.run(root, {{x: 1}})\n1 / 0", "ZeroDivisionError"),
        ("def", "SyntaxError"),
    ],
    ids=["refused", "fails only stepped", "cannot open", "no call", "status", "raises", "syntax"],
)
def test_cannot_tell(check, text, reason):
    done = check(text)
    assert (done.status, done.report["ok"], done.report["kind"]) == (2, False, "cannot_tell")
    assert reason in done.report["summary"]


def test_a_call_that_initializes_is_checked_but_not_numbered(check):
    text = NATIVE + "sess.run(st.Variable({}).initializer)\nsess.run(root, {{x: 1}})"
    report = check(text.format("st.sqrt(-2.0, name='start')")).report
    assert (report["node"], report["while_initializing"], "run" in report) == ("start", True, False)
    assert check(text.format("np.inf, trainable=False")).report["summary"].endswith("in 1 call.")


def test_commands_are_run_at_the_finding(check):
    done = check(f"{NATIVE}sess.run(root, {{x: -7}})", "-c", "pt x")
    assert (done.status, done.err.splitlines()[-1]) == (1, "-7.0")


def test_a_float16_overflow_that_the_cpu_hides(check, tmp_path):
    from tests.onnx_support import model, onnx

    text = "g (float16[1] x) => (float16[1] y) { square = Mul (x, x)  y = Sqrt (square) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    done = check(
        f"import numpy as np, onnxruntime as ort\n"
        f"s = ort.InferenceSession({str(tmp_path / 'm.onnx')!r})\n"
        "s.run(None, {'x': np.float16([300])})"
    )
    expected = {"kind": "inf", "op": "Mul", "real_results": "finite", "in_float16": True}
    assert done.report.items() >= expected.items()


class TestTensorFlow:
    @pytest.fixture(autouse=True)
    def needs_tensorflow(self):
        pytest.importorskip("tensorflow")

    def test_a_call_runs_once_with_its_own_options(self, check):
        done = check(
            f"{TENSORFLOW}"
            "    n = v1.Variable(0.0); step = n.assign_add(1.0); sess.run(n.initializer)\n"
            "    seen, full = v1.RunMetadata(), v1.RunOptions(trace_level=3)\n"
            "    sess.run(step, options=full, run_metadata=seen)\n"
            "    item = v1.data.make_one_shot_iterator(tf.data.Dataset.range(5)).get_next()\n"
            "    items = [int(sess.run(item)) for _ in range(2)]\n"
            "    print('got', sess.run(n), bool(seen.step_stats.dev_stats), items)\n"
        )
        assert (done.status, "got 1.0 True [0, 1]" in done.err) == (0, True)

    def test_other_ways_into_a_session(self, check):
        made = check(f"{TENSORFLOW}    sess.make_callable(tf.sqrt(-1.0, name='root'))()")
        assert made.report["node"] == "root"
        text = "    y = tf.sqrt(1.0); sess.run(y); sess.partial_run(sess.partial_run_setup(y), y)"
        assert "partial_run" in check(TENSORFLOW + text).report["unseen"][0]

    @pytest.mark.parametrize("form", ["root", "root.get_concrete_function(x)"])
    @pytest.mark.parametrize(("x", "call"), [(1.0, None), (-1.0, 2)])
    def test_a_function_beside_a_session_is_checked_too(self, check, form, x, call):
        done = check(
            f"{TENSORFLOW}    sess.run(tf.sqrt(1.0))\n"
            f"root, x = tf.function(lambda x: tf.sqrt(x), autograph=False), tf.constant({x})\n"
            f"{form}(x)"
        )
        assert (done.report["ok"], done.report.get("run")) == (call is None, call)


def test_a_folder_with_a_file_that_cannot_be_read(tmp_path):
    from tests.onnx_support import model, onnx

    onnx.save(model("g (float[1] x) => (float[1] y) { y = Sqrt (x) }"), tmp_path / "m.onnx")
    np.savez(tmp_path / "good.npz", x=np.float32([1]))
    command = "check", tmp_path / "m.onnx", "--feeds", tmp_path
    assert stepper(*command).out == "Clean: no NaN or Inf matters in 1 file.\n"
    (tmp_path / "torn.npz").write_bytes(b"PK")
    done = stepper(*command)
    assert (done.status, done.out[:25]) == (2, "Cannot tell: 1 of 2 files")


def test_progress_off_a_terminal(check, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_LOG_LINE", 0.01)
    wait = "for _ in range(3000):\n    if 'Run #1' in sys.stderr.getvalue(): break\n"
    wait += "    time.sleep(0.01)"
    done = check(f"{NATIVE}sess.run(root, {{x: 1}})\n{wait}")
    assert "stepper: Run #1" in done.err
    assert "\r" not in done.err


def test_an_interrupted_command_is_no_success(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "s.py").write_text(f"{NATIVE}sess.run(root, {{x: 1}})")
    assert stepper(tmp_path / "s.py", "-c", "cont root").status == 0
    monkeypatch.setattr("stepper.engine.frame.Frame.advance", interrupt)
    assert stepper(tmp_path / "s.py", "-c", "cont root").status == 1


@pytest.mark.parametrize(("line", "status"), [("__import__('wave')", 0), ("import wave", 2)])
def test_a_framework_that_cannot_be_watched_matters_if_the_script_uses_it(
    check, monkeypatch, line, status
):
    monkeypatch.setattr("stepper.programs.hosts.FRAMEWORKS", [Framework("wave", ("wave",), "")])
    done = check(f"{NATIVE}{line}\nsess.run(root, {{x: 1}})")
    assert (done.status, "wave were not watched" in done.out) == (status, status == 2)
