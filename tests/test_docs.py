"""The manual's transcripts and Python blocks, run as they stand."""

import doctest
import re
import shlex

import pytest

import stepper as st
from docs.write_commands import page
from tests.support import EXAMPLES, ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PROMPT = "stepper> "


def blocks(language):
    return [
        pytest.param(block, id=f"{path.stem}-{number}")
        for path in PAGES
        for number, block in enumerate(re.findall(f"(?s)```{language}\n(.*?)```", path.read_text()))
    ]


@pytest.mark.parametrize("transcript", blocks("console"))
def test_a_transcript(transcript, tmp_path):
    if ".onnx" in transcript:
        pytest.importorskip("onnxruntime")
    if re.search(r"examples/(train|diverge|schedule)\.py", transcript):
        pytest.importorskip("torch")
    if "flax" in transcript:
        pytest.importorskip("flax")
    is_tensorflow = "examples/tf_" in transcript and pytest.importorskip("tensorflow")
    (tmp_path / "examples").symlink_to(EXAMPLES)
    for command, expected in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", transcript):
        program, *arguments = shlex.split(command)
        typed = "\n".join(["set echo on", *re.findall(f"(?m)^{PROMPT}(.*)", expected)])
        done = python(
            *["-m", "stepper"] * (program == "stepper"), *arguments, typed=typed, cwd=tmp_path
        )
        printed = re.sub("(?m)^echo  true .*\n", "", done.stdout)
        # On a slow machine there may be lines of progress.
        said = re.sub(r"(?m)^stepper: (Starting|Run #\d+).*\n", "", done.stderr)
        # TensorFlow has things to say of the processor.
        assert "Traceback" not in said if is_tensorflow else said == ""
        assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_block(code, tmp_path):
    for framework in re.findall("(?m)^import (torch|tensorflow|jax|keras)", code):
        pytest.importorskip(framework)
    (tmp_path / "block.py").write_text(code)
    with st.Graph().as_default():
        exec(compile(code, tmp_path / "block.py", "exec"), {"__name__": "__main__"})


def test_the_command_reference_is_current():
    def words(text):
        # Each version of Python lays out an option's short and long forms in its own way.
        return set(re.findall(r"[\w`-]+", text))

    assert words((ROOT / "docs/commands.md").read_text()) == words(page())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    for target, heading in re.findall(r"\]\(([\w./-]+\.md)#?([\w-]*)\)", path.read_text()):
        titles = re.findall("(?m)^#+ (.*)", (path.parent / target).read_text())
        assert heading in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]
