"""Predicts counts with a Poisson loss, and nothing keeps the predictions positive."""

import keras
import numpy as np

rows = np.linspace(1, -1, 64, dtype="float32").reshape(32, 2)
counts = np.ones((32, 1), "float32")

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("adam", "poisson")
model.fit(rows, counts, batch_size=4, shuffle=False, verbose=0)
