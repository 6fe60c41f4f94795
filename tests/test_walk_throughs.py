"""The two pages that work on downloaded models, run from top to bottom."""

import io
import math
import re
import runpy
import shlex
from contextlib import redirect_stdout

import numpy as np
import pytest

from tests.onnx_support import natively, onnx
from tests.precision.models import is_close, stepped
from tests.support import ROOT, stepper

FIGURE = re.compile(r"(?<![\w./])(-?\d+\.\d+(?:e\+\d+)?|\d+(?=%))")


def is_like(shown, printed):
    """The same words. Another processor rounds otherwise, so a measured figure may be a bit off."""
    ours, theirs = (FIGURE.split(" ".join(line.split())) for line in (shown, printed))
    return ours[::2] == theirs[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.05, abs_tol=a.isdecimal())
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def assert_shows(shown, printed):
    lines = [line for line in shown.splitlines() if line.strip() != "..."]
    assert len(lines) == len(printed.splitlines()) or "..." in shown, printed
    for line in lines:
        assert any(is_like(line, other) for other in printed.splitlines()), f"{line}\n\n{printed}"


def walk_through(page):
    """Runs the transcripts and the `py` blocks, and returns the latter's names."""
    blocks = re.findall(r"(?s)```(text|py)\n(.*?)```", (ROOT / "docs" / page).read_text())
    names = {}
    assert any(block.startswith("$ ") for _, block in blocks)
    for language, block in blocks:
        if language == "py":
            with redirect_stdout(io.StringIO()) as printed:
                exec(block, names)
        elif not block.startswith("$ "):
            assert_shows(block, printed.getvalue())
        for command, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", block):
            program, *arguments = shlex.split(command)
            if program == "python":
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
            else:
                assert_shows(shown, stepper(*arguments).out)
    return names


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_float16(tmp_path):
    for library in ("torch", "transformers"):
        pytest.importorskip(library)
    converted = walk_through("float16.md")["converter"].model
    sizes = [(tmp_path / name).stat().st_size for name in ("mixed.onnx", "encoder.onnx")]
    assert sizes == pytest.approx([73e6, 141e6], rel=0.01)
    feeds = dict(np.load("prompts/0.npz"))
    assert is_close(stepped(converted, feeds), natively(onnx.load("encoder.onnx"), feeds))


def test_quantisation():
    for library in ("huggingface_hub", "tokenizers"):
        pytest.importorskip(library)
    walk_through("quantisation.md")
