"""Runs a function as if it were a script that stepper watches."""

import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from stepper.cli import main


def checked(work, *options):
    """What `work` returns when it is the script that `stepper check` runs."""
    # With --from past the end, nothing is checked.
    return _as_script(work, ["check", *options], status=2 if options else 0)


def prompted(work):
    """What `work` returns when the prompt has been told to skip all of its calls."""
    return _as_script(work, ["-c", "run -t 1000000"], status=0)


def _as_script(work, arguments, status):
    results = []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        script = Path(folder, "train.py")
        script.write_text(f"import sys\nsys.modules[{__name__!r}].script()")
        globals()["script"] = lambda: results.append(work())
        with _quiet():
            assert main([*arguments, str(script)]) == status
    return results[0]


@contextmanager
def _quiet():
    with open("/dev/null", "w") as nowhere, redirect_stdout(nowhere):
        yield
