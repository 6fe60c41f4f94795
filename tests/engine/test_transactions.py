"""No update is lost or half made: not to Ctrl-C, to another stepper, or to another run."""

import itertools
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError
from tests.engine.interrupting import interrupt_at


def native():
    with st.Graph().as_default():
        variables = [st.Variable(0.0, name=name) for name in "ab"]
        updates = [st.assign_add(variable, 1.0) for variable in variables]
        sess = st.Session()
        sess.run(st.global_variables_initializer())
    return lambda: sess, updates, lambda: sess.run(variables), lambda: sess.run(updates)


def tensorflow_session():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default():
        variables = [tf.compat.v1.Variable(0.0, use_resource=kind) for kind in (True, False)]
        updates = [variable.assign_add(1.0) for variable in variables]
        sess = tf.compat.v1.Session()
        sess.run(tf.compat.v1.global_variables_initializer())
    return lambda: st.load(sess), updates, lambda: sess.run(variables), lambda: sess.run(updates)


def tensorflow_function():
    tf = pytest.importorskip("tensorflow")
    variables = [tf.Variable(0.0), tf.Variable(0.0)]
    step = tf.function(lambda: [v.assign_add(1.0) for v in variables], autograph=False)
    return lambda: st.load(step), None, lambda: [v.numpy() for v in variables], step


def pytorch():
    torch = pytest.importorskip("torch")

    class Counters(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Buffer(torch.zeros(())), torch.nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return self.a.add_(x) + self.b.add_(x)

    module, one = Counters(), torch.ones(())
    values = lambda: [module.a.item(), module.b.item()]  # noqa: E731
    return lambda: st.load(module, one), None, values, lambda: module(one)


@pytest.fixture(params=[native, tensorflow_session, tensorflow_function, pytorch])
def counters(request):
    """Two variables at 0, and a call that adds 1 to each: by stepper, or by the framework."""
    load, fetches, values, call = request.param()
    return SimpleNamespace(load=load, fetches=fetches, values=values, call=call, sess=load())


def lines():
    return itertools.count(1, 3)


def test_a_run_that_is_interrupted_makes_every_update_or_none(counters):
    for line in lines():
        before = counters.values()[0]
        interrupted = interrupt_at(line, partial(counters.sess.run, counters.fetches))
        assert counters.values() in ([before] * 2, [before + 1] * 2), line
        if not interrupted:
            break
    assert line > 50


def test_a_move_that_is_interrupted_can_be_finished_or_left(counters):
    for line in lines():
        before, stands = counters.values()[0], line % 2
        with st.NodeStepper(counters.sess, counters.fetches) as stepper:
            interrupted = interrupt_at(line, stepper.cont)
            if stands:
                stepper.finalize()
        assert counters.values() == [before + stands] * 2, line
        if not interrupted:
            break


@pytest.mark.parametrize("ending", ["close", "finalize"])
def test_an_ending_that_is_interrupted_leaves_every_update_or_none(counters, ending):
    for line in lines():
        before = counters.values()[0]
        with st.NodeStepper(counters.sess, counters.fetches) as stepper:
            stepper.cont()
            interrupted = interrupt_at(line, getattr(stepper, ending))
        allowed = [before] if ending == "close" else [before, before + 1]
        assert counters.values() in [[value] * 2 for value in allowed], line
        if not interrupted:
            break


def test_a_second_stepper_or_run_waits_its_turn(counters):
    sess, fetches = counters.sess, counters.fetches
    with st.NodeStepper(sess, fetches) as first, st.NodeStepper(sess, fetches) as second:
        first.cont()
        for other in (second.cont, partial(sess.run, fetches)):
            with pytest.raises(StepperError, match="another stepper holds an update"):
                other()
        first.close()
        second.finalize()
    sess.run(fetches)
    assert counters.values() == [2, 2]


def test_two_steppers_on_the_same_variables_lose_no_update(counters):
    first, second = (st.NodeStepper(counters.load(), counters.fetches) for _ in range(2))
    with first, second:
        first.finalize()
        with pytest.raises(StepperError, match="would be lost"):
            second.finalize()
    assert counters.values() == [1, 1]


def test_a_call_made_while_a_stepper_is_open_keeps_its_update(counters):
    with st.NodeStepper(counters.sess, counters.fetches) as stepper:
        counters.call()
        with pytest.raises(StepperError, match="would be lost"):
            stepper.cont()
    assert counters.values() == [1, 1]


@pytest.mark.parametrize(
    "counters", [tensorflow_session, tensorflow_function, pytorch], indirect=True
)
def test_leaving_does_not_wipe_out_the_frameworks_own_update(counters):
    stepper = st.NodeStepper(counters.sess, counters.fetches)
    stepper.cont()
    counters.call()
    with pytest.raises(StepperError, match="Both updates stand"):
        stepper.close()
    assert counters.values() == [2, 2]


def test_a_write_that_fails_half_way_is_taken_back(monkeypatch):
    load, fetches, values, _ = native()
    write = load().backend.write

    def fail_after_one(new):
        monkeypatch.undo()
        write(dict([next(iter(new.items()))]))
        raise MemoryError

    monkeypatch.setattr(load().backend, "write", fail_after_one)
    with suppress(MemoryError):
        load().run(fetches)
    assert values() == [0, 0]


def test_threads_lose_no_update(sess):
    total = st.Variable(np.zeros(50_000))
    update = st.assign_add(total, np.ones(50_000)).op
    sess.run(total.initializer)
    threads = [
        threading.Thread(target=lambda: [sess.run(update) for _ in range(50)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sess.run(total)[0] == 200
