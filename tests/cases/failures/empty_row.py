"""A sequence that is all padding has every score masked to -inf, and its softmax is NaN.

Source: https://github.com/pytorch/pytorch/issues/41508
Culprit: layer `attend`, op Softmax, in batch 20 only. Pass: forward.
Symptom: NaN loss in the 4 batches that hold such a row; those steps are skipped.
Fix: mask with a large finite number.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, scaled, seeded


class Attend(keras.layers.Layer):
    def __init__(self, fill, **kwargs):
        super().__init__(**kwargs)
        self.fill, self.score = fill, keras.layers.Dense(1, use_bias=False, name="score")

    def build(self, shape):
        self.score.build(shape)

    def call(self, x):
        is_token = tf.reduce_any(x != 0, -1, keepdims=True)
        scores = tf.where(is_token, self.score(x), tf.constant(self.fill, x.dtype))
        return tf.reduce_sum(tf.nn.softmax(scores, axis=1) * x, 1)


def build(fixed, fill=-np.inf):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((6, 8)),
                Attend(-1e4 if fixed else fill, name="attend"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = []
    for i in range(STEPS):
        x = rng.normal(size=(32, 6, 8)).astype("float32")
        x[:, 4:] = 0
        if i >= 20 and i % 5 == 0:
            x[3] = 0
        batches.append((x, x[:, :4, :1].mean(1)))
    return Case(
        model,
        mse,
        scaled(keras.optimizers.Adam(0.05), initial_scale=1024.0),
        batches,
        fixed,
        "attend",
        "forward",
    )
