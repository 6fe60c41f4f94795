"""Plans for PyTorch models name modules and lines."""

import copy

import pytest

import stepper as st
from tests.support import stepper

torch = pytest.importorskip("torch")


class Norm(torch.nn.Module):
    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(variance + 1e-6)


@pytest.fixture
def case():
    torch.manual_seed(0)
    model = torch.nn.Sequential(Norm(), torch.nn.Linear(16, 16), torch.nn.Dropout(0.5))
    x = torch.randn(4, 16)
    x[0, 0] = 300
    return model, x


def test_a_module(case):
    model, x = case
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = st.precision(model, (x,))
    assert [(row["op"].split(".")[1], row["module"], row["reason"]) for row in report.kept] == [
        ("pow", "0", "overflow"),
        ("mean", "0", "overflow"),
    ]
    assert all("variance = x.pow(2)" in row["source"] for row in report.kept)
    assert str(report).count("variance = x.pow(2)") == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    # Real float16 goes wrong in just that row.
    assert Norm()(x.half())[0].eq(0).all() and st.precision(model, (x[1:],)).keep == []


def test_a_function_with_views():
    def scores(q, k):
        return (q.t()[:, ::2].t() @ k.expand(16, 3) / 1000).softmax(-1)

    q, k = torch.full((4, 16), 100.0), torch.tensor([50.0, 50.25, 50.5])
    report = st.precision(scores, (q, k), rtol=0.1)
    assert [row["op"].split(".")[1] for row in report.kept] == ["mm", "div"]


def test_a_saved_program(case, tmp_path):
    model, x = case
    torch.export.save(torch.export.export(model.eval(), (x,)), path := tmp_path / "m.pt2")
    done = stepper("precision", path, "--to", "float16")
    assert done.status == 0 and "2 of" in done.out and "variance = x.pow(2)" in done.out
    done = stepper("precision", path, "--to", "float16", "-w", tmp_path / "m.onnx")
    assert done.status == 2 and "Only an ONNX model" in done.err


def test_a_line_within_a_library_is_given_too(case):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    norm = t5.T5LayerNorm(16)
    rows = st.precision(lambda x: norm(x), (case[1],)).kept
    assert rows and all(".pow(2).mean(" in row["library_source"] for row in rows)
    assert all("lambda x: norm(x)" in row["source"] for row in rows)
