"""Unmodified scripts under the command line, and the examples."""

import json

import pytest

from tests.support import EXAMPLES, python, stepper

OPT = EXAMPLES / "opt_graph.py"


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "my script.PY"
        path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        return path

    return write


def test_the_main_job_in_a_process_of_its_own():
    done = python(
        "-m", "stepper", OPT, "-c", "inject d 20", typed="\ufeffcont e\r\npt e\r\nquit\r\n"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Run #1: start\n   -->(1 / 25)")
    assert done.stdout.endswith("\n600.0\n")
    assert "\x1b" not in done.stdout


def test_two_runs_let_the_program_go_on_and_a_failed_command_gives_status_1():
    assert "f = " not in stepper(OPT, typed="run").out
    done = stepper(OPT, typed="pt nothing\nrun\nrun")
    assert (done.status, done.out.splitlines()[-1]) == (1, "f = [[-600.0, -0.0], [-0.0, -1200.0]]")


def test_input_that_is_not_utf8_gives_one_error():
    typed = "cont c\npt c\n".encode("utf-16").decode(errors="surrogateescape")
    assert stepper(OPT, typed=typed).out.endswith("\nERROR: Standard input is not UTF-8 text.\n")


def test_a_script_gets_its_arguments_and_its_folder(script, tmp_path):
    (tmp_path / "neighbour_of_script.py").write_text("value = 4")
    text = "import sys, neighbour_of_script as n, stepper as st\n"
    text += (
        "if __name__ == '__main__': print(st.Session().run(st.constant(n.value)), sys.argv[1:])\n"
    )
    assert stepper(script(text), "-c", "run -n", "--", "-c", "x y").out.endswith(
        "4 ['-c', 'x y']\n"
    )


def test_a_script_that_raises_shows_its_own_traceback(script):
    done = stepper(script("def f():\n    return 1 / 0\nf()\n"))
    assert done.status == 1
    assert done.err.count('  File "') == 2
    assert done.err.endswith("ZeroDivisionError: division by zero\n")
    assert "SyntaxError" in stepper(script("def")).err


def test_a_script_that_runs_no_graph(script):
    text = "import stepper as st\nst.Session().run(st.Variable(1).initializer)\n"
    done = stepper(script(text))
    assert (done.status, done.out) == (2, "")
    assert "never ran a graph" in done.err


def test_a_script_that_never_imports_onnxruntime_does_not_load_it(script):
    text = "import sys, stepper as st\nst.Session().run([st.constant(1)])\n"
    text += "print('onnxruntime' in sys.modules)"
    assert python("-m", "stepper", script(text), typed="run -n").stdout.endswith("False\n")


def test_trace_runs_every_call_without_stopping():
    done = stepper(EXAMPLES / "nan_training.py", "--trace", "^loss$", "-m", "nan-inf")
    assert "Run #" not in done.out
    assert (
        "loss:0  float32 ()  run #22: finite\nloss:0  float32 ()  run #23: 1 NaN, 0 Inf\n"
        in done.out
    )


def test_check_stops_a_script_at_its_first_finding():
    done = stepper("check", EXAMPLES / "nan_training.py", "--json")
    report = json.loads(done.out)
    assert (done.status, report["ok"], report["run"], report["node"]) == (1, False, 23, "log_p")
    assert "step 20" in done.err
    assert "step 30" not in done.err
    assert stepper("check", OPT).status == 0
    assert (
        "\n-inf\n"
        in stepper("check", EXAMPLES / "nan_training.py", "-i", typed="pt log_p[0, 1]").out
    )


def test_check_reports_once_though_the_script_cleans_up(script):
    text = "import stepper as st\nbad, sess = st.log(0.0), st.Session()\n"
    text += "try: sess.run(bad)\nfinally: sess.run(bad)\n"
    assert json.loads(stepper("check", script(text), "--json").out)["run"] == 1


class TestOnnxruntimeProgram:
    @pytest.fixture
    def app(self, script, tmp_path):
        from tests.onnx_support import model, onnx

        text = "g (float[N] x) => (float y) <int64 one = {1}> { t = Log (x)  y = Gather (t, one) }"
        onnx.save(model(text), tmp_path / "m.onnx")
        return script(
            "import numpy as np, onnxruntime as ort\n"
            "ort.set_default_logger_severity(4)\n"
            f"sess = ort.InferenceSession({str(tmp_path / 'm.onnx')!r})\n"
            "for x in ([1, 1], [2, 1], [3, 0], [4]):\n"
            "    print('got', sess.run(['y'], {'x': np.float32(x)}))\n"
        )

    def test_it_stops_with_the_real_feeds(self, app):
        done = python("-m", "stepper", app, typed="run -t 2\npf x\nrun -f has_inf_or_nan\nwhy\n")
        for part in ("Run #2: end", "array([2., 1.])", "Run #3: end", "log of 0"):
            assert part in done.stdout
        assert done.stdout.count("got [array(0., dtype=float32)]") == 2

    def test_a_feed_that_onnxruntime_refuses_is_not_shown_as_a_good_run(self, app):
        app.write_bytes(app.read_bytes().replace(b"np.float32", b"np.float64"))
        done = stepper(app, typed="run")
        assert "x is fed float64, but the model takes float32" in done.out
        assert "onnxruntime_pybind11_state.InvalidArgument" in done.err
        assert stepper("check", app).status == 1

    def test_a_kept_injection_reaches_the_program(self, app):
        out = stepper(app, typed="inject t [5, 6]\nrun --keep\nrun").out
        assert "got [array(6., dtype=float32)]" in out

    def test_a_call_that_fails_is_replayed_and_then_raises_onnxruntimes_error(self, app):
        done = stepper(app, typed="run -t 99\nrun")
        assert 'Run #4: error\nERROR: Node "y_node" (Gather) failed' in done.out
        assert "onnxruntime_pybind11_state.InvalidArgument" in done.err


@pytest.mark.parametrize(
    ("error", "repair", "result"),
    [
        ("shape_mismatch", "inject ph_float [[0, 1, 2]]", "[[ 5.]\n [-1.]]\n"),
        ("uninitialized_variable", "inject v [[-2], [-3], [6]]", "[[ 9.]\n [11.]]\n"),
    ],
)
def test_debug_errors(error, repair, result):
    example = EXAMPLES / "debug_errors.py", "--error", error
    assert python(*example).returncode == 1
    options = "--debug", "true", "--ui_type", "readline", "--use_random_config_path"
    done = python(*example, *options, typed=f"run\n{repair}\nrun\nrun\n")
    assert "Stopped before" in done.stdout
    assert (done.returncode, done.stdout[-len(result) :]) == (0, result)


def test_debug_errors_without_one():
    assert python(EXAMPLES / "debug_errors.py", "--error", "no_error").stdout == "[[ 5.]\n [-1.]]\n"


def test_debug_fibonacci():
    example = EXAMPLES / "debug_fibonacci.py"
    assert python(example).stdout == "Fibonacci number at position 20:\n[[6765]]\n"
    assert "mutually exclusive" in python(example, "--debug", "--tensorboard", "x").stderr
