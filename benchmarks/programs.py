"""What debugging costs the calls of a training loop."""

import contextlib
import io
import sys
from unittest.mock import patch

import numpy as np

import stepper as st
from benchmarks.measuring import Row, in_own_process, medians, megabytes, ratio, resident, timing

CALLS = 200


def training(order=None):
    """A function that makes some training calls on a 32-64-10 network, with batches of 32."""
    random = np.random.default_rng(0)
    with st.Graph().as_default():
        x, labels = st.placeholder(st.float32, [None, 32]), st.placeholder(st.float32, [None, 10])
        w1, w2 = (
            st.Variable(st.random_normal(s, stddev=0.1, seed=0)) for s in ([32, 64], [64, 10])
        )
        b1, b2 = st.Variable(st.zeros([64])), st.Variable(st.zeros([10]))
        loss = st.reduce_mean(st.square(st.nn.relu(x @ w1 + b1) @ w2 + b2 - labels))
        fetches = [loss, st.train.GradientDescentOptimizer(0.01).minimize(loss)]
        sess = st.Session()
        sess.run(st.global_variables_initializer())
    feed = {t: random.standard_normal((32, t.shape[1])).astype(np.float32) for t in (x, labels)}
    if order is not None:
        sess = st.LocalCLIDebugWrapperSession(sess)
        with (
            patch.object(sys, "stdin", io.StringIO(order)),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            sess.run(fetches, feed)

    def train(calls=CALLS):
        for _ in range(calls):
            sess.run(fetches, feed)

    return train


def growth():
    train = training("run -f has_inf_or_nan")
    train(1000)
    before = resident("VmRSS")
    train(10_000)
    return resident("VmRSS") - before


def rows():
    orders = (None, "run -t 100000000", "run -f has_inf_or_nan")
    with contextlib.redirect_stderr(io.StringIO()):
        plain, skipped, filtered = medians(*(timing(training(o), CALLS) for o in orders), rounds=41)
    yield ratio("A call skipped by `run -t`", skipped, "a plain call", plain, 1.1)
    yield ratio("A call under `run -f has_inf_or_nan`", filtered, "a plain call", plain, 2)
    grown = in_own_process(growth)
    yield Row("Growth over 10,000 filtered calls", megabytes(grown), "", "", "< 2 MB", grown < 2e6)
