"""Names by their parts and rows, and how they are shortened and completed."""

import re

import pytest

import stepper as st
from stepper.prompt import completion
from stepper.prompt.render.tables import cropped_at_a_word, short_value, shortened

LAYERS = (1, 2, 10)
SOFTMAX = "encoder/layer.{}/attention/self/Softmax"


@pytest.fixture
def fetch(sess):
    """Layer n gives n + 1 at `.../scores`, twice that at `.../Softmax`, and then their sum."""
    x, outputs = st.constant(1.0, name="x"), []
    for n in LAYERS:
        number = st.constant(float(n))
        with st.name_scope(f"encoder/layer.{n}/attention/self"):
            scores = st.add(x, number, name="scores")
            outputs.append(st.add(scores, st.add(scores, scores, name="Softmax"), name="Softmax_1"))
    st.constant(0.0, name="scores")
    return [*outputs, st.negative(x, name="3"), st.multiply(x, st.constant(7.0), name="head/x")]


@pytest.fixture
def run(sess, fetch):
    def give(*commands):
        marked = [*commands[:-1], "eval 'MARK'", commands[-1]]
        return st.debug(sess, fetch, commands=marked).split("'MARK'\n")[1]

    return give


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("layer.2/attention/self/Softmax", 6),
        ("layer.2.attention.self.Softmax", 6),
        ("2/attention/self/Softmax_1", 9),
        ("layer.1*Softmax", 4),
        ("enc…10…scores", 11),
        ("10...scor", 11),
        ("layer.10*SOFTMAX", 22),
        ("head", 7),
        ("x", 1),
        ("3", -1),
        ("#3", 2),
        ("4", 4),
    ],
)
def test_a_part_of_a_name_or_a_row_serves_everywhere(run, typed, value):
    assert run(f"cont {typed}", f"pt {typed}").endswith(f"\n{value}.0\n")
    assert run("cont", f"eval `{typed}` + 1") == f"{value + 1}.0\n"
    assert run("cont", f"p {typed}").endswith(f"\n{value}.0\n")
    assert run(f"inject {typed} 0.5", f"pt {typed}").endswith("\n0.5\n")
    assert "Removed" in run(f"inject {typed} 0.5", f"uninject {typed}")
    assert run(f"display {typed}", "cont").endswith(f" = {value}.0\n")


def test_an_ambiguous_name_lists_its_matches_and_changes_nothing(run):
    out = run("inject Softmax 0")
    assert out.startswith("ERROR: Softmax matches 3 names.")
    listed = re.findall(r"(?m)^ +(\d+)  (\S+)$", out)
    assert [name for _, name in listed] == [SOFTMAX.format(n) for n in LAYERS]
    for row, name in listed:
        assert run(f"ni {row}").startswith(f"Node {name}\n")
    assert "[    O ]" not in run("inject Softmax 0", "lt")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        # It is the whole name of a node that the fetches do not need.
        ("scores", "scores is not in the transitive closure"),
        ("layer.0*Softmax", "is not in the transitive closure"),
        ("ea", "is not in the transitive closure"),
        ("*", "is not in the transitive closure"),
        ("Sofmax", "Did you mean Softmax?"),
        ("99", "There is no row 99."),
        ("0", "There is no row 0."),
    ],
)
def test_what_names_nothing_is_an_error(run, typed, message):
    assert message in run(f"pt {typed}")


def test_python_takes_whole_names_only(sess, fetch):
    with st.NodeStepper(sess, fetch) as stepper, pytest.raises(ValueError, match="not in the"):
        stepper.cont("head")


def test_a_breakpoint_takes_a_pattern_first_and_says_what_it_matches(run):
    assert "It matches 6 nodes" in run("break Softmax")
    assert f"Continued to {SOFTMAX.format(1)}:" in run("break #4", "cont")
    assert "For row 2: break #2" in run("break 2")


def test_a_shortened_name_keeps_what_differs():
    names = [
        f"/encoder/layer.{n}/attention/self/{part}/MatMul"
        for n in LAYERS
        for part in ("query", "key")
    ]
    for width in range(20, 50):
        short = shortened(names, width)
        assert max(map(len, short)) <= width
        assert len(set(short)) == len(names)
        assert all(name.startswith("/en") and name.endswith("MatMul") for name in short)
    assert shortened(["a" * 30 + "z"], 9) == ["aaa…aaaaz"]


def test_a_number_is_rounded_or_left_out_but_never_cut():
    assert short_value("float32 (2, 3) [-8.449e-39 ...]") == "f32(2,3) -8.45e-39,…"
    assert cropped_at_a_word("x f32(2,3) -8.45e-39,…", 17) == "x f32(2,3) …"


def test_completion_matches_inside_names_and_shows_where_they_differ(sess, fetch):
    with st.NodeStepper(sess, fetch) as stepper:
        found = completion.names_with(stepper.run.frames, "softmax_")
        menu = completion.menu(found, "softmax_", str, 60)
        modules = [*completion.modules_with(stepper.run.frames, "10")]
    assert menu.to_strings() == tuple(f"{SOFTMAX.format(n)}_1" for n in LAYERS)
    for n, item in zip(LAYERS, menu, strict=True):
        assert len(item.display) <= 30
        assert re.search(rf"\b{n}\b", item.display)
    assert modules[0] == "encoder/layer.10"


@pytest.mark.parametrize("path", ["encoder.layer.1", "encoder/layer.1", "/encoder/layer.1/"])
def test_a_module_is_matched_by_whole_components(run, path):
    assert re.findall(r"\] encoder/(layer\.\d+)", run(f"lt -m {path}")) == ["layer.1"] * 3
    assert run("lt -m encoder.lay").startswith("No node is in a module encoder.lay.")


@pytest.mark.parametrize("command", ["lt", "break"])
def test_a_mistyped_module_is_suggested_though_it_has_no_node_of_its_own(run, command):
    assert "Did you mean encoder?" in run(f"{command} -m encodr")


def test_rows_fit_a_terminal_with_op_shape_and_value(run, monkeypatch):
    monkeypatch.setattr("stepper.prompt.terminal.Terminal.width", 69)
    rows = re.findall(r"(?m)^.* / \d+\).*", run("cont", "lt"))
    assert max(map(len, rows)) <= 69
    assert len({row.index("[") for row in rows}) == 1
    row = next(row for row in rows if row.endswith(" 22.0"))
    short = re.fullmatch(r".*\] (enc\S*…\S*Softmax) +Add +f32\(\) 22.0", row)[1]
    assert run("cont", f"pt {short}").endswith("\n22.0\n")
    for command in ("list_tensors", "lp", "help", "help -a", "help lt"):
        lines = run("cont", command).splitlines()
        assert max(map(len, lines[:-3] if command == "help" else lines)) <= 69
