import contextlib
import io
import json
import re
import runpy
import textwrap

import pytest

from tests.support import stepper


class Script:
    """A program that begins by importing numpy and TensorFlow, run in this process."""

    def __init__(self, path, text):
        self.path = path
        self.text = "import numpy as np, tensorflow as tf\n" + textwrap.dedent(text)
        path.write_text(self.text)

    def plain(self):
        """What it prints without stepper."""
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(str(self.path), run_name="__main__")
        return out.getvalue()

    def check(self, *options):
        """The report of `stepper check`. What the program printed is left in `printed`."""
        done = stepper("check", self.path, "--json", *options)
        # On a slow machine there may be lines of progress.
        self.printed = re.sub(r"(?m)^stepper: (Starting|Run #).*\n", "", done.err)
        return json.loads(done.out)

    def prompt(self, *commands, options=()):
        return stepper(*options, self.path, typed="\n".join(commands))

    def is_marked(self, report):
        """Whether a report's source is the line that ends in `# FAULT`."""
        (line,) = (n for n, text in enumerate(self.text.split("\n"), 1) if "# FAULT" in text)
        return report["source"].startswith(f"{self.path}:{line}:")


@pytest.fixture
def script(tmp_path):
    tf = pytest.importorskip("tensorflow")
    yield lambda text, name="program.py": Script(tmp_path / name, text)
    tf.random.set_seed(None)


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each call that was opened to be stepped."""
    from stepper.importers.tensorflow.monitor.replay import SessionCache

    opened, start = [], SessionCache.start
    monkeypatch.setattr(
        SessionCache, "start", lambda *a, **k: opened.append(a[1]) or start(*a, **k)
    )
    return opened
