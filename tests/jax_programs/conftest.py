import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("flax") else ["test_*.py"]


@pytest.fixture
def nnx():
    """Flax NNX uses JAX's private names, so its newest release may not import with JAX's newest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
