import io
from types import SimpleNamespace

import pytest

import stepper as st


@pytest.fixture
def sess():
    """A session on a graph of its own, both the default for one test."""
    with st.Session(st.Graph()) as session:
        yield session


@pytest.fixture
def g(sess):
    """The graph of examples/opt_graph.py, initialized."""
    a, b = st.Variable(10.0, name="a"), st.Variable(20.0, name="b")
    c = st.add(a, b, name="c")
    d = st.subtract(a, c, name="d")
    e = st.multiply(c, d, name="e")
    ph = st.placeholder(st.float32, (2, 2), name="ph")
    f = st.multiply(e, ph, name="f")
    opt = st.train.GradientDescentOptimizer(0.1).minimize(e, name="opt")
    sess.run(st.global_variables_initializer())
    feed = {ph: [[1, 0], [0, 2]]}
    return SimpleNamespace(sess=sess, a=a, b=b, c=c, d=d, e=e, ph=ph, f=f, opt=opt, feed=feed)


@pytest.fixture
def typing(monkeypatch):
    """Puts lines on standard input."""

    def type_lines(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))

    return type_lines


@pytest.fixture(scope="session")
def minilm():
    pytest.importorskip("onnxruntime")
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
