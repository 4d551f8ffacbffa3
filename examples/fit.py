"""Keras's fit: add a Callback. This one also records every layer's output and its gradient."""

import keras
import numpy as np

import probe

keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
model.compile("adam", "mse")

x = np.random.default_rng(0).standard_normal((1600, 8), np.float32)
callback = probe.Callback(logdir="runs/fit", activations=True)
model.fit(x, x.mean(axis=1, keepdims=True), callbacks=[callback], verbose=0)
print(probe.load("runs/fit"))
