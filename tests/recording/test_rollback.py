"""What a program's clean-up sees after a finding."""

import numpy as np
import pytest

from tests.support import stepper

torch = pytest.importorskip("torch")

TRAINING = """
import copy, sys
class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))
    def forward(self, x):
        self.level = 0.9 * self.level + x.detach().mean()
        return x
class ByAssignment(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - 0.1 * weight.grad
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Smoothed())
average = copy.deepcopy(net)
BEFORE
optimizer = OPTIMIZER(net.parameters())
if RESUMES:
    net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()})
    state = {"step": torch.tensor(7.0), "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {1: state}})
def save(path):
    torch.save([net.state_dict(), average.state_dict(), optimizer.state_dict()["state"]], path)
try:
    for step in range(4):
        with torch.no_grad():
            nn.Tanh()(torch.ones(1))
            for mean, weight in zip(average.parameters(), net.parameters()):
                mean.lerp_(weight, 0.5)
        if step == BAD and sys.argv[1:]:
            save("expected.pt")
            break
        optimizer.zero_grad()
        net(torch.randn(8, 4) / (step != BAD)).square().mean().backward()
        optimizer.step()
finally:
    save("last.pt")
"""


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize(
    ("optimizer", "resumes", "before"),
    [
        ("torch.optim.Adam", False, ""),
        ("torch.optim.Adam", True, ""),
        ("torch.optim.Adam", True, "net(torch.randn(2, 4))"),
        ("torch.optim.RMSprop", False, "kept_nan = torch.zeros(1) / 0"),
        ("ByAssignment", False, ""),
    ],
)
def test_the_state_is_that_from_before_the_faulty_step(
    script, monkeypatch, optimizer, resumes, before, bad
):
    program = script(TRAINING, OPTIMIZER=optimizer, RESUMES=resumes, BEFORE=before, BAD=bad)
    monkeypatch.setattr("sys.argv", ["train.py", "stop before it"])
    program.plain_output()
    assert stepper("check", program.path).status == 1
    torch.testing.assert_close(torch.load("last.pt"), torch.load("expected.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("log", ["Log()", "torch.log"])
@pytest.mark.parametrize("place", ["row", "torch.tensor([row])"])
def test_results_in_a_mapped_file_stay(script, log, place):
    text = """
        import numpy
        class Log(nn.Module):
            def forward(self, x):
                return x.log()
        file = numpy.lib.format.open_memmap("out.npy", "w+", "float32", (4,))
        out, log = torch.from_numpy(file), LOG
        for row, x in enumerate([2.0, 3.0, 4.0, -1.0]):
            out[PLACE] = log(torch.tensor(x))
            file.flush()
        """
    assert stepper("check", script(text, LOG=log, PLACE=place).path).status == 1
    np.testing.assert_allclose(np.load("out.npy")[:3], np.log([2, 3, 4]), rtol=1e-6)


def test_a_write_between_steps_is_undone_only_where_it_left_a_nan(script):
    text = """
        net, totals = nn.Linear(2, 2).eval(), torch.zeros(2)
        try:
            with torch.no_grad():
                for step in range(4):
                    net(torch.ones(2))
                    totals += torch.tensor([1.0, -1.0 if step == 2 else 1.0]).sqrt()
        finally:
            print("totals", totals.tolist())
        """
    done = stepper("check", script(text).path)
    assert (done.status, "totals [3.0, 2.0]" in done.out) == (1, True), done


def test_what_the_faulty_step_has_stored_stays_and_what_it_has_counted_does_not(script):
    text = """
        net, losses, count = nn.Linear(1, 1), torch.zeros(4), torch.zeros(())
        optimizer = torch.optim.SGD(net.parameters())
        try:
            for batch in range(4):
                net(torch.ones(1) / (batch != 3)).sum().backward()
                losses[batch] = batch + 1
                count += 1
                if batch % 2:
                    optimizer.step()
        finally:
            print("kept", losses.tolist(), int(count))
        """
    done = stepper("check", script(text).path)
    assert (done.status, "kept [1.0, 2.0, 3.0, 4.0] 2" in done.out) == (1, True), done
