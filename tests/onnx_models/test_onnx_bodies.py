"""Stepping inside loops, branches and functions."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as some

import stepper as st
from stepper.engine.frame import Frame
from tests.onnx_support import LOOP, model, natively

FEEDS = {"n": np.array(3), "x": np.float32([1, 2])}
NESTED = """
g (int64 n, float[2] x) => (float[2] y) <int64 one = {1}> {
    y = Loop (n, "", x) <body = outer (int64 i, bool go, float[2] x) => (bool on, float[2] next) {
        on = Identity (go)
        first = Less (i, one)
        next = If (first) <
            then_branch = yes () => (float[2] t) { t = local.Scale <by = 3.0> (x) },
            else_branch = no () => (float[2] t) {
                noise = RandomNormalLike <seed = 5.0> (x)
                t = Add (x, noise)
            }>
    }>
}
<domain: "local", opset_import: ["" : 18]>
Scale <by> (input, top) => (output) {
    factor = Constant <value_float: float = @by> ()
    scaled = Mul (input, factor)
    output = Clip (scaled, "", top)
}
"""


def debug(text, *commands, feeds=FEEDS):
    return st.debug(st.load(model(text)), None, feeds, commands=commands)


@pytest.mark.parametrize("passes", [0, 1, 3])
@pytest.mark.parametrize("text", [LOOP, NESTED])
def test_a_whole_run_agrees_with_onnxruntime(text, passes):
    feeds = FEEDS | {"n": np.array(passes)}
    np.testing.assert_equal(st.load(model(text)).run(None, feeds), natively(model(text), feeds))


def test_step_goes_in_next_goes_over_and_finish_comes_out():
    assert "#1  y_node, pass 0 (body): at go" in debug(LOOP, "step -t 5", "where")
    assert "Continued to y_node:" in debug(LOOP, "next -t 3")
    assert debug(LOOP, "step -t 5", "finish", "where").endswith("#0  the graph: at y_node (Loop)\n")
    assert "not inside" in debug(LOOP, "finish")


def test_where_shows_every_frame_and_names_resolve_from_the_inside():
    out = debug(NESTED, "cont scaled", "where", "pt scaled", "pt one")
    for part in (
        "#1  y_node, pass 0",
        "#2  next_node, pass 0 (yes)",
        "#3  t_node, pass 0",
        "[3., 6.]",
    ):
        assert part in out
    assert debug(NESTED, "break noise", "cont", "pt x").endswith("array([3., 6.])\n")
    assert "inside a body that is not open" in debug(NESTED, "pt noise")


@pytest.mark.parametrize("command", ["break left -p 2", "break left if iteration == 2"])
def test_a_breakpoint_at_a_given_pass(command):
    out = debug(LOOP, command, "cont", "pt left")
    assert "In y_node, pass 2:" in out
    assert out.endswith("\n1.0\n")


def test_an_injection_lasts_for_its_pass():
    with st.NodeStepper(st.load(model(LOOP)), feed_dict=FEEDS, memory_limit=0) as s:
        s.cont("doubled")
        s.override_tensor("doubled", [0, 0])
        expected = [4 * np.log(3) + 2 * np.log(2)] * 2
        np.testing.assert_allclose(s.cont()[0], expected, 1e-6)
        assert s.override_names() == []
        s.restart()
        np.testing.assert_allclose(s.cont()[0], expected, 1e-6)
        np.testing.assert_equal(s.finalize(), natively(model(LOOP), FEEDS))


def test_an_injection_outside_starts_the_loop_again():
    with st.NodeStepper(st.load(model(LOOP)), feed_dict=FEEDS) as s:
        s.step(20)
        s.override_tensor("n", 1)
        np.testing.assert_equal(s.cont(), natively(model(LOOP), FEEDS | {"n": np.array(1)}))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(some.sampled_from([None, 0]), some.lists(some.integers(-9, 12).filter(bool), max_size=8))
def test_back_and_forward_through_nested_bodies(limit, moves):
    def position(s):
        return [
            ([place.iteration for place in f.path], [n.name for n in f.done]) for f in s.run.frames
        ]

    with st.NodeStepper(st.load(model(NESTED)), feed_dict=FEEDS, memory_limit=limit) as s:
        for move in moves:
            if move > 0 and not s.at_end:
                s.step(move)
            elif move < 0 and s.run.root.done:
                s.back(-move)
            before = position(s)
            if not s.at_end:
                value = s.step()
                if not s.reached.node.bodies:
                    s.back()
                    assert position(s) == before
                    np.testing.assert_equal(s.step(), value)
        np.testing.assert_equal(s.cont(), natively(model(NESTED), FEEDS))


def test_check_names_the_inner_node_and_the_pass():
    report = st.check(st.load(model(LOOP)), None, FEEDS | {"n": np.array(4)})
    assert (report.node, report.cause) == ("logged_node", "log of 0")
    assert report.to_dict()["frames"] == [{"node": "y_node", "iteration": 3}]
    assert debug(LOOP, "check", "pt logged", feeds=FEEDS | {"n": 4}).endswith("\n-inf\n")


def test_diff_names_the_inner_node():
    changed = model(LOOP.replace("Add (doubled, logged)", "Sub (doubled, logged)"))
    report = st.diff(model(LOOP), changed, FEEDS)
    assert (report.node, report.frames) == ("next_node", [{"node": "y_node", "iteration": 0}])


def test_a_failure_inside_can_be_repaired_there():
    text = LOOP.replace("logged = Log (left)", "logged = Gather (total, i)")
    with st.NodeStepper(st.load(model(text)), feed_dict=FEEDS) as s:
        with pytest.raises(st.errors.OpError, match="in y_node, pass 2"):
            s.cont()
        s.override_tensor("logged", 0)
        assert s.cont()[0].tolist() == [22, 30]


def test_a_long_loop_keeps_one_pass():
    text = LOOP.replace("Log (left)", "Tanh (left)").replace("Add (total, total)", "Neg (total)")
    with st.NodeStepper(st.load(model(text)), feed_dict=FEEDS | {"n": 5000}) as s:
        gc.collect()
        before = sum(type(thing) is Frame for thing in gc.get_objects())
        s.step(40_000)
        assert s.frame.path[0].iteration > 3000
        assert sum(type(thing) is Frame for thing in gc.get_objects()) <= before + 2
        np.testing.assert_equal(s.cont(), natively(model(text), FEEDS | {"n": np.array(5000)}))


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[2] x) => (float[2] y) { y = local.F (x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> F (a) => (b) { b = local.F (a) }"""
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        st.load(model(text))
