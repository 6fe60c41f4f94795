"""Going back through a long loop: the work that it takes, and the memory."""

import tempfile
import tracemalloc

import numpy as np
import pytest

import stepper as st
from benchmarks.engine import counting_loop


def at_the_last_pass(passes, limit, size=4):
    calls = []
    sess = counting_loop(passes, size, lambda x: calls.append(None) or (x + 1,))
    stepper = st.NodeStepper(sess, memory_limit=limit)
    stepper.step(2 * passes + 1)
    calls.clear()
    return stepper, calls


@pytest.mark.parametrize("limit", [None, 0])
def test_walking_back_computes_each_pass_a_few_times(limit):
    stepper, calls = at_the_last_pass(300, limit)
    with stepper:
        for number in reversed(range(300)):
            assert stepper.frame.path[-1].iteration == number
            assert stepper.get_tensor_value("carried")[0] == number
            stepper.back(2)
        # Replaying the loop for each pass would take 45,000.
        assert len(calls) < 10 * 300
        assert stepper.cont()[0][0] == 300


def test_an_injection_into_a_pass_that_was_reopened():
    stepper, _ = at_the_last_pass(50, None)
    with stepper:
        stepper.back(2 * 9)
        stepper.override_tensor("next", np.full(4, 1000))
        stepper.step(2 * 3)
        stepper.back(2 * 2)
        assert stepper.get_tensor_value("next")[0] == 1001
        assert stepper.cont()[0][0] == 1009


def test_saved_passes_stay_within_the_limit_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stepper, _ = at_the_last_pass(100, limit=2_000_000, size=50_000)
    tracemalloc.start()
    stepper.back(2 * 60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert any(tmp_path.glob("*/*"))
    stepper.restart()
    assert not any(tmp_path.glob("*/*"))
    stepper.close()
