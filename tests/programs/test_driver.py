"""What the driver does for every host: it numbers the steps, and keeps their history."""

import json

import pytest

from tests.support import stepper

SESSION = """
import numpy as np, stepper as st
x = st.placeholder(st.float32, name="x")
root, sess = st.sqrt(x * st.Variable(1.0), name="root"), st.Session()
sess.run(st.global_variables_initializer())
"""
# A host that measures each step only as it runs. The gradients double from the tenth on.
MEASURED = f"""{SESSION}
from unittest.mock import patch
from stepper.engine.host import SessionHost, Step
from stepper.training import StepStats
def call(n):
    stats = StepStats()
    def natively():
        stats.loss, stats.weight_norms["dense"] = 0.5, 1.0
        stats.gradient_norms["dense"] = 2.0 ** max(n - 9, 0)
        return np.float32(1 if n < 20 else "nan")
    step = Step(lambda **how: sess.start(root, {{x: 19 - n}}, **how), natively, stats=stats)
    with patch.object(SessionHost, "call", lambda *_: step):
        sess.run(None)
for n in range(1, 21):
    call(n)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "s.py").write_text(text)
        return tmp_path / "s.py"

    return write


@pytest.mark.parametrize("first", [1, 2, 3])
def test_a_call_has_the_same_number_whichever_are_skipped(script, first):
    path = script(f"{SESSION}for n in (4, 1, -1, -4): sess.run(root, {{x: n}})")
    assert json.loads(stepper("check", path, "--json", "--from", first).out)["run"] == 3
    assert "Run #3: end" in stepper(path, "--from", first, "-c", "run -f has_inf_or_nan").out


def test_a_report_has_the_history_of_steps_that_ran_after_they_were_handed_over(script):
    path = script(MEASURED)
    history = json.loads(stepper("check", path, "--json").out)["history"]
    assert (history["call"], history["loss"]) == (20, {"": [0.5] * 20})
    assert history["gradients"] == {"dense": [1.0] * 9 + [2.0**n for n in range(1, 12)]}
    assert 'The gradient norm of "dense" grew first' in stepper("check", path).out


def test_so_has_the_prompt(script):
    done = stepper(script(MEASURED), "-c", "run -t 15", "-c", "trend")
    assert done.status == 0 and 'The gradient norm of "dense" grew first' in done.out
