"""Queries times keys pass 65504 before the division by sqrt(width) that would have brought them
back.

Source: https://github.com/ultralytics/ultralytics/pull/24990
Culprit: layer `attention`, the matrix product of queries and keys. Pass: forward.
Symptom: NaN loss in most batches; those steps are skipped and the loss scale collapses.
Fix: scale the queries before the product.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, scaled, seeded


class Attention(keras.layers.Layer):
    def __init__(self, scale_first, **kwargs):
        super().__init__(**kwargs)
        self.scale_first = scale_first
        self.query, self.key = (
            keras.layers.Dense(64, use_bias=False, name=n) for n in ("query", "key")
        )

    def build(self, shape):
        self.query.build(shape)
        self.key.build(shape)

    def call(self, x):
        q, k = self.query(x), self.key(x)
        if self.scale_first:
            scores = tf.matmul(q * 0.125, k, transpose_b=True)
        else:
            scores = tf.matmul(q, k, transpose_b=True) * 0.125
        return x + tf.matmul(tf.nn.softmax(scores), x)


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((6, 64)),
                Attention(fixed, name="attention"),
                keras.layers.LayerNormalization(name="norm"),
                keras.layers.GlobalAveragePooling1D(name="pool"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = []
    for _ in range(STEPS):
        topic = rng.normal(size=(32, 1, 64))
        x = 55 * topic + 15 * rng.normal(size=(32, 6, 64))  # the size of a deep residual stream
        batches.append((x.astype("float32"), topic[:, 0, :1].astype("float32")))
    return Case(
        model,
        mse,
        scaled(keras.optimizers.Adam(0.02), initial_scale=256.0),
        batches,
        fixed,
        "attention",
        "forward",
    )
