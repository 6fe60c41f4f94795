from types import SimpleNamespace

import pytest

from tests.page.reading import parsed
from tests.support import stepper


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line with --html in a folder of its own, and reads the page."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = stepper(*arguments, "--html", "page.html")
        path = tmp_path / "page.html"
        assert path.exists(), done.err
        return SimpleNamespace(**vars(done), path=path, page=parsed(path.read_text("utf-8")))

    return run
