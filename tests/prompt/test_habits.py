"""The current node, and what users of gdb and pdb expect."""

import re
import shlex
import sys

import pytest

import stepper as st
from stepper import errors
from stepper.cli import main
from tests.prompt.test_commands import pointed


@pytest.mark.parametrize(
    ("moves", "node"),
    [
        ([], "a"),
        (["cont d"], "d"),
        (["step 2"], "a/read"),
        (["cont d", "cont c"], "c"),
        (["cont e", "back"], "e"),
        (["cont b/read", "back"], "b/read"),
        (["cont d", "inject c 1"], "d"),
        (["cont d", "restart"], "a"),
        (["break d", "run"], "d"),
    ],
)
def test_all_commands_agree_on_the_current_node(run, moves, node):
    assert run(*moves, "ni").startswith(f"Node {node}\n")
    assert run(*moves, "li").startswith(f"{node} (")
    assert f"the graph: at {node} (" in run(*moves, "where")
    for command in ("pt", "p", "stats", "hist", "ps", "list"):
        assert run(*moves, command) == run(*moves, f"{command} {node}")


def test_lt_names_the_current_row_and_its_columns_stay(run):
    out = run("cont d", "lt")
    assert "The current node is row 6" in out
    assert len({row.index("[") for row in out.splitlines() if " / 25)" in row}) == 1


def test_back_shows_what_it_undid_even_far_from_the_next_node(run):
    out = run("cont gradients/e_grad/mul", "back")
    assert pointed(out) == ["gradients/e_grad/mul"]
    assert "Undid gradients/e_grad/mul\nNext to run: " in out
    assert "Undid 2 nodes: e, d\n" in run("cont e", "back 2")


def test_a_tensor_that_has_not_run_says_how_to_run_it(run):
    hint = run("pt e").splitlines()[-1].split(": ")[-1]
    assert run(hint, "pt").endswith("\n-600.0\n")


@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        ("p c", "30.0"),
        ("print a/read", "10.0"),
        ("p ph[1]", "array([0., 2.])"),
        ("p c + d", "10.0"),
        ("p -c", "-30.0"),
        ("p ph[1].sum()", "2.0"),
        ("p `a/read`*2", "20.0"),
        ("p 1 + 1", "2"),
        ("display c * 2", "Watch 1: c * 2 = 60.0"),
    ],
)
def test_print_and_display_take_names_and_expressions(run, command, last_line):
    assert run("continue d", command).splitlines()[-1] == last_line


def test_undisplay_leaves_breakpoints(run):
    assert run("break c", "display c", "undisplay", "breaks") == "1  break c\n"


def test_list_goes_on_and_up_goes_to_the_caller(sess):
    def double(x):
        return st.add(x, x, name="y")

    y = double(st.constant(1.0))

    def last(*commands):
        return st.debug(sess, y, commands=["cont y", *commands]).rsplit(f"{__file__}:\n")[-1]

    def numbers(text):
        return [int(number) for number in re.findall(r"(?m)^.. +(\d+)", text)]

    assert re.search(r"-> +\d+ +return st.add", last("list"))
    assert numbers(last("list", "list"))[0] == numbers(last("list"))[-1] + 1
    assert numbers(last("list 20")) == [*range(15, 26)]
    assert re.search(r"-> +\d+ +y = double", last("up", "list"))
    assert last("up", "down", "l") == last("list", "list", "list .") == last("list")


def test_list_shows_rows_where_there_is_no_source():
    pytest.importorskip("onnxruntime")
    from tests.onnx_support import model

    chain = " ".join(f"t{n + 1} = Neg (t{n})" for n in range(39))
    sess = st.load(model(f"g (float t0) => (float t39) {{ {chain} }}"))
    out = st.debug(sess, None, {"t0": 1.0}, commands=["list 10", "list"])
    assert [int(row) for row in re.findall(r"\((\d+) / 40\)", out)] == [*range(5, 27)]


def test_up_and_down_choose_a_frame():
    pytest.importorskip("onnxruntime")
    from tests.onnx_models.test_onnx_bodies import LOOP, debug

    assert "Node y_node\n" in debug(LOOP, "step 5", "up", "ni")
    assert "Node go\n" in debug(LOOP, "step 5", "up", "down", "ni")
    assert "This is the outermost frame." in debug(LOOP, "step 5", "up", "up")
    assert pointed(debug(LOOP, "step 5", "up", "step"))[-1] == "total"


def test_help_fits_a_screen(run):
    lines = run("?").splitlines()
    assert len(lines) <= 21
    assert max(map(len, lines)) < 80
    assert run("?cont") == run("help continue")


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("pt c -z", "print_tensor has no option -z. See: help print_tensor"),
        ("lt --revers_order", "Did you mean --reverse?"),
        ("until d", "The nearest here is: cont NAME"),
        ("ph", "To print that tensor: p ph"),
        ("stpe", "Did you mean step?"),
        ("cup", "Did you mean up?"),
        ("pump_it", "Try: help"),
    ],
)
def test_a_hint_fits_the_mistake(run, command, ending):
    assert run(command).endswith(f"{ending}\n")


def test_an_empty_line_does_nothing_outside_a_terminal(g, typing, capsys):
    typing("step", "", "")
    st.debug(g.sess, g.e)
    assert capsys.readouterr().out.count("Continued to") == 1


@pytest.mark.parametrize(
    ("commands", "stops"),
    [
        (["break inc", "run", "run"], ["1: breakpoint", "1: end"]),
        (["break inc", "run", "run", "run"], ["1: breakpoint", "1: end", "2: breakpoint"]),
        (["break inc", "run -n"], ["2: start"]),
        (["break inc if `inc` == 13", "run -t 5", "run"], ["3: breakpoint", "3: end"]),
        (["break inc if value > 99", "run -t 4"], ["4: end"]),
        (["break inc if value == 12", "run -f big", "run -f big"], ["2: breakpoint", "4: end"]),
        (["break inc", "delete", "run"], ["1: end"]),
    ],
)
def test_run_stops_at_breakpoints(sess, typing, capsys, commands, stops):
    v = st.Variable(10, name="v")
    inc = st.assign_add(v, 1, name="inc")
    sess.run(v.initializer)
    wrapped = st.LocalCLIDebugWrapperSession(sess)
    wrapped.add_tensor_filter("big", lambda datum, tensor: tensor > 13)
    typing(*commands)
    assert [wrapped.run(inc) for _ in range(6)] == [11, 12, 13, 14, 15, 16]
    assert re.findall(r"Run #(\d+: \w+)", capsys.readouterr().out) == ["1: start", *stops]


@pytest.mark.parametrize(
    ("topic", "start"),
    [([], "stepper MODEL"), (["check"], "stepper check"), (["pt"], "print_tensor")],
)
def test_stepper_help(capsys, topic, start):
    assert main(["help", *topic]) == 0
    assert start in capsys.readouterr().out.splitlines()[0]


def test_a_misspelt_verb_or_topic_gets_a_suggestion(capsys):
    assert main(["help", "chek"]) == main(["chek", "model.onnx"]) == 2
    assert capsys.readouterr().err.count("Did you mean check?") == 2


def test_a_missing_extra_is_added_to_this_installation(tmp_path, monkeypatch):
    def command():
        with pytest.raises(errors.StepperError, match="no_such_module is not installed") as caught:
            errors.import_extra("no_such_module", "onnx")
        return shlex.split(str(caught.value).split("Run: ")[1])

    monkeypatch.setattr(errors, "__file__", str(tmp_path / "stepper/errors.py"))
    assert command() == [sys.executable, "-m", "pip", "install", "node-stepper[onnx]"]
    (tmp_path / "setup.cfg").touch()
    assert command()[-2:] == ["-e", f"{tmp_path}[onnx]"]
