"""A process has one back end, so each of the others gets a process of its own."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import python

keras = pytest.importorskip("keras")


@pytest.mark.parametrize(
    "back_end", sorted({"tensorflow", "jax", "torch"} - {keras.backend.backend()})
)
def test_all_holds_under_another_back_end(back_end, monkeypatch):
    if find_spec(back_end) is None:
        pytest.skip(f"{back_end} is not installed")
    monkeypatch.setenv("KERAS_BACKEND", back_end)
    tests = [Path(__file__).with_name(f"test_keras_{name}.py") for name in ("programs", "objects")]
    # Keras imports TensorFlow if it can. Under torch it does, and under JAX it is kept from it.
    hiding = "sys.modules['tensorflow'] = None; " * (back_end == "jax")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    done = python("-c", f"import sys, pytest; {hiding}sys.exit(pytest.main())", "-q", *tests)
    assert done.returncode == 0, done.stdout


def test_the_back_end_in_keras_json_is_the_users_choice(tmp_path, monkeypatch):
    from stepper.importers.keras.startup import chosen_back_end

    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    assert chosen_back_end() == "tensorflow"
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    assert chosen_back_end() == "torch"
