"""Small compiled models, and a batch for them."""

import keras
import numpy as np

from tests.cases.case import seeded

X = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
Y = X[:, :1]


def compiled(layers, loss="mse", policy="float32", shape=(8,), dtype="float32", optimizer="adam"):
    """`layers` is called under the policy."""
    with seeded(policy):
        model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers()], name="net")
        model.compile(optimizer, loss)
    return model


def head(units=1, activation=None, **options):
    return lambda: [keras.layers.Dense(units, activation, name="head", **options)]
