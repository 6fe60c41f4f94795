"""Two PyTorch models, and a PyTorch model beside its export."""

import pytest

import stepper as st

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, heads=2, eps=1e-5, dim=-1, activation=nn.GELU):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.LayerNorm(16, eps)
        self.attention = nn.MultiheadAttention(16, heads, batch_first=True)
        self.rest = nn.Sequential(nn.Dropout(), nn.Linear(16, 8), activation(), nn.Softmax(dim))

    def forward(self, x):
        y = self.norm(x)
        return self.rest(x + self.attention(y, y, y, need_weights=False)[0])


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    path = tmp_path_factory.mktemp("export") / "block.onnx"
    torch.onnx.export(Block().eval(), (X,), path, dynamo=False)
    return {"module": st.load(Block().eval(), X), "export": st.load(path)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reference", ["module", "export"])
@pytest.mark.parametrize(
    ("change", "module", "cause"),
    [
        ({"eps": 0.1}, "norm", "its attribute eps is 0.1, not 1e-05"),
        ({"dim": 1}, "rest.3", "its attribute dim is 1, not -1"),
        ({"heads": 4}, "attention", "num_heads is 4, not 2"),
        ({"activation": nn.Tanh}, "rest.2", None),
    ],
)
def test_the_cause_names_what_differs(references, reference, change, module, cause):
    report = st.diff(references[reference], st.load(Block(**change).eval(), X))
    assert report.module == module, report
    assert cause is None or report.cause == cause


@pytest.mark.parametrize("candidate", ["module", "export"])
def test_a_reference_that_was_left_in_training_mode(references, candidate):
    report = st.diff(st.load(Block(), X), references[candidate])
    assert report.cause.startswith("the reference is in training mode"), report


def test_batch_statistics_are_training_mode_too():
    norm = nn.BatchNorm1d(5)
    report = st.diff(st.load(norm.eval(), X), st.load(norm.train(), X))
    assert report.cause.startswith("the candidate is in training mode"), report
    assert not norm.num_batches_tracked


def test_sessions_keep_their_arguments_and_files_get_the_references(tmp_path):
    net = nn.Linear(16, 4)
    report = st.diff(st.load(net, X), st.load(net, X + 1))
    assert (report.status, report.differing_inputs) == (1, ["input"])
    assert st.diff(st.load(net, X), st.load(net, X + 1), {"input": X * 2}).ok
    for name, example in {"a": X, "b": X + 1}.items():
        torch.export.save(torch.export.export(net, (example,)), tmp_path / f"{name}.pt2")
    assert st.diff(tmp_path / "a.pt2", tmp_path / "b.pt2").ok


def test_equal_values_stay_on_their_device(references, monkeypatch):
    sess, converted = st.load(Block().eval(), X), []
    to_numpy = type(sess.backend).to_numpy
    monkeypatch.setattr(
        type(sess.backend), "to_numpy", lambda self, v: converted.append(v) or to_numpy(self, v)
    )
    assert st.diff(references["module"], sess).ok
    assert converted == []


def test_renamed_biases_of_zero_are_told_apart_by_their_gradients():
    x = torch.linspace(-1, 1, 4)

    def step(names, is_reordered):
        class Net(torch.nn.Module):
            def forward(self):
                first, second = (getattr(self, name) for name in names)
                terms = [lambda: (x + first).sin().sum(), lambda: (x + second).exp().sum()]
                return sum(term() for term in terms[:: -1 if is_reordered else 1])

        net = Net()
        for name in names:
            net.register_parameter(name, torch.nn.Parameter(torch.zeros(4)))
        return st.record(lambda: net().backward())

    assert st.diff(step("ab", False), step("cd", True)).ok
