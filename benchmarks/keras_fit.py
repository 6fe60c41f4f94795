"""What `stepper check` costs a healthy Keras `fit`, by default with TensorFlow beneath."""

import os
import time
from functools import partial

import numpy as np

from benchmarks.measuring import medians, ratio
from benchmarks.scripts import checked

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import keras
from keras import layers

BACK_END = keras.backend.backend()
# The first calls of a function under `check` are made twice.
WARM_UP, STEPS = (66, 32) if BACK_END == "jax" else (4, 6)


def transformer():
    """With dropout, and a causal mask."""
    ids = keras.Input((64,), dtype="int32")
    x = layers.Embedding(1024, 256)(ids)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 64, dropout=0.1)(normed, normed, use_causal_mask=True)
        wide = layers.Dense(1024, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dropout(0.1)(layers.Dense(256)(wide))
    tokens = np.random.randint(1024, size=(8, 64))
    return keras.Model(ids, layers.Dense(1024)(x)), tokens, tokens


def convolutional():
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for width in (32, 64, 128):
        for strides in (1, 2):
            model.add(layers.Conv2D(width, 3, strides, "same"))
            model.add(layers.BatchNormalization())
            model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10))
    return model, np.random.rand(64, 32, 32, 3), np.random.randint(10, size=64)


def recurrent():
    model = keras.Sequential([keras.Input((64, 32)), layers.LSTM(256), layers.Dense(10)])
    return model, np.random.rand(64, 64, 32), np.random.randint(10, size=64)


def training(make, **options):
    """A function that fits a model, and returns the seconds that one step took."""
    model, x, y = make()
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    per_call = model.steps_per_execution
    data = [np.concatenate([each] * (WARM_UP + STEPS) * per_call) for each in (x, y)]

    def train():
        # Only TensorFlow's host sees a function that was made before it began to watch.
        model.make_train_function(force=BACK_END != "tensorflow")
        ends = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        model.fit(*data, batch_size=len(x), verbose=0, callbacks=[clock])
        return (ends[-1] - ends[WARM_UP - 1]) / STEPS / per_call

    return train


def rows():
    cases = [
        ("a transformer", transformer, {}),
        ("a convolutional network", convolutional, {}),
        ("an LSTM", recurrent, {}),
    ]
    if BACK_END == "tensorflow":
        cases += [
            ("a transformer, 2 steps a call", transformer, {"steps_per_execution": 2}),
            ("a transformer with `jit_compile`", transformer, {"jit_compile": True}),
        ]
    for name, make, options in cases:
        train = training(make, **options)
        # JAX compiles again in each round.
        rounds = 2 if BACK_END == "jax" else 5
        plain, watched = medians(train, partial(checked, train), rounds=rounds)
        measure = f"A Keras step of {name} under `check`, on {BACK_END}"
        yield ratio(measure, watched, "a plain step", plain, 1.5)
