"""What is written for someone else has no path, argument or variable, and little source."""

import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stepper as st
from stepper.analysis.report import Report
from stepper.sharing.save import save_call
from stepper.sharing.text import Redactor
from stepper.sources import SourceLine
from tests.page.reading import parsed, text
from tests.saving.looking import holds
from tests.support import stepper

pytestmark = pytest.mark.filterwarnings("ignore::stepper.errors.SavedCallWarning")

HEAD = """\
import os, sys, numpy as np
def load(token):
    return np.float32([1, -1])
SECRETS = f"{sys.argv[-1]} {os.environ['API_KEY']} {os.path.abspath('data/train.csv')}"
"""
PROGRAMS = {
    "native": """
import stepper as st
x = st.constant(load(token="INPUT")) * 2
note = "NEIGHBOUR"
y = st.log(x)  # guilty
st.Session().run([y, st.print(SECRETS, y)])
""",
    "torch": """
import torch
x = torch.tensor(load(token="INPUT")).mul(2)
note = "NEIGHBOUR"
def main(token):
    y = x.log()  # guilty
    torch._assert_async(torch.ones(1), SECRETS)
    print(y.sum().item())
main("CALLER")
""",
    "jax": """
import jax, jax.numpy as jnp
x = jnp.asarray(load(token="INPUT")) * 2
@jax.jit
def step(x):
    y = jnp.log(x)  # guilty
    note = "NEIGHBOUR"
    jax.debug.print(SECRETS + "{}", x)
    return y
step(x), "CALLER"
""",
    "tensorflow": """
import tensorflow as tf
open("note.txt", "w").write("text")
@tf.function
def step():
    x = tf.constant(load(token="INPUT")) * 2
    y = tf.math.log(x)  # guilty
    note = "NEIGHBOUR"
    tf.print(SECRETS, x)
    tf.debugging.Assert(tf.size(y) > tf.cast(x[0], tf.int32) - 5, [SECRETS])
    return y, tf.io.read_file(os.path.abspath("note.txt")), tf.debugging.check_numerics(x, SECRETS)
step(), "CALLER"
""",
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Checks a script with made-up secrets about it, and asserts that none of them is written."""
    rng = random.Random(0)
    argument, variable = (f"key-{rng.getrandbits(64):x}" for _ in range(2))
    monkeypatch.setenv("API_KEY", variable)

    def run(program):
        (script := tmp_path / "my project" / "job.py").parent.mkdir()
        script.write_text(HEAD + program)
        words = ["check", str(script), "--save", "bug", "--html", "page.html", "--", argument]
        monkeypatch.setattr(sys, "argv", ["stepper", *words])
        done = stepper(*words)
        assert "ERROR" not in done.err
        written = [path for path in ("bug", "page.html") if Path(path).exists()]
        private = (
            argument,
            variable,
            tmp_path,
            sys.prefix,
            "my project",
            "INPUT",
            "NEIGHBOUR",
            "CALLER",
        )
        assert [each for each in private if holds(each, *written)] == []
        done.page = parsed(Path("page.html").read_text("utf-8"))
        return done

    return run


@pytest.mark.parametrize("framework", PROGRAMS)
def test_only_the_guilty_line_is_written(run, framework):
    pytest.importorskip("numpy" if framework == "native" else framework)
    assert run(PROGRAMS[framework]).status == 1
    assert holds("# guilty", "bug") and holds("# guilty", "page.html")
    again = stepper("check", "bug")
    assert again.status == 1 and "log of a negative" in again.out and "# guilty" in again.out


def test_the_line_that_made_a_bad_input_has_no_text(run):
    done = run("import stepper as st\nst.Session().run(-st.constant(load('INPUT') * np.nan))")
    assert done.status == 1 and "job.py:6" in text(done.page)


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("raise KeyError(SECRETS[::-1], 'INPUT')", "with KeyError."),
        ("sys.exit(SECRETS + 'INPUT')", "exited with a message."),
        ("sys.exit(3)", "exited with 3"),
    ],
)
def test_a_page_does_not_repeat_what_a_script_died_with(run, ending, said):
    done = run(f"import stepper as st\nst.Session().run(-st.constant(1.0))\n{ending}")
    assert done.status == 2 and said in text(done.page.find(".//h1"))


def test_an_ops_error_keeps_the_rest_of_its_message(run):
    pytest.importorskip("torch")
    done = run("import torch\ntorch._assert_async(torch.zeros(1), 'Cannot use ' + SECRETS)")
    said = "Cannot use [hidden] [hidden] data/train.csv"
    assert done.status == 1 and said in text(done.page) and said in stepper("check", "bug").out


def test_text_that_a_function_returns_is_reworded(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("API_KEY", "key-123456")
    config = SimpleNamespace(folder=str(tmp_path / "checkpoint"), token="key-123456", size=3)
    st.debug(lambda x: (x.log(), config), (torch.ones(2),), commands=["save call"])
    assert not holds(tmp_path, "call") and not holds("key-123456", "call")
    assert holds("checkpoint", "call")


@pytest.mark.parametrize("framework", ["native", "tensorflow"])
def test_a_call_that_another_process_handed_over_is_redacted_too(framework, monkeypatch, sess):
    monkeypatch.setenv("API_KEY", "key-123456")
    if framework == "native":
        call = sess.start(st.print("key-123456", st.constant(1.0)))
    else:
        tf = pytest.importorskip("tensorflow")
        function = tf.function(lambda x: tf.debugging.check_numerics(x, "key-123456"))
        call = st.load(function, (tf.ones(2),)).start()
    save_call(call, Path("private"))
    stepper("check", "private", "--save", "shared")
    assert holds("key-123456", "private") and not holds("key-123456", "shared")


def test_an_optimizers_settings_are_redacted(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("API_KEY", "key-123456")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "run": "key-123456"}], lr=0.1)

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    st.debug(st.record(step, (torch.ones(1),)), commands=["save call"])
    assert st.load("call").graph.training.parameters[0].settings["run"] == "[hidden]"
    assert not holds("key-123456", "call")


def test_an_onnx_model_loses_its_exporters_notes():
    from tests.onnx_support import LOOP, model, onnx

    proto = model(LOOP)
    loop = proto.graph.node[0]
    body = loop.attribute[0].g
    stack = (
        'File "/home/someone/main.py", line 3, in main\n    run("PRIVATE")\n'
        'File "C:\\Users\\someone\\net.py", line 9, in forward\n    return x.log()'
    )
    for each in (proto, proto.graph, loop, loop.attribute[0], body, body.input[0], *body.node):
        each.doc_string = "PRIVATE"
    for node in (loop, *body.node):
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value="PRIVATE")
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'block', 'log']")
    proto.graph.name = "/home/someone/model.pb"
    onnx.save(proto, "m.onnx")
    np.savez("feeds.npz", n=5, x=np.float32([1, 2]))
    stepper("check", "m.onnx", "--feeds", "feeds.npz", "--save", "bug", "--html", "page.html")
    assert not holds("PRIVATE", "bug", "page.html") and not holds("someone", "bug", "page.html")
    report = st.check("bug")
    assert (report.module, report.source) == ("block", "net.py:9: return x.log()")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("no file '/mnt/someone/a.csv'.", "no file 'a.csv'."),
        (r"at D:\work\someone\a.bin, and ~/someone/b.bin", "at a.bin, and b.bin"),
        ("file:///tmp/someone/log", "file://log"),
        ("/venv/site-packages/lib/a.py:3: f(x)", "site-packages/lib/a.py:3: f(x)"),
        ("made at /x y/net.py:7: x.log()", "made at net.py:7: x.log()"),
        ("at net.py:7: 0 * NaN is NaN", None),
        ("made at /x y/net.py:8: load(key)", "made at net.py:8"),
        ('File "/z/a.py", line 2, in f\n    g(key)\nOops', 'File "a.py", line 2, in f\nOops'),
        ("gave 1234-5678 and hunter2", "gave [hidden] and [hidden]"),
        ("in /mnt/hunter2/client/a.csv, /tmp/run-hunter2-1/client/b", "in a.csv, b"),
        ("in /mnt/store/client/a.csv and /mnt/store", "in a.csv and [hidden]"),
        ("with key,/ab/cd.ef in runs/hunter2/x", "with [hidden] in runs/[hidden]/x"),
        ("/layer.0/fc/Add and /tmp/fc/Mul, 0 / 0, a/b/c.d, https://example.org/a/b.txt", None),
        ("the mean overflows float16 at 0.001", None),
    ],
)
def test_wording(monkeypatch, before, after):
    arguments = ["--pin=1234-5678", "-p", "hunter2", "mean", "float16", "0.001"]
    arguments += ["/mnt/store", "key,/ab/cd.ef"]
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    line = SourceLine("/x y/net.py", 7, recorded="x.log()")
    redactor = Redactor([line], [line], ["/tmp/fc/Mul"])
    assert redactor.report(Report(False, before)).summary == (after or before)


@pytest.mark.parametrize(
    ("option", "broken"),
    [
        ("--save", "stepper.sharing.save.write_snapshot"),
        ("--html", "stepper.page.document.page_of"),
    ],
)
def test_a_file_that_cannot_be_written_is_never_passed_over(monkeypatch, option, broken):
    monkeypatch.setattr(broken, lambda *args, **more: {}["the cause"])
    Path("job.py").write_text("import stepper as st\nst.Session().run(st.log(-st.constant(1.0)))")
    done = stepper("check", "job.py", option, "out.html")
    assert done.status == 1 and "NaN starts" in done.out and not Path("out.html").exists()
    assert done.err.startswith("ERROR: Cannot") and "KeyError: 'the cause'" in done.err
