"""An error in stepper's own code is never the program's, nor a finding, nor clean."""

import json
import pkgutil
import signal
import textwrap

import pytest

from tests.support import EXAMPLES, python, stepper

pytestmark = pytest.mark.filterwarnings("ignore:This process", "ignore:os.fork")

# Each defines `call`, which gives a NaN for a negative number and fails for a matrix of 3 columns.
PROGRAMS = {
    "stepper": """
        import stepper as st
        def call(value):
            with st.Session(st.Graph()) as sess:
                x = st.placeholder(st.float32)
                sess.run(st.sqrt(x) + [1.0, 1.0], {x: value})
        """,
    "torch": """
        import torch
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        def call(value):
            (torch.nn.Identity()(torch.tensor(value)).sqrt() * weight).sum().backward()
            optimizer.step()
        """,
    "jax": """
        import jax, jax.numpy as jnp
        jitted = jax.jit(lambda x: jnp.sqrt(x) + jnp.ones(2))
        def call(value): jitted(jnp.array(value))
        """,
    "tensorflow": """
        import tensorflow as tf
        shape = [tf.TensorSpec(None)]
        traced = tf.function(lambda x: tf.sqrt(x) + tf.ones(2), input_signature=shape)
        def call(value): traced(tf.constant(value))
        """,
}
CATCHING = """
try:
    call(1.0), call(-1.0)
except Exception as error:
    print("caught", error)
finally:
    print("cleaned up")
"""
ANALYSIS = "programs.check_step.check"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text=CATCHING, framework="stepper"):
        pytest.importorskip(framework)
        (tmp_path / "s.py").write_text(textwrap.dedent(PROGRAMS[framework]) + textwrap.dedent(text))
        return "s.py"

    return write


@pytest.fixture
def plant(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("planted")

    def put_in(part):
        owner, _, name = f"stepper.{part}".rpartition(".")
        monkeypatch.setattr(pkgutil.resolve_name(owner), name, fail)

    return put_in


def assert_stepper_failed(status, out, err):
    assert status == 2
    assert err.count("ERROR: stepper itself failed, with RuntimeError: planted") == 1
    assert "Python 3." in err and "Traceback" in err
    assert not any(word in out for word in ("caught", "Clean", "agree", "s.py failed"))


@pytest.mark.parametrize(
    ("framework", "part"),
    [
        ("stepper", ANALYSIS),
        ("torch", "importers.torch.tape.tape.Tape._number_of"),
        ("torch", "importers.torch.monitor.observer.Observer.on_outermost"),
        ("torch", "importers.torch.monitor.monitor.Monitor.after_step"),
        ("torch", "importers.torch.tape.builder.TapeBuilder.__init__"),
        ("jax", "importers.jax.calls.JittedCall.__init__"),
        ("jax", "importers.jax.screen.ScreenedFunction.run"),
        ("jax", "importers.jax.backend.JaxBackend.__init__"),
        ("tensorflow", "importers.tensorflow.monitor.copies.FunctionCopy.__init__"),
        ("tensorflow", "importers.tensorflow.monitor.replay.SessionCache.start"),
    ],
)
def test_the_program_cannot_catch_it(script, plant, framework, part):
    path = script(
        CATCHING.replace(", call(-1.0)", "") if "Screening" in part else CATCHING, framework
    )
    plant(part)
    done = stepper("check", path, "--json", "--save", "folder")
    assert_stepper_failed(done.status, done.out, done.err)
    assert "cleaned up" in done.err and "caught" not in done.err.replace('print("caught"', "")
    assert json.loads(done.out)["ok"] is False


@pytest.mark.parametrize("framework", PROGRAMS)
def test_the_programs_own_error_is_still_its_to_catch(script, framework):
    done = stepper(script(CATCHING.replace("-1.0", "[[1.0] * 3]"), framework), "--trace", "^$")
    assert "caught" in done.out and "stepper itself" not in done.err


@pytest.mark.parametrize(
    "text",
    [
        "import threading\n(t := threading.Thread(target=call, args=[1])).start(), t.join()",
        "import multiprocessing as mp\nwith mp.get_context('fork').Pool(1) as p: p.map(call, [1])",
        "try: call(1)\nexcept BaseException: pass",
    ],
    ids=["thread", "process", "catches all"],
)
def test_wherever_it_is_raised(script, plant, text):
    plant(ANALYSIS)
    done = stepper("check", script(text))
    assert_stepper_failed(done.status, done.out, done.err)


def test_a_finding_stands_if_it_is_the_saver_that_fails(script, plant):
    plant("programs.findings.save_and_tell")
    done = stepper("check", script(), "--save", "folder")
    assert (done.status, "caught" in done.out) == (1, False)
    assert "stepper itself failed, with RuntimeError: planted" in done.err


def test_in_a_spawned_process(script):
    text = """
        import subprocess, sys, stepper.programs.check_step as checker
        def fail(*args, **kwargs): raise RuntimeError("planted")
        if sys.argv[1:]: checker.check = fail
        call(1)
        if not sys.argv[1:]: subprocess.run([sys.executable, __file__, "2"], capture_output=True)
    """
    done = python("-m", "stepper", "check", script(text), cwd=".")
    assert_stepper_failed(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize(
    ("words", "part"),
    [
        (["s.py", "-c", "run"], "engine.frame.Frame.advance"),
        (["diff", "s.py"], "programs.diff.child.PendingCalls.checksums_of"),
        (["diff", "s.py"], "programs.diff.messages.CallMade.has_results_of"),
        (["check", EXAMPLES / "opt_graph.py"], "programs.check_script.Report"),
    ],
)
def test_under_every_command(script, plant, forked, words, part):
    script()
    plant(part)
    done = stepper(*words)
    assert_stepper_failed(done.status, done.out, done.err)


def test_a_node_that_fails_only_in_a_replay_is_no_finding(script, plant):
    path = script("call(-1.0)", "torch")
    plant("importers.torch.kernels.OpKernel.__call__")
    done = stepper("check", path)
    assert "Only when it is stepped" in done.out and "fails." not in done.out


@pytest.mark.parametrize(
    ("framework", "part"),
    [
        ("stepper", "engine.frame.Frame.advance"),
        ("torch", "importers.torch.tape.tape.Tape._prepare"),
    ],
)
def test_what_a_signal_handler_raises_is_the_programs(script, monkeypatch, framework, part):
    text = "import signal\ndef handle(*_): raise TimeoutError('late')\n"
    path = script(f"{text}signal.signal(signal.SIGUSR1, handle){CATCHING}", framework)
    owner, _, name = f"stepper.{part}".rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        if signal.getsignal(signal.SIGUSR1) is not before:
            monkeypatch.setattr(owner, name, original)
            signal.raise_signal(signal.SIGUSR1)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)
    before = signal.getsignal(signal.SIGUSR1)
    try:
        done = stepper("check", path)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert done.out.startswith("caught late\n") and "stepper itself" not in done.err
