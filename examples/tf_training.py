"""Learns to tell pairs apart by their distance. In the third batch, one pair is the same twice."""

import numpy as np
import tensorflow as tf

random = np.random.default_rng(0)
weights = tf.Variable(random.normal(size=(5, 3)).astype("float32"), name="weights")
pairs = random.random((2, 16, 5), "float32")
pairs[1, 9] = pairs[0, 9]
batches = iter(tf.data.Dataset.from_tensor_slices((pairs[0], pairs[1])).batch(4))


def embed(x):
    return tf.tanh(x @ weights)


@tf.function
def train(batches):
    left, right = next(batches)
    with tf.GradientTape() as tape:
        gap = embed(left) - embed(right)
        distance = tf.sqrt(tf.reduce_sum(gap * gap, axis=1))
        loss = tf.reduce_mean((distance - 1) ** 2)
    weights.assign_sub(0.1 * tape.gradient(loss, weights))
    return loss


for step in range(1, 5):
    print(f"step {step}: {train(batches):.3f}")
