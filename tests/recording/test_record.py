"""`st.record`, and the functions that record for themselves."""

import copy
import random

import numpy as np
import pytest

import stepper as st
from stepper.errors import OpError

torch = pytest.importorskip("torch")
nn = torch.nn


def training():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch["x"]) * random.random()).square().mean().sqrt()
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def state_of(model, optimizer):
    grads = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    tensors = repr(copy.deepcopy((model.state_dict(), optimizer.state_dict())))
    return tensors, grads, torch.get_rng_state().tolist(), random.getstate()


def test_a_recording_is_made_for_real_and_then_stands_alone():
    (model, optimizer, step), batch = training(), {"x": torch.randn(5, 3)}
    step(batch)
    before = model[0].weight.detach().clone()
    call = st.record(step, (batch,))
    after, grad = model[0].weight.detach().clone(), model[0].weight.grad.clone()
    assert not torch.equal(before, after)
    step(batch)
    batch["x"].zero_()
    state = state_of(model, optimizer)
    for _ in range(2):
        with st.NodeStepper(call) as s:
            assert s.placeholders()[0] == "batch_x"
            np.testing.assert_array_equal(s.get_tensor_value("0.weight"), before)
            s.finalize()
            np.testing.assert_array_equal(s.get_tensor_value(model[0].weight), after)
            np.testing.assert_array_equal(s.get_tensor_value("0.weight.grad"), grad)
            assert {"1.running_mean", "0.weight.exp_avg"} < s.dirty_variables()
    assert state_of(model, optimizer) == state


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_check_puts_everything_back(earlier_steps):
    (model, optimizer, step), batch = training(), {"x": torch.randn(5, 3)}
    for _ in range(earlier_steps):
        step(batch)
    state = state_of(model, optimizer)
    assert st.check(step, (batch,)).ok
    assert st.check(step, kwargs={"batch": {"x": batch["x"] * torch.nan}}).node == "batch_x"
    assert st.why(step, "0.weight.grad", (batch,)).ok
    assert state_of(model, optimizer) == state


def test_writes_through_views_make_new_values():
    def call(x):
        y = x * 1
        row = y[1]
        y.t()[0].add_(10)
        row.mul_(2)
        y.unsqueeze_(0)
        return y, row, y.view(torch.int32), y.as_strided((2,), (3,))

    x = torch.arange(4.0).reshape(2, 2)
    with st.NodeStepper(st.record(call, x)) as s:
        for found, expected in zip(s.cont(), call(x), strict=True):
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)
        assert s.get_tensor_value("mul").tolist() == [[0, 1], [2, 3]]
        s.override_tensor("x", x + 1)
        assert s.cont()[0].tolist() == call(x + 1)[0].tolist()


def test_random_programs_of_views_and_writes_replay():
    moves = [
        lambda t, u: t.t() if t.ndim == 2 else t,
        lambda t, u: t[1:] if t.ndim and len(t) > 1 else t,
        lambda t, u: t[..., ::2] if t.ndim else t,
        lambda t, u: t[0] if t.ndim else t,
        lambda t, u: t.reshape(-1),
        lambda t, u: t.data,
        lambda t, u: t.add_(u.sum()),
        lambda t, u: t.uniform_(),
        lambda t, u: torch.sin(t.clone(), out=t),
        lambda t, u: t * u.mean(),
    ]
    for seed in range(150):
        draw, real = random.Random(seed), []

        def call(x, draw=draw, real=real):
            pool = [x[1:], x, torch.randn(3, 4)]
            for _ in range(14):
                pool.append(draw.choice(moves)(draw.choice(pool), draw.choice(pool)))
            real += pool
            return pool

        replayed = st.record(call, torch.randn(4, 4)).run()
        assert [value.tolist() for value in replayed] == [tensor.tolist() for tensor in real], seed


def test_what_export_refuses_is_recorded():
    lstm = nn.LSTM(2, 3)

    def call(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 1])
        y = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0] + lstm(x)[0]
        return y.log() if y.sum() < 100 else y

    x = torch.randn(3, 2, 2)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_array_equal(st.record(call, x).run()[0], call(x).detach())
            assert st.check(call, x).op == "aten.log.default"


def test_a_recording_ends_at_the_op_that_fails():
    report = st.check(nn.Linear(3, 2), torch.ones(4, 5))
    assert (report.kind, report.op) == ("error", "aten.addmm.default")
    assert {"float32 (4, 5)", "float32 (3, 2)"} < set(report.inputs.values())
    with pytest.raises(ZeroDivisionError):
        st.check(lambda x: (x + 1, 1 / 0), torch.ones(1))


def test_an_op_that_cannot_be_replayed_is_named():
    counter = iter(range(9))

    @torch.library.custom_op("stepper_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        return x + next(counter)

    with pytest.raises(st.errors.UnimplementedError, match=r'(?s)"count".*cannot be replayed'):
        st.record(count, torch.ones(2)).run()


def test_a_feed_that_changes_a_branch_says_so():
    call = st.record(lambda x: x.exp() if x.sum() > 0 else x, torch.ones(2))
    with pytest.warns(st.errors.RecordedPathWarning, match="recorded path"):
        call.run(None, {"x": [-1, -1]})


def test_a_module_that_a_library_wrote_has_both_lines():
    net = nn.Sequential(nn.Linear(2, 2))
    node = st.record(net, torch.ones(3, 4, 2)).graph.nodes["linear"]
    assert (node.module, node.source.file) == ("0", __file__)
    assert "F.linear(" in node.trace[-1].code


def test_diff_takes_two_functions():
    x = torch.randn(3)
    assert st.diff(torch.relu, lambda x: x.clamp(min=0), (x,)).ok
    assert st.diff(lambda x: x.tanh() + 1, lambda x: x.sin() + 1, args=(x,)).node == "sin"


@pytest.mark.parametrize("kind", ["ExponentialLR", "CosineAnnealingWarmRestarts"])
def test_check_puts_a_schedule_back(kind):
    _, optimizer, step = training()
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, 2)
    before = copy.deepcopy((scheduler.state_dict(), optimizer.state_dict()))
    assert st.check(lambda x: (step({"x": x}), scheduler.step()), (torch.randn(5, 3),)).ok
    assert (scheduler.state_dict(), optimizer.state_dict()) == before


def test_an_arguments_name_is_not_taken_by_an_unnamed_input():
    call = st.record(lambda: nn.Tanh()(torch.tensor(2.0) * torch.ones(3)))
    with st.NodeStepper(call) as s:
        np.testing.assert_array_equal(s.cont("input"), [2, 2, 2])


def test_a_plain_index_out_of_range_is_a_finding_and_one_into_a_list_is_not():
    report = st.check(lambda x: (x + 1)[5], torch.ones(3))
    assert report.kind == "error" and "(x + 1)[5]" in report.source
    assert "index 5 is out of bounds for dimension 0 with size 3" in str(report)
    with pytest.raises(IndexError):
        st.check(lambda x: [x + 1][5], torch.ones(3))


def test_a_rank_reaches_its_out_argument():
    out = torch.tensor(-1)
    call = st.record(lambda x: torch.linalg.matrix_rank(x, out=out), torch.eye(3))
    assert out == call.run()[0] == 3


def test_an_arguments_gradient_has_its_name():
    call = st.record(lambda x: (3 * x).sum().backward(), torch.ones(2, requires_grad=True))
    np.testing.assert_array_equal(call.run("x.grad"), [3, 3])


def test_torchs_own_check_of_its_arguments_is_a_finding():
    labels = torch.tensor([1])
    report = st.check(lambda x: nn.functional.cross_entropy(x, labels), (torch.ones(5, 3),))
    assert (report.kind, report.node) == ("error", "cross_entropy")
    assert report.inputs["x"] == "float32 (5, 3)"


@pytest.mark.parametrize(
    "apply",
    [
        lambda x: nn.BatchNorm1d(2)(x),
        lambda x: nn.BatchNorm1d(2).eval()(x),
        lambda x: nn.functional.scaled_dot_product_attention(x[None], *torch.ones(2, 1, 5, 2, 7)),
    ],
)
def test_an_op_that_does_not_check_its_shapes_is_not_run_on_others(apply):
    """torch would read and write past the end of the tensors that have only two channels."""
    keep = torch.arange(64) < 2
    call = st.record(lambda x, keep: apply(x[:, keep]), (torch.randn(5, 64, 7), keep))
    with pytest.raises(OpError, match="recorded on the shapes"):
        call.run(call.graph.outputs, {"keep": np.ones(64, bool)})


def test_such_an_op_still_runs_on_another_number_of_rows():
    norm, x = nn.BatchNorm1d(2), torch.randn(9, 2)
    call = st.record(lambda x, keep: norm(x[keep]), (x, torch.arange(9) < 5))
    (output,) = call.run(call.graph.outputs, {"keep": np.ones(9, bool)})
    np.testing.assert_array_equal(output, norm(x).detach())
