import io
import re
import runpy
import textwrap
from contextlib import redirect_stdout

import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch").manual_seed(0)


class Script:
    """A program in a file. The line with the fault ends in `# here`."""

    def __init__(self, path, text):
        self.path = path
        path.write_text(text)
        marked = (n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# here"))
        self.fault = f"{path}:{next(marked, None)}:"

    def plain_output(self):
        """What it prints without stepper."""
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(self.path), run_name="__main__")
        return printed.getvalue()


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a program from some parts. Words in capitals stand for the values given."""
    monkeypatch.chdir(tmp_path)

    def write(*parts, **values):
        text = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"
        text += "".join(map(textwrap.dedent, parts))
        for name, value in values.items():
            text = re.sub(rf"\b{name}\b", str(value), text)
        return Script(tmp_path / "train.py", text)

    return write
