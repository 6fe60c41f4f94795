"""The words of the user's program at the prompt: its variables, its modules and its lines."""

import runpy

import pytest

import stepper as st

PROGRAM = """\
import stepper as st
x = st.constant([1.0, 2.0], name="x")
with st.name_scope("first"): dropped = st.multiply(x, 2.0, name="dropout")
out = st.add(st.negative(dropped, name="net/minus"), 1.0, name="net/head")
loss = st.reduce_sum(out, name="mse_loss")
loss += 10.0
error = st.abs(loss, name="abs_error")
# Nothing is computed here.
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "model.py").write_text(PROGRAM)
    with st.Session(st.Graph()) as sess:
        error = runpy.run_path(str(tmp_path / "model.py"))["error"]

        def give(*commands):
            marked = [*commands[:-1], "eval 'MARK'", commands[-1]]
            return st.debug(sess, error, commands=marked).split("'MARK'\n")[1]

        yield give


@pytest.mark.parametrize("command", ["p out", "inject out 0", "display out", "p out.mean()"])
def test_a_variable_is_not_taken_for_a_piece_of_another_name(run, command):
    said = run("cont", command)
    assert said.startswith("ERROR: out")
    assert said.split()[-2:] == ["net/head", "model.py:4"]


def test_a_variable_that_is_set_twice_lists_both_nodes(run):
    *_, first, second = (line.split() for line in run("cont", "p loss").splitlines())
    assert (first[-1], second[-1]) == ("model.py:5", "model.py:6")
    assert run("cont", f"p {first[0]}").endswith("\n-4.0\n")
    assert run("cont", f"p {second[0]}").endswith("\n6.0\n")


def test_a_variable_may_stand_for_its_own_node(run):
    assert run("cont", "p error").endswith("\n6.0\n")


def test_a_modules_name_leads_to_its_nodes(run):
    assert run("stats first").endswith("To list its nodes: lt -m first\n")


def test_a_breakpoint_on_a_line_stops_after_each_of_its_nodes(run):
    for count, stop in enumerate(["net/minus", "net/head", "the end"], 1):
        assert f"Continued to {stop}:" in run("break model.py:4", *["cont"] * count)
    assert "Continued to the end:" in run("break model.py:4 if value.max() > 0", "cont")


def test_a_line_with_no_node(run):
    assert "no node of its own" in run("break model.py:8")
    assert run("break del.py:4") == "ERROR: No node of this call comes from del.py.\n"


def test_a_watched_matrix_starts_its_own_line(run):
    assert run("display np.eye(2)") == "Watch 1: np.eye(2) =\narray([[1., 0.],\n       [0., 1.]])\n"


def test_delete_with_nothing_to_delete_says_so(run):
    assert run("delete") == "No breakpoints.\n"
