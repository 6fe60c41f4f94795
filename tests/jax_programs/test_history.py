"""The losses and norms that lead up to a finding, and `graph.training`, against JAX's own run."""

import json
import runpy
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepper as st
from stepper.importers.jax import calls, screen
from tests.support import stepper

#: Each program defines `init` and `step`. Its fifth batch holds a NaN.
PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, optax
def loss_of(params, x):
    hidden = jnp.tanh(x @ params["a"]) @ params["b"]
    error = jnp.mean((hidden.sum() * params["c"] + params["d"] - 1) ** 2)
    return error + 0.1 * jnp.sum(params["a"] ** 2)
params = dict(a=jnp.eye(2) / 2, b=jnp.full((2, 2), 0.3), c=jnp.ones(1), d=jnp.zeros(1))
{step}
state, expected = optimizer.init(params), []
for number in range(1, 6):
    x = np.full((3, 2), number if number < 5 else np.nan, "f")
    if __name__ != "__main__":
        expected.append((params, *jax.value_and_grad(loss_of)(params, x)))
    params, state, *_ = step(params, state, x)
"""
UPDATE = """
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss
"""
STEP = """
@jax.jit
def step(params, state, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)"""
STEPS = {
    "clipped": "optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))" + STEP,
    "decayed": "optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.01, 0.9))"
    + STEP,
    "skipping": "optimizer = optax.apply_if_finite(optax.adam(0.1), 9)" + STEP,
    "update outside jit": """
optimizer, differentiate = optax.adam(0.1), jax.jit(jax.value_and_grad(loss_of))
def step(params, state, x):
    loss, grads = differentiate(params, x)""",
    "eager": """
optimizer = optax.adam(0.1)
def step(params, state, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)""",
    "scaled": """
optimizer = optax.apply_if_finite(optax.adam(0.1), 9)
@jax.jit
def step(params, state, x):
    scale = 2.0 ** (10 - state.notfinite_count)
    loss, grads = jax.value_and_grad(lambda p: loss_of(p, x) * scale)(params)
    grads = jax.tree.map(lambda g: g / scale, grads)""",
}


def written(tmp_path, text):
    (path := tmp_path / "train.py").write_text(textwrap.dedent(text))
    return path


def history_of(path):
    return json.loads(stepper("check", path, "--json").out)["history"]


@pytest.mark.parametrize("name", STEPS)
def test_the_history_has_the_norms_of_jaxs_own_run(tmp_path, name):
    path = written(tmp_path, PROGRAM.format(step=STEPS[name] + UPDATE))
    weights, losses, gradients = zip(*runpy.run_path(str(path))["expected"][:4], strict=True)
    history = history_of(path)
    # Outside jit, JAX 0.10 does not show which scalar a backward pass starts from.
    losses = [] if name == "eager" and jax.__version_info__ < (0, 11) else [*map(float, losses)]
    assert history["loss"].get("", [])[:4] == pytest.approx(losses, rel=1e-3)
    for quantity, trees in [("weights", weights), ("gradients", gradients)]:
        assert {module: series[:4] for module, series in history[quantity].items()} == {
            f"params.{key}": pytest.approx([np.linalg.norm(t[key]) for t in trees], rel=1e-3)
            for key in "abcd"
        }


DIVERGING = """
    import flax.linen as nn, jax, jax.numpy as jnp, optax
    from flax.training.train_state import TrainState
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="head")(x)
    x = jnp.ones((4, 3))
    params = Net().init(jax.random.key(0), x)["params"]
    state = TrainState.create(apply_fn=Net().apply, params=params, tx=optax.sgd(3.0))
    @jax.jit
    def step(state):
        loss = lambda params: jnp.mean(state.apply_fn({"params": params}, x) ** 2)
        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value
    first = float(optax.tree.norm(params))
    for _ in range(40):
        state, _ = step(state)
"""


def test_a_report_says_what_grew_first_by_its_flax_module(tmp_path):
    path = written(tmp_path, DIVERGING)
    first = runpy.run_path(str(path))["first"]
    assert history_of(path)["weights"]["Net/head"][0] == pytest.approx(first, rel=1e-3)
    assert "grew first" in stepper("check", path).out


def test_trend_at_the_prompt_has_the_calls_that_were_skipped(tmp_path):
    out = stepper(written(tmp_path, DIVERGING), typed="run -t 8\ntrend\nexit\n").out
    assert "Net/head" in out and "grew first" in out


def test_an_nnx_model_is_measured_by_module(tmp_path, nnx):
    path = written(
        tmp_path,
        """
        import jax.numpy as jnp, optax
        from flax import nnx
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(n)) for n in range(2)))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        loss = lambda model, x: jnp.mean(model(x) ** 2)
        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(loss)(model, x))
        if __name__ != "__main__":
            grads = nnx.grad(loss)(model, jnp.ones((3, 2)))
            expected = [float(optax.tree.norm(grads["layers"][n])) for n in range(2)]
        for value in (1.0, jnp.nan):
            step(model, optimizer, jnp.full((3, 2), value))
        """,
    )
    expected = runpy.run_path(str(path))["expected"]
    firsts = [series[0] for series in history_of(path)["gradients"].values()]
    assert firsts == pytest.approx(expected, rel=1e-3)


def loss_of(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"]) ** 2)


def test_training_names_the_weight_and_not_its_moving_average():
    def step(params, target_params, x):
        loss, grads = jax.value_and_grad(lambda p: loss_of(p, x @ target_params["w"]))(params)
        new = {"w": params["w"] - 0.1 * grads["w"]}
        return optax.incremental_update(new, target_params, 0.01), new, loss, grads

    params = {"w": jnp.eye(2)}
    graph = st.load(step, (params, params, jnp.ones((3, 2)))).graph
    (parameter,), (_, new, loss, gradient) = graph.training.parameters, graph.outputs
    assert parameter.value.name == "params.w" and graph.training.losses == [loss]
    assert (parameter.new_value, parameter.gradient) == (new, gradient)


def test_one_of_several_micro_batches_is_not_taken_for_the_gradient():
    def step(params, x):
        first, second = (jax.grad(loss_of)(params, half)["w"] for half in (x[:2], x[2:]))
        return params["w"] - 0.1 * (first + second)

    training = st.load(step, ({"w": jnp.eye(2)}, jnp.ones((4, 2)))).graph.training
    assert len(training.losses) == 2 and not training.parameters


def test_norms_that_change_a_steps_bits_are_sampled_in_runs_of_their_own(tmp_path, monkeypatch):
    def rounding_otherwise(closed, plan, *rest):
        results, vector = screened(closed, plan, *rest)
        return [jnp.nextafter(each, 9) for each in results] if plan else results, vector

    own_runs, screened, make = [], screen.screened, calls.JittedCall._make
    monkeypatch.setattr(screen, "screened", rounding_otherwise)
    monkeypatch.setattr(calls.JittedCall, "_make", lambda call: own_runs.append(1) or make(call))
    text = f"""
        import jax, jax.numpy as jnp, numpy as np
        @jax.jit
        def step(w, x):
            loss, gradient = jax.value_and_grad(lambda w: (w * w * jnp.log(x)).sum())(w)
            return w - 0.01 * gradient, loss
        w = jnp.ones(3)
        for _ in range(100):
            w, loss = step(w, 2.0)
        np.save({str(tmp_path / "w.npy")!r}, w)
        step(w, -1.0)
    """
    (path := tmp_path / "sampled.py").write_text(textwrap.dedent(text))
    plain = runpy.run_path(str(path))["w"]
    history = json.loads(stepper("check", path, "--json").out)["history"]
    assert np.array_equal(np.load(tmp_path / "w.npy"), plain)
    assert len(own_runs) < 20
    assert history["is_sampled"] and history["spans"][-1] == [101, 101]
    assert 64 < len(history["spans"]) < 70
