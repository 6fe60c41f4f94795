"""Learns embeddings in which similar points lie close. In the third batch, one pair is the same."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Twins(nn.Module):
    @nn.compact
    def __call__(self, left, right):
        embed = nn.Dense(4)
        return jnp.linalg.norm(embed(left) - embed(right), axis=-1)


@jax.jit
def train_step(params, opt_state, left, right):
    loss, grads = jax.value_and_grad(lambda p: model.apply(p, left, right).mean())(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


lefts, rights = np.random.default_rng(0).random((2, 5, 8, 3), "float32")
rights[2, 6] = lefts[2, 6]
model, optimizer = Twins(), optax.adam(0.01)
params = model.init(jax.random.key(0), lefts[0], rights[0])
opt_state = optimizer.init(params)
for step, batch in enumerate(zip(lefts, rights, strict=True), 1):
    params, opt_state, loss = train_step(params, opt_state, *batch)
    print(f"step {step}: loss {loss:.2f}")
