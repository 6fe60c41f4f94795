"""A saved PyTorch call replays as the program ran."""

import warnings

import numpy as np
import pytest

import stepper as st
from stepper.errors import SavedCallWarning
from stepper.saving.writing import save_call

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def reopened(tmp_path):
    def save_and_load(sess, name="call"):
        save_call(sess.start(), tmp_path / name)
        return st.load(tmp_path / name)

    return save_and_load


def labels(sess):
    nodes = sess.start().closure.order
    tensors = [tensor for node in nodes for tensor in node.outputs]
    return (
        [(n.name, n.op, n.role, n.module, str(n.source), repr(n.attrs)) for n in nodes],
        [n.forward and n.forward.name for n in nodes],
        [(t.name, t.dtype, t.shape, t.trainable, t.may_hold_mask) for t in tensors],
    )


def bits(sess):
    run = sess.start()
    run.advance()
    tensors = (t for node in run.closure.order for t in node.outputs if run.root.has_value(t))
    values = {t.name: run.root.value(t) for t in tensors}
    values |= {f"new {s.name}": run.root.state(s) for s in run.closure.states}
    return {name: np.asarray(sess.backend.to_numpy(v)).tobytes() for name, v in values.items()}


def assert_same(saved, original):
    assert labels(saved) == labels(original)
    assert bits(saved) == bits(original)
    for part in ("inputs", "outputs"):
        names = ([t.name for t in getattr(each.graph, part)] for each in (saved, original))
        assert next(names) == next(names)
    targets = ({t.name for t in each.start().closure.targets} for each in (saved, original))
    assert next(targets) == next(targets)


def training_step(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert loss.item() > 0
        return loss

    return step


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}])
def test_a_training_step_replays_bit_for_bit(reopened, how):
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.4), nn.Flatten(), nn.Linear(12, 4)
    model = nn.Sequential(*layers)
    step = training_step(model, torch.optim.AdamW(model.parameters(), **how))
    x, y = torch.randn(9, 3, 3, 2).permute(0, 3, 1, 2)[3:8], torch.tensor([0, 1, 2, 3, 0])
    step(x, y)
    before = model[4].weight.detach().clone()
    call = st.record(step, (x, y))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved = reopened(call)
        assert_same(saved, call)
    assert saved.run("4.weight").tobytes() == before.numpy().tobytes()
    assert np.load("call/inputs.npz")["x"].tobytes() == x.contiguous().numpy().tobytes()
    assert bits(saved)["new 4.weight"] == model[4].weight.detach().numpy().tobytes()
    assert_same(reopened(saved, "again"), call)


def views(x):
    y = torch.zeros(4, 6)
    y[:, ::2] = x[:, :3].exp()
    y.T[1].add_(x[0, 0].expand(4))
    return y, torch.add(y, 1, out=torch.empty(0)), y.masked_fill(y > 2, -torch.inf)


def own_generator(x):
    generator = torch.Generator().manual_seed(3)
    return x + torch.randn(6, generator=generator), torch.randperm(5), torch.rand_like(x)


SPARSE = torch.sparse_coo_tensor([[0, 0, 1], [1, 1, 3]], [1.0, 2, 0], (2, 4), check_invariants=True)


@pytest.mark.parametrize(
    "function",
    [
        views,
        own_generator,
        lambda x: (torch.sparse.mm(SPARSE, x), SPARSE.coalesce().values()),
        lambda x: torch.fft.fft(x).conj() * 2j,
        lambda x: x.bfloat16().to(torch.float8_e4m3fn).float() * sum(x[0].tolist()),
        lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    ],
)
def test_other_calls_replay_bit_for_bit(reopened, function):
    call = st.record(function, (torch.randn(4, 6),))
    assert_same(reopened(call), call)


def test_a_failure_is_saved(reopened):
    call = st.record(lambda x: x.exp() @ x, (torch.ones(2, 3),))
    assert st.check(reopened(call)) == st.check(call)
    assert st.check(call).kind == "error"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        x = self.drop(self.norm(x))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).reshape(x.shape[0] * 3)


def test_an_exported_program_keeps_its_bodies_and_free_sizes(reopened):
    free = ({0: torch.export.Dim("batch", min=2)},)
    sess = st.load(torch.export.export(Branching(), (torch.randn(4, 3),), dynamic_shapes=free))
    saved = reopened(sess)
    assert_same(saved, sess)
    other = {"x": np.arange(21, dtype=np.float32).reshape(7, 3)}
    np.testing.assert_array_equal(saved.run(None, other)[0], sess.run(None, other)[0])


@torch.library.custom_op("saving_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_a_custom_op_gives_its_stored_results_and_no_others(reopened):
    call = st.record(lambda x: twice(x.log()).sum(), (torch.tensor([-1.0, 2.0]),))
    with pytest.warns(SavedCallWarning, match="twice"):
        saved = reopened(call)
    assert_same(saved, call)
    assert st.check(saved) == st.check(call)
    with pytest.raises(st.errors.UnimplementedError, match="for other inputs"):
        saved.run(None, {"x": [1.0, 2.0]})
