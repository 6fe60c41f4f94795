import copy
import random

import pytest

import stepper as st
from stepper.errors import StepperError
from stepper.graph import Role

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.bn, self.drop = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.15)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        # torch 2.8 cannot export a module in which a plain list grows.
        self.seen = type("Log", (list,), {})() if torch.__version__ < "2.9" else []

    def forward(self, x, scale=1.0):
        self.calls = self.calls + 1
        self.seen.append(random.random())
        return self.drop(self.bn(self.fc(x))) * scale


def tensors_of(module):
    return dict([*module.named_parameters(), *module.named_buffers()])


def snapshot(module):
    tensors = {
        name: (id(t), t.data_ptr(), t._version, t.tolist(), id(t.grad))
        for name, t in tensors_of(module).items()
    }
    modes = [(child.training, len(child._forward_hooks)) for child in module.modules()]
    return tensors, modes, list(module.seen), torch.get_rng_state().tolist(), random.getstate()


def test_statistics_get_dirty_and_leaving_restores_everything(assert_same):
    module, x = Net(), torch.randn(8, 4)
    module(x).sum().backward()
    twin, before = copy.deepcopy(module), snapshot(module)
    session = st.load(module, x)
    whole = session.backend.run_whole({})
    assert snapshot(module) == before
    with st.NodeStepper(session) as stepper:
        outputs = stepper.cont()
        updated = {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked", "calls"}
        assert stepper.dirty_variables() == updated
        during = [buffer.clone() for buffer in module.buffers()]
        assert not any(
            getattr(v, "requires_grad", 0) for v in stepper.run.root.handles.held.values()
        )
    assert snapshot(module) == before
    assert_same(outputs, twin(x))
    assert_same(whole, outputs)
    assert_same(during, list(twin.buffers()))


@pytest.mark.parametrize("exported", [False, True])
def test_real_runs_leave_what_native_calls_would(exported, assert_same):
    module, x = Net(), torch.randn(8, 4)
    twin, view = copy.deepcopy(module), module.state_dict()["bn.running_mean"]
    session = st.load(torch.export.export(module, (x,))) if exported else st.load(module, x)
    torch.manual_seed(1)
    session.run()
    with st.NodeStepper(session) as stepper:
        outputs = stepper.finalize()
    next_draw = torch.rand(3)
    torch.manual_seed(1)
    twin(x)
    assert_same(outputs, twin(x))
    assert_same([next_draw, view], [torch.rand(3), twin.bn.running_mean])
    assert_same(list(module.bn.buffers()), list(twin.bn.buffers()))


def test_instance_norm_updates_its_statistics_like_any_variable(assert_same, step_through):
    module, x = nn.InstanceNorm1d(2, track_running_stats=True), torch.randn(3, 2, 4)
    twin, session = copy.deepcopy(module), st.load(module, x)
    outputs = step_through(session)
    assert_same(list(module.buffers()), list(twin.buffers()))
    session.run()
    assert_same([*outputs, *module.buffers()], [twin(x), *twin.buffers()])


def test_what_a_graph_would_get_wrong_is_refused(module_of):
    def seeds(self, x):
        torch.manual_seed(0)
        return x + torch.rand(2)

    def assigns(self, x):
        self.total.data = self.total + x
        return self.total * 2

    def gathers(self, x):
        return torch.batch_norm_update_stats(x, self.bn.running_mean, self.bn.running_var, 0.1)

    with pytest.raises(StepperError, match="seeds torch's generator"):
        st.load(module_of(seeds), torch.ones(2))
    with pytest.raises(StepperError, match=r"Use copy_.\n.*self.total.data = "):
        st.load(module_of(assigns, total=nn.Buffer(torch.ones(2))), torch.ones(2))
    with pytest.raises(StepperError, match="batch_norm_update_stats"):
        st.load(module_of(gathers, bn=nn.BatchNorm1d(2)), torch.ones(3, 2))


def test_a_value_that_was_read_survives_a_write():
    backend = st.load(nn.BatchNorm1d(2), torch.randn(3, 2)).backend
    (state,) = backend.graph.nodes["running_var"].reads
    (before,) = backend.read([state])
    backend.write({state: torch.zeros(2)})
    assert before.tolist() == [1, 1] and backend.read([state])[0].tolist() == [0, 0]


def test_weights_are_the_modules_own_and_tied_ones_are_one_variable(assert_same):
    module, x = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)), torch.tensor([1, 4])
    module[1].weight = module[0].weight
    session = st.load(module, x)
    assert [n.name for n in session.graph.nodes.values() if n.role is Role.VARIABLE] == ["0.weight"]
    with st.NodeStepper(session) as stepper:
        assert stepper.peek(module[1].weight).ctypes.data == module[0].weight.data_ptr()
        weight = torch.randn(5, 3)
        stepper.override_tensor("0.weight", weight)
        injected = stepper.cont()
    assert not torch.equal(module[0].weight, weight)
    module[0].weight.data = weight
    assert_same(injected, module(x))
    assert_same(session.run(), module(x))


def draws(self, x, in_place):
    torch.randn(5)
    y = F.dropout(x.t(), 0.15) + torch.rand_like(x).t()
    y = F.dropout1d(y, 0.4) + torch.multinomial(x[0].abs(), 1) + F.alpha_dropout(y, 0.2, True)
    if in_place:
        y = F.dropout(y, 0.3, inplace=True) + torch.empty(20, 6).t().normal_().t()
    F.dropout(y, 0.5)
    return y


@pytest.mark.parametrize("in_place", [False, True])
def test_random_ops_give_the_numbers_of_eager_however_they_are_stepped(
    in_place, module_of, assert_same
):
    module, x = module_of(draws), torch.randn(6, 20)
    session = st.load(module, (x, in_place))
    torch.manual_seed(3)
    start = torch.get_rng_state()
    expected, end = module(x, in_place), torch.get_rng_state()
    torch.set_rng_state(start)
    with st.NodeStepper(session, memory_limit=0) as stepper:
        assert_same(stepper.cont(), expected)
        stepper.back(len(stepper.sorted_nodes()) - 3)
        assert_same(stepper.cont(), expected)
        assert torch.equal(torch.get_rng_state(), end)
        assert stepper.dirty_variables() == set()
    assert torch.equal(torch.get_rng_state(), start)


def test_a_draw_is_the_same_whatever_is_fetched_or_injected(module_of, assert_same):
    module = module_of(lambda self, x: (x + torch.rand(3), torch.randn(3)))
    session = st.load(module, torch.ones(3))
    with st.NodeStepper(session, "randn") as stepper:
        alone = stepper.cont()
    with st.NodeStepper(session) as stepper:
        stepper.override_tensor("add", [0, 0, 0])
        injected = stepper.cont()[1]
    assert_same([alone, injected], [module(torch.ones(3))[1]] * 2)


def test_ops_that_draw_nothing_have_no_state(module_of):
    def forward(self, x):
        y = F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5, training=False)
        return self.lstm(F.dropout(y, 0.0))[0]

    graph = st.load(module_of(forward, lstm=nn.LSTM(4, 2)), torch.randn(1, 3, 4)).graph
    assert not any(node.updates for node in graph.nodes.values())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 cannot export a generator")
def test_a_generator_of_the_models_own_is_undone_too(module_of, assert_same, step_through):
    generator = torch.Generator().manual_seed(5)
    module = module_of(lambda self, x: x + torch.randn(3, generator=generator))
    outputs = step_through(st.load(module, torch.ones(3)))
    assert_same(outputs, module(torch.ones(3)))


def test_a_spilled_value_of_any_dtype_is_read_back(module_of, monkeypatch):
    monkeypatch.setattr("stepper.handles._SPILL_SECONDS", -1.0)
    net = module_of(lambda self, x: x.t().to(torch.float8_e4m3fn).float() * 2)
    with st.NodeStepper(st.load(net, torch.ones(2, 3)), memory_limit=0) as stepper:
        assert stepper.cont()[0].tolist() == [[2, 2]] * 3
        assert stepper.run.root.handles.spilled
