"""The prompt in a real terminal, and in a notebook."""

import io
import os
import re
import sys
import threading

import pytest

from stepper.prompt.render.progress import ProgressLine
from tests.support import ROOT

pexpect = pytest.importorskip("pexpect")


def spawn(*arguments):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    environment.pop("NO_COLOR", None)
    child = pexpect.spawn(
        sys.executable,
        [*map(str, arguments)],
        60,
        cwd=ROOT,
        env=environment,
        encoding="utf-8",
        dimensions=(30, 120),
    )
    child.expect("stepper>")
    return child


def leave(child):
    child.expect("stepper>")
    child.send("quit\r")
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_colour_completion_and_history():
    child = spawn("-m", "stepper", "examples/opt_graph.py")
    assert re.search(r"\x1b\[1;36m +-->", child.before)
    child.send("cont opt/update_b\t")
    child.expect("ApplyGradientDescent")
    child.send("\r")
    child.expect("Updated:")
    child.expect("stepper>")
    child.send("\x1b[A\r")
    child.expect("Continued to opt/update_b")
    child.expect("stepper>")
    child.send("restart\r")
    child.expect("Next to run")
    for line, node in (("step", "a"), ("", "a/read"), ("", "b")):
        child.expect("stepper>")
        child.send(f"{line}\r")
        child.expect(f"Continued to {node}:")
    child.expect("stepper>")
    child.send("pt nothing\r")
    child.expect("ERROR:")
    assert leave(child) == 0


def test_ctrl_c_stops_a_long_run(tmp_path):
    script = tmp_path / "forever.py"
    script.write_text(
        "import stepper as st\n"
        "v = st.Variable(0, name='v')\n"
        "inc, sess = st.assign_add(v, 1), st.Session()\n"
        "sess.run(v.initializer)\n"
        "while True: sess.run(inc)\n"
    )
    child = spawn("-m", "stepper", script)
    child.send("run -t 1000000000\r")
    child.expect(r"Run #\d+ \(Ctrl-C stops\)")
    child.sendintr()
    child.expect(r"Run #(\d+): (start|interrupted)")
    number = int(child.match[1])
    child.expect("stepper>")
    child.send("run\r")
    child.expect(rf"Run #{number}: end")
    child.expect(rf"int32 \(\) {number}\b")
    assert leave(child) == 0


def test_progress_is_not_drawn_on_a_line_that_the_program_has_just_begun(monkeypatch):
    class Screen(io.TextIOWrapper):
        def isatty(self):
            return True

    def text():
        screen.write("half")
        asked.set()
        return "progress"

    screen, asked = Screen(io.BytesIO()), threading.Event()
    monkeypatch.setattr(sys, "stderr", screen)
    with ProgressLine(text):
        assert asked.wait(60)
    assert screen.buffer.getvalue().replace(b"half", b"") == b""


def test_progress_neither_shows_through_nor_cuts_into_a_programs_output(tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(
        "import time, stepper as st\n"
        "one, sess = st.constant(1), st.Session()\n"
        "sess.run(one), sess.run(one), time.sleep(1.5)\n"
        "print('half', end='', flush=True), time.sleep(0.6), print(' done'), sess.run(one)\n"
    )
    child = spawn("-m", "stepper", script)
    child.send("run -t 3\r")
    child.expect_exact("(Ctrl-C stops)\r\x1b[Khalf done")
    assert leave(child) == 0


def test_a_notebook_gets_plain_prompts():
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    kernel, client = manager.start_new_kernel()
    answers, prompts, printed = iter(["cont y", "pt y", "run", "run"]), [], []

    def answer(message):
        prompts.append(message["content"]["prompt"])
        client.input(next(answers))

    try:
        client.execute_interactive(
            "import stepper as st\n"
            "y = st.add(1, 2, name='y')\n"
            "print('got', st.LocalCLIDebugWrapperSession(st.Session()).run(y))",
            allow_stdin=True,
            stdin_hook=answer,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
            timeout=60,
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert prompts == ["stepper> "] * 4
    assert 'Tensor "y:0":' in "".join(printed)
    assert "".join(printed).endswith("got 3\n")
    assert "\x1b" not in "".join(printed)
