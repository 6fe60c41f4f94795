"""`stepper diff` on training scripts that are traced, and whose updates no output shows."""

import json
import subprocess
import sys

import pytest

OPTAX = """
import jax, jax.numpy as jnp, numpy as np, optax
random = np.random.default_rng(0)
params = {"one": random.normal(size=(4, 8)).astype("f"), "two": np.ones((8, 1), "f")}
optimizer = optax.adamw(1e-3, weight_decay=0.01)
def loss_of(params, x):
    x = x @ params["one"]
    return jnp.mean((jnp.tanh(x) @ params["two"] - 1) ** 2)
@jax.jit
def step(params, state, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss
state = optimizer.init(params)
for _ in range(3):
    params, state, loss = step(params, state, random.normal(size=(16, 4)).astype("f"))
"""


@pytest.fixture
def diff_with(tmp_path):
    pytest.importorskip("optax")

    def run(old, new):
        (tmp_path / "a.py").write_text(OPTAX)
        (tmp_path / "b.py").write_text(OPTAX.replace(old, new))
        command = [sys.executable, "-m", "stepper", "diff", "a.py", "b.py", "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout)

    return run


def test_a_weight_decay_that_moves_a_weight_by_a_hundred_thousandth_is_found(diff_with):
    status, report = diff_with("weight_decay=0.01", "weight_decay=0.02")
    assert (status, report["run"]) == (1, 1)
    assert "0.02, not 0.01" in report["cause"] and "optimizer.update" in report["source"]


def test_steps_that_only_round_differently_agree(diff_with):
    status, report = diff_with("jnp.tanh(x)", "(2 * jax.nn.sigmoid(2 * x) - 1)")
    assert (status, report["agreeing_calls"], report["rounds_since"]) == (0, 3, 1)
