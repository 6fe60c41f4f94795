import errno
import pickle
import tempfile

import numpy as np
import pytest

import stepper as st


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.fixture
def updates(sess):
    """Updates are never dropped, so these must go to disk."""
    v = st.Variable(np.zeros(1000, np.float32), name="v")
    sess.run(v.initializer)
    return [st.assign_add(v, np.ones(1000, np.float32), name=f"u{i}") for i in range(5)]


def test_stored_values_stay_within_the_limit(sess):
    y = st.constant(np.zeros(1000, np.float32))
    for number in range(1, 51):
        y = st.add(y, 1.0, name=f"y{number}")
    with st.NodeStepper(sess, y, memory_limit=12_000) as s:
        s.cont()
        held = s.run.root.handles.held
        assert sum(v.nbytes for t, v in held.items() if t.node.op == "Add") <= 12_000
        assert [s.get_tensor_value(f"y{n}")[0] for n in range(1, 51)] == [*range(1, 51)]


def test_the_folder_is_private_and_goes_away(sess, updates, scratch):
    with st.NodeStepper(sess, updates, memory_limit=0) as s:
        s.cont()
        (folder,) = scratch.iterdir()
        assert folder.stat().st_mode & 0o077 == 0
        assert s.get_tensor_value("u2")[0] == 3
    assert not any(scratch.iterdir())


def test_a_full_disk_is_a_clear_error_and_loses_nothing(sess, updates, scratch, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with st.NodeStepper(sess, updates, memory_limit=8000) as s:
        with monkeypatch.context() as patched:
            patched.setattr(pickle, "dump", full)
            with pytest.raises(ValueError, match="No space left on device"):
                s.cont()
        assert s.get_tensor_value("v")[0] == 2
        assert [value[0] for value in s.cont()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("limit", [-1, "2G", 1.5])
def test_a_bad_limit(sess, limit):
    with pytest.raises(ValueError, match="number of bytes"):
        st.NodeStepper(sess, [], memory_limit=limit)
