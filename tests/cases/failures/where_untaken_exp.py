"""exp(x) overflows for x > 11.09 in the branch tf.where discards; its gradient is 0 * inf.

Source: https://github.com/tensorflow/tensorflow/issues/2540 (a float32 report; also #38349)
Culprit: layer `handmade_elu`, op Exp. Pass: backward (every layer's output is finite).
Symptom: finite loss, all 40 steps skipped, scale falls to 3e-8.
Fix: exp(minimum(x, 0)).
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, regression, scaled, seeded


class HandmadeElu(keras.layers.Layer):
    def __init__(self, guard, **kwargs):
        super().__init__(**kwargs)
        self.guard = guard

    def call(self, x):
        return tf.where(x > 0, x, tf.exp(tf.minimum(x, 0) if self.guard else x) - 1)


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, name="hidden"),
                HandmadeElu(fixed, name="handmade_elu"),
                keras.layers.Dense(1, kernel_initializer="zeros", name="head"),
            ]
        )
    batches = [(x * 8, y) for x, y in regression(rng)]
    return Case(
        model, mse, scaled(keras.optimizers.Adam(0.005)), batches, fixed, "handmade_elu", "backward"
    )
