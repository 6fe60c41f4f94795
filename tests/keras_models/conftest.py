"""These tests run on the back end that Keras has. `test_back_ends.py` runs them on the others."""

import pytest


@pytest.fixture(autouse=True)
def fresh_keras():
    """Layers are numbered from the start, and have the usual dtypes."""
    keras = pytest.importorskip("keras")
    keras.backend.clear_session(free_memory=False)
    yield
    keras.mixed_precision.set_global_policy("float32")
