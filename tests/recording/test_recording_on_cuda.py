import copy

import pytest

import stepper as st

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train(model, x):
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).square().sum().sqrt().backward()
    optimizer.step()
    return model[0].weight.detach()


def test_a_step_replays_on_the_gpu():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
    twin, x = copy.deepcopy(model), torch.randn(8, 4, device="cuda")
    torch.manual_seed(1)
    expected = train(twin, x)
    torch.manual_seed(1)
    with st.NodeStepper(st.record(train, (model, x))) as stepper:
        assert (stepper.cont()[0] == expected.numpy(force=True)).all()


def test_a_fault_in_a_gradient_is_found_on_the_gpu():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)).cuda()
    assert st.check(train, (model, torch.zeros(8, 4, device="cuda"))).forward == "sqrt"
