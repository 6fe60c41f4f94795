import numpy as np
import pytest

import stepper as st
from stepper.errors import StepperError

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.export.experimental import _export_forward_backward  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(True), nn.Dropout()
        )
        self.head, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(1, 1)
        self.tied.weight = self.head.weight
        self.head.bias.requires_grad_(False)

    def forward(self, x, y):
        logits = self.tied(self.head(self.body(x)))
        with torch.no_grad():
            weight = logits.abs()
        return logits, ((logits - y).square() * weight).mean()


@pytest.mark.parametrize("exported", [False, True])
def test_gradients_are_those_of_autograd(exported, assert_same, step_through):
    module, args = Loss(), (torch.randn(4, 2, 5, requires_grad=True), torch.randn(4, 3, 4))
    source = (torch.export.export(module, args),) if exported else (module, args)
    session = st.load(*source, backward=True)
    whole, outputs = session.backend.run_whole({}), step_through(session)
    assert all(tensor.grad is None for tensor in (args[0], *module.parameters()))
    assert module.body[1].num_batches_tracked == 0
    results = module(*args)
    results[1].backward()
    sources = [*module.named_parameters(), ("x", args[0])]
    grads = {f"{name}.grad": each.grad for name, each in sources if each.grad is not None}
    assert [tensor.name for tensor in session.graph.outputs[2:]] == list(grads)
    assert_same(outputs, [results, grads])
    assert_same(whole, [results, grads])
    session.run()
    assert module.body[1].num_batches_tracked == 2


def test_a_custom_backward_is_kept_even_under_no_grad(module_of):
    module = module_of(lambda self, x: (Reversed.apply(x) * 3).sum())
    with torch.no_grad():
        session = st.load(module, torch.ones(2, requires_grad=True), backward=True)
    assert session.run("x.grad").tolist() == [-3, -3]


def test_a_checkpoint_differentiates_the_dropout_that_it_ran(module_of, assert_same):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False).sum()

    module, x = (
        module_of(forward, block=nn.Sequential(nn.Linear(8, 8), nn.Dropout())),
        torch.ones(8),
    )
    with st.NodeStepper(st.load(module, x, backward=True), "block.0.bias.grad") as stepper:
        found = stepper.cont()
    module(x).backward()
    assert_same([found], module.block[0].bias.grad)


def test_gradients_that_were_exported_are_outputs(module_of, assert_same):
    module, x = module_of(lambda self, x: self.fc(x).sum(), fc=nn.Linear(2, 2)), torch.ones(2)
    session = st.load(_export_forward_backward(torch.export.export(module, (x,))))
    module(x).backward()
    assert_same([session.run("fc.weight.grad")], module.fc.weight.grad)


def test_a_plain_tensor_attribute_is_left_alone(module_of):
    module = module_of(lambda self, x: (x * self.count.add_(1)).sum(), count=torch.ones(1))
    session = st.load(module, torch.ones(1, requires_grad=True), backward=True)
    assert session.run("x.grad") == session.backend.run_whole({})[1].item() == 2
    assert module.count == 1


class Norm(nn.Module):
    def forward(self, x):
        return x.square().sum().sqrt()


@pytest.mark.parametrize("exported", [False, True])
def test_a_gradient_node_names_its_forward_node_and_line(exported):
    module, x = nn.Sequential(nn.Linear(2, 2, bias=False), Norm()), torch.zeros(2)
    source = (torch.export.export(module, (x,)),) if exported else (module, x)
    with st.NodeStepper(st.load(*source, backward=True)) as stepper:
        while np.isfinite(stepper.step()).all():
            pass
        node = stepper.reached.node
    assert (node.meaning, node.forward.meaning, node.module) == ("div", "sqrt", "1")
    assert node.source.code == "return x.square().sum().sqrt()"


def test_backward_needs_a_loss():
    with pytest.raises(StepperError, match="needs a loss"):
        st.load(nn.Linear(2, 2), torch.ones(2), backward=True)
