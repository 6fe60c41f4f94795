import pytest

import stepper as st


@pytest.fixture(autouse=True)
def sess():
    """A session on a graph of its own, both the default for one test."""
    with st.Session(st.Graph()) as session:
        yield session
