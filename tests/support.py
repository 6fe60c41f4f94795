"""What tests in several folders share."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import stepper as st
from stepper.cli import main

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def python(*arguments, typed="", cwd=ROOT):
    """Runs Python in a process of its own."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, input=typed, cwd=cwd, capture_output=True, text=True, timeout=300
    )


def stepper(*arguments, typed=""):
    """Runs the command line in this process, which is much quicker."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "stdin", io.StringIO(typed)),
        redirect_stdout(out),
        redirect_stderr(err),
        st.Graph().as_default(),
    ):
        status = main([*map(str, arguments)])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def assert_strictly_close(actual, expected, rtol, atol):
    """`assert_allclose` with `strict`, which numpy 1 does not have."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol, atol)
