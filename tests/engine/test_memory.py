import errno
import pickle
import tempfile

import numpy as np
import pytest

import stepper as st
from stepper import handles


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


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "4096\n"}, [4096]),
        ("0::/", {"memory.max": "max\n"}, []),
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "512"}, [512]),
        ("5:cpu:/x\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "64\n"}, [64]),
        ("4:cpu,memory:/a:b", {"memory/a:b/memory.limit_in_bytes": "8"}, [8]),
    ],
)
def test_a_containers_limits(tmp_path, membership, files, expected):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [*handles.cgroup_limits(tmp_path / "cgroup", tmp_path)] == expected


def test_the_default_limit_is_a_quarter_of_the_containers(monkeypatch):
    monkeypatch.setattr(handles, "cgroup_limits", lambda *paths: [1 << 62, 4000])
    assert handles.default_memory_limit.__wrapped__() == 1000


def test_a_late_substitution_leaves_what_was_computed_from_the_original(sess):
    first = st.negative(st.constant([1.0]), name="first")
    second = st.negative(first, name="second")
    with st.NodeStepper(sess, second, memory_limit=0) as s:
        s.cont()
        s.run.root.substitute(first.node, 0, np.float32([7]))
        assert [s.get_tensor_value(name)[0] for name in ("first", "second")] == [7, 1]
