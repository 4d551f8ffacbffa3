"""An angular loss clips the cosine to [-1, 1], but the slope of acos is infinite at exactly 1.

Source: https://github.com/pytorch/pytorch/issues/8069
Culprit: `angle_loss`, the gradient of op Acos. Pass: backward. All in float32.
Symptom: the loss falls, until one prediction is right to float32's precision; then every weight is
  NaN.
Fix: clip a little inside the interval.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import STEPS, Case, seeded


def build(fixed):
    edge = 1 - 1e-6 if fixed else 1.0

    def angle_loss(y, prediction):
        cosine = tf.reduce_sum(y * tf.math.l2_normalize(prediction, -1), -1)
        return tf.reduce_mean(tf.acos(tf.clip_by_value(cosine, -edge, edge)))

    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(2, name="head"),
            ]
        )
    w, batches = rng.normal(size=(8, 2)), []
    for _ in range(STEPS):
        x = rng.normal(size=(64, 8)).astype("float32")
        y = x @ w
        batches.append((x, (y / np.linalg.norm(y, axis=1, keepdims=True)).astype("float32")))
    return Case(
        model, angle_loss, keras.optimizers.Adam(0.03), batches, fixed, "angle_loss", "backward"
    )
