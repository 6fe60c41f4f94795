"""The prompt's commands, on the graph of examples/opt_graph.py."""

import json
import re

import numpy as np
import pytest

import stepper as st
from stepper.prompt.commands import syntaxes
from stepper.values.archives import load_archive

SYNTAXES = [syntax for group in syntaxes().values() for syntax in group]
UPDATE_B = "opt/update_b/ApplyGradientDescent"


def labels(text):
    return {name: flags for flags, name in re.findall(r"\)  \[(.{6})\] (\S+)", text)}


def pointed(text):
    return re.findall(r"-->\(\d+ / \d+\)  \[.{6}\] (\S+)", text)


def test_the_list(run):
    out = run("cont c", "lt -u 8")
    assert "     (5 / 25)  [  H   ] c " in out
    assert pointed(out) == ["d"]
    assert labels(out)["ph"] == "P     "
    assert "D dirty variable" in out.splitlines()[-1]
    assert [*labels(run("lsn -l 2 -u 3"))] == ["a/read", "b"]
    assert pointed(run("cont", "lt")) == []


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("-n d", ["d"]),
        ("-n read", ["a/read", "b/read"]),
        ("-t Sub|Place", ["d", "ph"]),
        ("-n *_b/*", [UPDATE_B]),
    ],
)
def test_the_list_by_pattern(run, options, names):
    assert [*labels(run(f"lt {options}"))] == names


def test_cont_says_what_it_used_and_updated(run):
    out = run("cont c", "cont d")
    assert pointed(out) == ["d"]
    assert out.endswith(
        "Continued to d:\nStepper used feeds:\n  a/read:0 : dumped_intermediate\n  c:0 : handle\n"
    )
    assert run(f"cont {UPDATE_B}").endswith("Updated:\n  b:0\n")
    flags = labels(run(f"cont {UPDATE_B}", "lt"))
    assert (flags["a"][5], flags["b"][5], flags[UPDATE_B][2]) == (" ", "D", " ")
    assert labels(run(f"cont {UPDATE_B}", "cont c -r", "lt"))["b"][5] == " "
    assert run(f"cont {UPDATE_B}", "cont c -i", "pt c").endswith("\n35.0\n")


def test_step_next_back_and_restart(run):
    assert pointed(run("s", "st -t 2")) == ["b"]
    assert pointed(run("next -t 2")) == ["b/read"]
    assert pointed(run("cont e", "back -t 2")) == ["d"]
    assert run("cont", "back -t 2", "eval [`a`, `b`]") == "[12.0, 20.0]\n"
    assert run("inject d 20", "cont", "restart", "cont e", "pt e").endswith("\n600.0\n")


@pytest.mark.parametrize(
    ("commands", "value"),
    [
        (["inject d -1e-3", "pt d"], "-0.001"),
        (["override d -np.inf", "pt d"], "-inf"),
        (["inject ph np.zeros((2, 2))", "pt ph[0]"], "array([0., 0.])"),
        (["inject ph[0] `ph`[1] * 2", "pt ph"], "array([[0., 4.],\n       [0., 2.]])"),
        (["inject ph[:, 1] 7", "pt ph[:, 1]"], "array([7., 7.])"),
        (["inject ph[ph > 0] 5", "pt ph[`ph` > 0]"], "array([5., 5.])"),
        (["inject d 3 if 1 > 0 else 4 | 1", "pt d:0"], "3.0"),
        (["inject d 20", "uninject d", "cont e", "pt e"], "-600.0"),
        (["inject ph[1] 9", "pf ph[1]"], "array([0., 2.])"),
        (["ev `a` + `b`"], "30.0"),
        (["cont c  # the sum", "pt c # again"], "30.0"),
    ],
)
def test_expressions_work_as_typed(run, tmp_path, commands, value):
    assert ("\n" + run(*commands)).endswith(f"\n{value}\n")
    assert not any(tmp_path.iterdir())


def test_print_tensor(run, tmp_path):
    assert (
        run("pt ph[:, 1]")
        == 'Tensor "ph:0[:, 1]":\n  dtype: float32\n  shape: (2,)\n\narray([0., 2.])\n'
    )
    assert "3 of 4 element(s) (75.00%)" in run("pt ph -r [0, 1]")
    assert "1 of 4" in run("pt -r [[-inf, -1], [2, inf]] ph")
    run('pt ph -w "my value.npy"')
    assert np.load(tmp_path / "my value.npy").tolist() == [[1, 0], [0, 2]]
    assert "..." in run("inject d np.arange(2000)", "pt d")
    assert "..." not in run("inject d np.arange(2000)", "pt d -a")


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        (["cont g"], "ERROR: g is not in the transitive closure of this stepper instance.\n"),
        (["pt a/raed"], "instance.\nDid you mean a/read?\n"),
        (
            ["cont", "step"],
            "ERROR: Cannot step any further because the end of the sorted "
            "transitive closure has been reached.\n",
        ),
        (["pt e"], 'This stepper instance does not have access to the value of tensor "e:0"\n'),
        (["pt ph[5]"], "Bad slice ph:0[5]: index 5 is out of bounds"),
        (["pt ph[1"], "brackets do not match"),
        (["pt ph[1 2]"], "Bad slice"),
        (["pt ph > keep.txt"], "unrecognized arguments"),
        (["pt ph -r [1]"], "Bad ranges"),
        (["pt ph -w no/such/folder.npy"], "Cannot write"),
        (["pt opt"], "opt has no output"),
        (["inject d 1 +"], "Bad expression 1 +"),
        (["inject d c"], "Tensors go in backticks"),
        (["inject d 'x"], "Bad expression"),
        (["inject ph[0] [1, 2, 3]"], "Cannot inject into ph:0[0]"),
        (["eval `ph`.fill(0)"], "read-only"),
        (["uninject d"], "d:0 is not overridden"),
        (["step -t 0"], "not a whole number above 0"),
        (["back"], "no node has run"),
        (["break nothing_like_it"], "No node matches"),
        (["lt -n ("], "Bad regular expression"),
        (["run -f nope"], "no filter named nope"),
        (["pf spam"], "ERROR: The feed_dict of the current run does not contain the key spam\n"),
        (["shell ls"], "shell is not a command"),
    ],
)
def test_an_error_is_short_and_the_session_goes_on(run, tmp_path, commands, message):
    out = run(*commands)
    assert message in out
    assert len(out.splitlines()) <= 2
    assert run(*commands, "cont f", "pt f[1]").endswith("array([   -0., -1200.])\n")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("breakpoint", "stop"),
    [
        ("e", "e"),
        ("-t Sub", "d"),
        ("gradients/.*mul", "gradients/e_grad/mul"),
        ("if value < -100", "e"),
        ("-t Mul if value.ndim == 2", "f"),
    ],
)
def test_breakpoints(run, breakpoint, stop):
    out = run(f"break {breakpoint}", "cont")
    assert pointed(out) == [stop]
    assert f"Breakpoint 1: {breakpoint}\n" in out


def test_break_nan_and_delete(run):
    assert pointed(run("inject c inf", "inject a inf", "break nan", "cont")) == ["d"]
    assert run("break c", "break d", "delete 1", "breaks") == "2  break d\n"
    assert pointed(run("break c", "delete", "cont")) == ["opt"]
    assert "The condition failed at c" in run("break c if `e` > 0", "cont")


def test_a_watch_shows_after_every_move(run):
    assert run("watch `c` * 2", "step").endswith("Watch 1: `c` * 2 = (not computed yet)\n")
    assert run("watch `c` * 2", "cont d", "back").endswith("Watch 1: `c` * 2 = 60.0\n")


def test_the_graph_commands(run, tmp_path):
    out = run("ni -a -t d")
    for part in ("Op: Sub", "a/read:0", "Attributes:", "Traceback:", "conftest.py"):
        assert part in out
    assert (
        run("li -d 2 d") == "d (Sub)\n|- a/read:0 (Identity)\n|  `- a:0 (VariableV2)\n"
        "`- c:0 (Add)\n   |- a/read:0 (Identity)\n   `- b/read:0 (Identity)\n"
    )
    assert run("lo ph") == "ph (Placeholder)\n`- f (Mul)\n"
    assert run("li opt") == "opt (NoOp)\n"
    assert f"(Ctrl) {UPDATE_B}" in run("li -c opt")
    assert re.search(r'-> +\d+ +d = st.subtract\(a, c, name="d"\) +# d', run("ps d"))
    run("inject d 1", "graph d -d 1 -w d.dot")
    dot = (tmp_path / "d.dot").read_text()
    assert re.search(r'label="d\\nSub \[O\].*gold', dot)
    assert '"ph' not in dot


def test_stats_hist_and_heat(run):
    odd = "inject d [[0, 1, 5, nan], [-inf, 2, 0, 4]]"
    facts = dict(re.findall(r"(\w+): +(\S+)", run(odd, "stats d")))
    finite = np.array([0, 1, 5, 2, 0, 4])
    expected = {"min": 0, "max": 5, "mean": 2, "std": finite.std(), "zeros": 2, "NaN": 1, "Inf": 1}
    assert {key: float(facts[key]) for key in expected} == pytest.approx(expected)
    assert re.findall(r" to +\S+ +(\d+)", run(odd, "hist d -b 2")) == ["4", "2"]
    assert run(odd, "heat d").splitlines()[1:3] == ["  ··░░██NN", "  II▒▒··██"]
    one_nan = "inject d np.where(np.arange(250000).reshape(500, 500) == 777, nan, 1)"
    assert "".join(run(one_nan, "heat d").splitlines()[1:-1]).count("N") == 1


@pytest.mark.parametrize("command", ["hist", "heat"])
def test_pictures(run, tmp_path, command):
    pytest.importorskip("matplotlib")
    run("inject d [[0, 1, nan], [-inf, 2, 0]]", f"{command} d -w p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_dump_and_extract(run, tmp_path):
    run("cont d", "dump v.npz [cdp]")
    saved = np.load(tmp_path / "v.npz")
    assert {name: saved[name].tolist() for name in saved} == {
        "ph:0": [[1, 0], [0, 2]],
        "c:0": 30,
        "d:0": -20,
    }
    run("extract d e -w part")
    assert load_archive(tmp_path / "part/inputs.npz", bool)[0] == {"a/read:0": 10, "c:0": 30}
    assert "already exists" in run("extract d -w part")


def test_tensors_and_the_profile(run, tmp_path):
    out = run("inject c nan", "cont f", "list_tensors -f has_inf_or_nan -s tensor_name -r")
    assert re.findall(r"^  (\S+:0) .* (\d) NaN$", out, re.M) == [
        ("f:0", "4"),
        ("e:0", "1"),
        ("d:0", "1"),
    ]
    assert re.search(r"\n  f +\S+ ms +\S+ +16 B +Mul", run("cont f", "lp -s bytes -t Mul"))
    assert re.search(r"\n  Mul .* 20 B +2\n", run("cont f", "lp -g op_type"))
    run("cont c", "lp -w trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"]) for e in events] == [
        (n, "X") for n in ("a", "a/read", "b", "b/read", "c")
    ]


def test_the_tracer(run, tmp_path):
    assert run("trace ^f -m max-abs", "cont f").startswith(
        "f:0  float32 (2, 2)  run #1: max-abs 1200\n"
    )
    run("trace ^(c|d)$ --brief -w t.txt", "cont d", "restart", "cont c")
    entries = ["0 = c:0", "0  float32 ()  run #1: 30.0", "1 = d:0", "1  float32 ()  run #1: -20.0"]
    assert (tmp_path / "t.txt").read_text().splitlines() == [*entries, entries[1]]


def test_a_command_file_as_windows_saves_it(run, tmp_path):
    (tmp_path / "my commands.txt").write_bytes(
        b"\xef\xbb\xbfcont c\r\n\r\n# a note\r\n  pt c  \r\n"
    )
    assert run('run_script "my commands.txt"').endswith("\n30.0\n")
    (tmp_path / "loop.txt").write_text("run_script loop.txt")
    assert "seems to run itself" in run("run_script loop.txt")


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.name)
def test_help_has_an_example_that_parses(run, syntax):
    for name in (syntax.name, *syntax.aliases):
        assert f"Example: {syntax.example}" in run(f"help {name}")
    name, _, arguments = syntax.example.partition(" ")
    assert name in (syntax.name, *syntax.aliases)
    syntax.parse(arguments)
    assert syntax.name in run("help")


def test_debug_restores_on_quit_and_at_the_end_of_input(g, typing, capsys):
    for ending in (["quit"], [], ["run"], ["run", "q"]):
        typing("cont opt", *ending)
        assert st.debug(g.sess, g.opt) is None
        assert "Updated:" in capsys.readouterr().out
        assert g.sess.run([g.a, g.b]) == [10, 20]


@pytest.mark.parametrize(
    "name", ["[bold]x[/bold]", "x\x1b[31m", "a b", "x[__import__('os').abort()]", "7", "a;b|c>d"]
)
def test_a_name_is_only_text(name):
    from tests.onnx_support import model

    proto = model("g (float[2] x) => (float[2] y) { t = Neg (x)  y = Abs (t) }")
    proto.graph.node[0].name = proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = name
    commands = [f'cont "{name}"', f'inject "{name}"[0] `{name}`[1]', "lt", "li y", f'pt "{name}"']
    out = st.debug(st.load(proto), None, {"x": [1, 2]}, commands=commands)
    assert out.endswith("array([-2., -2.])\n")
    assert f'Tensor "{name}":'.replace("\x1b", "\\x1b") in out
    assert "\x1b" not in out
