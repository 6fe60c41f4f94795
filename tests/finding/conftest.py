import pytest


@pytest.fixture(autouse=True, params=[None, 1], ids=["default_memory", "one_byte"])
def memory_limit(request, monkeypatch):
    """Every verdict is reached twice: the second time, no computed value stays in memory."""
    if request.param is not None:
        monkeypatch.setattr("stepper.engine.session.default_memory_limit", lambda: request.param)
