import pytest

import stepper as st


@pytest.fixture
def run(g, tmp_path, monkeypatch):
    """Gives commands, and returns what the last one printed."""
    monkeypatch.chdir(tmp_path)

    def give(*commands):
        marked = [*commands[:-1], "eval 'MARK'", commands[-1]]
        return st.debug(g.sess, [g.f, g.opt], g.feed, commands=marked).split("'MARK'\n")[1]

    return give
