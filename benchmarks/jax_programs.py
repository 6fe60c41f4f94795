"""What `stepper check` costs a healthy JAX program."""

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks.measuring import Row, medians, ratio, timing
from stepper.engine.host import HostOptions
from stepper.importers.jax.host import HOST


class Gpt(nn.Module):
    width: int = 256

    @nn.compact
    def __call__(self, ids):
        x, mask = nn.Embed(256, self.width)(ids), nn.make_causal_mask(ids)
        for _ in range(3):
            attention = nn.SelfAttention(4, dropout_rate=0.1, deterministic=False)
            x += attention(nn.LayerNorm()(x), mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (32, 64, 64):
            x = nn.max_pool(nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x))), (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


class Training:
    """AdamW with clipping. Each has a jitted step of its own."""

    def __init__(self, model, x, labels):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        params = jax.jit(model.init)(key := jax.random.key(0), x)

        def step(params, opt_state, x, labels, key):
            def loss(params):
                logits = model.apply(params, x, rngs={"dropout": key})
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

            updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        self.state, self._batch = (params, optimizer.init(params)), (x, labels, key)
        self._step = jax.jit(step, donate_argnums=(0, 1))

    def __call__(self):
        self.state = jax.block_until_ready(self._step(*self.state, *self._batch))


def unwatched_if_clean(pending):
    """All that `stepper check` does with a healthy call, but count it."""
    assert pending.looks_clean()
    return pending.unwatched()


def rows():
    draw = np.random.default_rng(0)
    ids, images = draw.integers(256, size=(8, 128)), draw.random((96, 32, 32, 3), "float32")
    for name, model, x, labels in [
        ("GPT", Gpt(), ids, ids),
        ("convolutional net", ConvNet(), images, draw.integers(10, size=96)),
    ]:
        plain = Training(model, x, labels)
        with HOST.watching(unwatched_if_clean, HostOptions()):
            watched = Training(model, x, labels)
            for _ in range(8):
                watched(), plain()
            times = medians(timing(watched), timing(plain), rounds=21)
        yield ratio(f"A JAX training step under `check`: {name}", times[0], "plain", times[1], 1.5)
        pairs = [*zip(*map(jax.tree.leaves, (watched.state, plain.state)), strict=True)]
        same = sum(np.array_equal(*pair) for pair in pairs)
        yield Row(
            "Its weights and optimizer state after 30 steps",
            f"{same} arrays equal",
            f"plain: {len(pairs)} arrays",
            "",
            "the same bits",
            same == len(pairs),
        )
