import hashlib
import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rewrite():
    """Changes a saved call's file as its author could, so that its checksum still fits."""

    def change(path, how):
        path = Path(path)
        path.write_bytes(data := how(path.read_bytes()))
        manifest = json.loads((listing := path.with_name("call.json")).read_text())
        manifest["files"][path.name] = hashlib.sha256(data).hexdigest()
        listing.write_text(json.dumps(manifest))

    return change
