"""The flags that tfdbg's commands had."""

import numpy as np
import pytest

import stepper as st
from stepper.prompt.syntax import duration_filter


def last(*opened, commands):
    """What the last command prints."""
    marked = [*commands[:-1], "eval 'MARK'", commands[-1]]
    return st.debug(*opened, commands=marked).split("'MARK'\n")[1]


@pytest.fixture
def run(g, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *commands: last(g.sess, [g.f, g.opt], g.feed, commands=commands)


def test_ni_lists_only_values_that_were_computed(run):
    assert run("ni -d c").endswith("0 tensors:\n")
    assert run("cont c", "ni -d c").endswith("c:0     Add  float32 ()   4 B  ok\n")


def test_trees_show_op_types(run):
    assert "c:0 (Add)" in run("li -t d")
    assert "e (Mul)" in run("lo -t d")


@pytest.mark.parametrize("line", ["-a np.arange(2000) * 2", "np.arange(2000) * 2 --all"])
def test_ev_prints_every_element(run, line):
    assert "2468" not in run("ev np.arange(2000) * 2")
    assert "2468" in run(f"ev {line}")


@pytest.mark.parametrize(
    "line", ["-w v.npy `a` - 1", "`a` - 1 -w v.npy", '"`a` - 1" -a -w v.npy', "-w v.npy -1 + `a`"]
)
def test_ev_saves(run, line):
    assert run(f"ev {line}") == "Saved to v.npy\n9.0\n"
    assert np.load("v.npy") == 9


def test_ev_refuses_to_save_what_is_no_array(run, tmp_path):
    assert run("ev -w v.npy np").startswith("ERROR:")
    assert not [*tmp_path.iterdir()]


def test_pt_summarises(run):
    assert "  zeros:    2\n" in run("pt -s ph")


def test_pt_numbers_a_value_outside_a_loop_0(run):
    assert run("cont c", "pt -n 0 c").endswith("30.0\n")
    assert "computed 1 time so far" in run("cont c", "pt -n 1 c")
    assert "computed 0 times so far" in run("pt -n 0 c")
    assert "not in the transitive closure" in run("pt -n 0 nothing")


def test_pt_numbers_the_passes_of_a_loop():
    from tests.onnx_support import LOOP, model

    loop, feeds = model(LOOP), {"n": 3, "x": [1, 2]}

    def run(*commands):
        return last(st.load(loop), None, feeds, commands=commands)

    for number, left in enumerate(["3.0", "2.0", "1.0"]):
        assert run("cont", f"pt -n {number} left").endswith(f"\n{left}\n")
    assert run("cont", "pt -n 0 doubled[1]").endswith("\n4.0\n")
    second_pass = ["cont left", "cont each", "step -t 6", "cont left"]
    assert run(*second_pass, "pt -n 0 left").endswith("\n3.0\n")
    assert run(*second_pass, "pt -n 1 left").endswith("\n2.0\n")
    assert "computed 2 times" in run(*second_pass, "pt -n 2 left")
    assert "computed 1 time " in run(*second_pass, "pt -n 1 next")
    assert run(*second_pass, "pt -n 0 left", "lt") == run(*second_pass, "lt")


def test_lp_filters_by_device_and_time(run):
    for options, count in {"-d .*CPU:0": 5, "-d cuda": 0, "-e <10s": 5, "-e [10s, 20s]": 0}.items():
        assert run("cont c", f"lp {options}").startswith(f"Profile of {count} nodes")
    assert run("lp -e soon").startswith("ERROR: Bad range of time soon.")
    assert "ends before it starts" in run("lp -e [2s,1ms]")


@pytest.mark.parametrize(
    ("text", "inside"),
    [(">100", "0011"), (">=100us", "0111"), ("<1ms", "1100"), ("(100us, .001s]", "0010")],
)
def test_ranges_of_time(text, inside):
    assert "".join(str(int(duration_filter(text)(s))) for s in (1e-6, 1e-4, 1e-3, 2)) == inside
