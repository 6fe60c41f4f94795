import pytest


@pytest.fixture(autouse=True)
def own_graph(sess):
    """Every test here builds in a graph of its own."""
