"""A step is left unrecorded only if torch's own run of it stays finite."""

import random

import pytest

torch = pytest.importorskip("torch")

from stepper.importers.torch.monitor.outcome import update_bounds  # noqa: E402
from stepper.importers.torch.screen import Norms  # noqa: E402


def is_called_safe(optimizer):
    with torch.no_grad():
        bounds = update_bounds(
            optimizer, Norms({id(w): w for w in optimizer.param_groups[0]["params"]})
        )
    return bounds is not None and bounds.hold


def optimizer_at_the_edge(draw):
    """An optimizer whose numbers lie at, or far past, the bounds of a safe step."""

    def tensor(*sizes):
        return torch.tensor([draw.choice(sizes) * draw.choice([1, -1])])

    weight = torch.nn.Parameter(tensor(0.0, 1.0, 9e8, 9e8, 3e38))
    weight.grad = tensor(0.0, 1e-30, 1.0, 9e8, 9e8, 1e30)
    settings = {"lr": draw.choice([0, 1, 1e3, 1e30]), "weight_decay": draw.choice([0, 1e3])}
    if draw.random() < 0.3:
        optimizer = torch.optim.SGD([weight], momentum=1e3, nesterov=True, **settings)
        optimizer.state[weight] = {"momentum_buffer": tensor(0.0, 9e8, 1e37)}
        return optimizer, weight
    betas = (draw.choice([0.0, 1 - 1e-6]), draw.choice([0.0, 1 - 1e-6]))
    kind = draw.choice([torch.optim.Adam, torch.optim.AdamW])
    optimizer = kind([weight], betas=betas, eps=draw.choice([0, 1e-16, 1e-8]), **settings)
    optimizer.state[weight] = {
        "step": torch.tensor(draw.choice([0.0, 1e6])),
        "exp_avg": tensor(0.0, 9e8, 9e8, 1e30),
        "exp_avg_sq": torch.tensor([draw.choice([0.0, 0.0, 9e8, -1.0])]),
    }
    return optimizer, weight


def test_a_step_that_is_called_safe_stays_finite():
    draw, safe, spoiled = random.Random(0), 0, 0
    for _ in range(1500):
        optimizer, weight = optimizer_at_the_edge(draw)
        is_safe = is_called_safe(optimizer)
        optimizer.step()
        is_finite = all(t.isfinite().all() for t in (weight, *optimizer.state[weight].values()))
        assert is_finite or not is_safe, optimizer
        safe, spoiled = safe + is_safe, spoiled + (not is_finite)
    assert min(safe, spoiled) > 200


def test_state_of_another_shape_is_not_called_safe():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    optimizer.state[weight] = {"momentum_buffer": torch.ones(2)}
    assert not is_called_safe(optimizer)
    with pytest.raises(RuntimeError):
        optimizer.step()
