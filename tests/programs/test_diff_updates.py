"""`stepper diff` on training scripts that are traced, and whose updates no output shows."""

import json
import subprocess
import sys
from importlib.util import find_spec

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
KERAS = """
import os
os.environ["KERAS_BACKEND"] = "tensorflow"
import keras, numpy as np
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(48, 4)).astype("f")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(1e-3), "mse")
for batch in np.split(x, 3):
    model.train_on_batch(batch, batch[:, :1])
"""


@pytest.fixture
def diff_with(tmp_path):
    def run(old, new, text=OPTAX, needs="optax"):
        if find_spec(needs) is None:
            pytest.skip(f"{needs} is not installed")
        (tmp_path / "a.py").write_text(text)
        (tmp_path / "b.py").write_text(text.replace(old, new))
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


def test_so_do_steps_that_update_tensorflows_variables_in_place(diff_with):
    tanh = "lambda x: 2 * keras.ops.sigmoid(2 * x) - 1"
    status, report = diff_with('"tanh"', tanh, KERAS, needs="tensorflow")
    assert (status, report["agreeing_calls"], report["rounds_since"]) == (0, 3, 1)
