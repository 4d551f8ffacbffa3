"""The distance of an identical pair is sqrt(0): finite forward, infinite derivative.

Source: https://github.com/keras-team/keras/issues/9097 (a float32 report; the loss scaler hides it)
Culprit: layer `pair_distance`, op SqrtGrad. Pass: backward. `encoder` is called twice.
Symptom: finite loss, 37 of 40 steps skipped, weights never move, scale falls to 2e-7.
Fix: add 1e-3 under the root.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, scaled, seeded


class PairDistance(keras.layers.Layer):
    def __init__(self, floor, **kwargs):
        super().__init__(**kwargs)
        self.floor = floor

    def call(self, pair):
        return tf.sqrt(tf.reduce_sum(tf.square(pair[0] - pair[1]), -1, keepdims=True) + self.floor)


def build(fixed):
    with seeded() as rng:
        pair = keras.Input((2, 8))
        encoder = keras.layers.Dense(8, use_bias=False, name="encoder")
        distance = PairDistance(1e-3 if fixed else 0.0, name="pair_distance")
        model = keras.Model(pair, distance([encoder(pair[:, 0]), encoder(pair[:, 1])]))
    batches = []
    for _ in range(STEPS):
        x = rng.normal(size=(64, 2, 8)).astype("float32")
        y = np.linalg.norm(x[:, 0, :2] - x[:, 1, :2], axis=-1, keepdims=True)
        x[0, 1] = x[
            0, 0
        ]  # A duplicate whose label stays non-zero: CPU SqrtGrad gives 0 for dy == 0.
        batches.append((x, y))
    return Case(
        model, mse, scaled(keras.optimizers.Adam(0.03)), batches, fixed, "pair_distance", "backward"
    )
