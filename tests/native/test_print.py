import contextlib
import io
import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest

import stepper as st

RECORDED = (Path(__file__).parents[1] / "cases" / "print.jsonl").read_text().splitlines()
T = st.constant
NAMES = {"np": np, "T": T, "sparse": st.SparseTensor, "ragged": st.ragged.constant}


@pytest.mark.parametrize("case", [*map(json.loads, RECORDED)], ids=lambda case: case["inputs"][:40])
def test_it_writes_what_tensorflow_wrote(capsys, case):
    st.print(*eval(case["inputs"], dict(NAMES)), **case["options"]).run()
    assert capsys.readouterr() == ("", case["writes"])


# What TensorFlow 2.22 wrote for these.
@pytest.mark.parametrize(
    ("inputs", "writes"),
    [
        (lambda: [T([True, False]), T(True)], "[1 0] 1"),
        (lambda: ["a", T("b"), {"k": T("d\n")}], 'a "b" {\'k\': "d\\n"}'),
        (lambda: [T(["a\"\t'é\\", "\x01"])], r"""["a\"\t\'é\\" "\001"]"""),
        (lambda: [T([1 / 3, 1e-7, -0.0, 1e6, 1234567])], "[0.333333343 1e-07 -0 1e+06 1234567]"),
        (lambda: [T(np.float64([1 / 3, 0.1, 1e15]))], "[0.33333333333333331 0.1 1e+15]"),
        (lambda: [T(np.float16(0.1))], "0.0999755859"),
        (lambda: [None, b"x", (T(1),), ["s"]], "None b'x' (1,) ['s']"),
        (
            lambda: [st.ragged.constant([["a"], []]), st.ragged.constant([[True]])],
            "[['a'], []] [[true]]",
        ),
        (lambda: [st.ragged.constant([[[1, 2], [3]], []])], "[[[1, 2], [3]], []]"),
        (list, ""),
    ],
)
def test_other_kinds_of_value(capsys, inputs, writes):
    st.print(*inputs()).run()
    assert capsys.readouterr().err == writes + "\n"


def test_the_users_text_stays_text(capsys):
    st.print("%s {} \0" + "00\0", ["\0" + "00\0"], T(1), sep="{}").run()
    assert capsys.readouterr().err == "%s {} \0" + "00\0{}['\\x0000\\x00']{}1\n"


def test_the_stream_is_looked_up_when_it_runs():
    node = st.print(T(1), output_stream=sys.stdout)
    with contextlib.redirect_stdout(io.StringIO()) as redirected:
        node.run()
    assert redirected.getvalue() == "1\n"


def test_a_file_is_appended_to(tmp_path):
    node = st.print(T("é"), output_stream=f"file://{tmp_path}/log")
    node.run()
    node.run()
    assert (tmp_path / "log").read_bytes() == "é\né\n".encode()


@pytest.mark.parametrize("log", [logging.warning, logging.getLogger("model").warning])
def test_a_logging_function(caplog, log):
    st.print("100%", T(1), output_stream=log).run()
    assert [(r.levelname, r.getMessage()) for r in caplog.records] == [("WARNING", "100% 1")]


@pytest.mark.parametrize("stream", ["stdout", "file://", None, io.StringIO(), print])
def test_other_streams_are_refused(stream):
    with pytest.raises(ValueError, match="Unsupported output stream"):
        st.print(1, output_stream=stream)


def test_it_prints_once_a_run_in_the_order_of_its_edges(sess, capsys):
    v = st.Variable(1)
    v.initializer.run()
    with st.control_dependencies([st.print("before", v)]):
        bump = v.assign_add(1)
    with st.control_dependencies([bump]):
        last = st.print("after", v)
    with st.NodeStepper(sess, [last, last]) as stepper:
        stepper.cont()
        stepper.restart()
        stepper.cont()
    assert capsys.readouterr().err == "before 1\nafter 2\n"


def test_format_gives_a_string_tensor():
    text = st.strings.format("{} and {}%", [T(np.arange(10)), T("s")], summarize=1)
    assert text.eval() == b'[0 ... 9] and "s"%'
    assert st.strings.format("x={}", T(2.5)).eval() == b"x=2.5"
    with pytest.raises(ValueError, match=r"has 2 of \{\}, for 1 inputs"):
        st.strings.format("{} {}", [T(1)])
