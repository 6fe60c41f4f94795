"""`graph.training` of a recorded step, held against the tensors of the step itself."""

import numpy as np
import pytest

import stepper as st

torch = pytest.importorskip("torch")


def test_a_step_names_its_loss_gradients_and_updates():
    model, batch = torch.nn.Linear(3, 1), torch.randn(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step(batch)
    weight, state = model.weight, optimizer.state[model.weight]
    before = [each.detach().clone() for each in (weight, weight.grad, state["exp_avg"])]
    loss = model(batch).square().mean().item()
    call = st.record(step, (batch,))

    training = call.graph.training
    found, _ = training.parameters
    assert [each.value.name for each in training.parameters] == ["weight", "bias"]
    assert (found.optimizer, found.settings["lr"]) == ("Adam", 0.25)
    average = found.state["exp_avg"]
    tensors = [found.value, found.old_gradient, average.value]
    tensors += [found.new_value, found.gradient, average.new_value]
    expected = [*before, weight.detach(), weight.grad, state["exp_avg"]]
    for got, want in zip(call.run(tensors), expected, strict=True):
        np.testing.assert_array_equal(got, want)
    assert call.run(training.losses) == [loss]
    assert training.phase[training.losses[0].node] == "forward"
    assert training.phase[found.new_value.node] == "update"


def test_a_model_opened_with_backward_names_the_gradient_of_an_input_too():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, x):
            return (self.factor * x).sum()

    session = st.load(Scaled(), torch.tensor([2.0], requires_grad=True), backward=True)
    gradients = {each.value.name: each.gradient for each in session.graph.training.parameters}
    assert session.run(gradients) == {"factor": 2.0, "x": [3.0]}


def test_inference_has_none():
    assert st.record(torch.nn.Linear(3, 1), torch.ones(3)).graph.training is None
