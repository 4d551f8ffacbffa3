"""A -1e9 attention mask is -inf in float16, and 0 * -inf is NaN at every KEPT position.

Source: https://github.com/huggingface/transformers/issues/17215
Culprit: layer `attention_pool`, op Mul. Pass: forward.
Symptom: NaN loss from step 0 (healthy under XLA).
Fix: mask with -1e4.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, regression, scaled, seeded


class AttentionPool(keras.layers.Layer):
    def __init__(self, fill, **kwargs):
        super().__init__(**kwargs)
        self.fill = fill

    def build(self, shape):
        self.query = self.add_weight(shape=(shape[-1], 1), name="query")

    def call(self, tokens):
        padding = tf.cast(tf.reduce_all(tokens == 0, -1, keepdims=True), tokens.dtype)
        scores = tf.matmul(tokens, self.query) + padding * self.fill
        return tf.reduce_sum(tf.nn.softmax(scores, axis=1) * tokens, axis=1)


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((6, 8)),
                keras.layers.Dense(8, use_bias=False, name="project"),
                AttentionPool(-1e4 if fixed else -1e9, name="attention_pool"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = []
    for x, y in regression(rng):
        tokens = x[:, None] + 0.1 * rng.normal(size=(len(x), 6, 8)).astype("float32")
        tokens[:, 4:] = 0
        batches.append((tokens, y))
    return Case(
        model, mse, scaled(keras.optimizers.Adam(0.03)), batches, fixed, "attention_pool", "forward"
    )
