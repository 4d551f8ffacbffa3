"""A long run is resumed with its int32 count of samples just short of 2^31. The count wraps, and
the variance turns negative.

Source: https://github.com/Unity-Technologies/ml-agents/issues/4605 (fixed in #4607)
Culprit: layer `observe`, the int32 AddV2 on `seen`. The NaN first shows at the Sqrt. Pass: forward.
Symptom: healthy until step 15, then the loss and the weights are NaN.
Fix: count in int64.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, regression, seeded

RESUMED_AT = 2**31 - 1000


class Observe(keras.layers.Layer):
    def __init__(self, count_dtype, **kwargs):
        super().__init__(**kwargs)
        start = keras.initializers.Constant
        self.seen = self.add_weight(
            shape=(), dtype=count_dtype, initializer=start(RESUMED_AT), trainable=False, name="seen"
        )
        self.variance_sum = self.add_weight(
            shape=(8,), initializer=start(9.0 * RESUMED_AT), trainable=False, name="variance_sum"
        )

    def call(self, x):
        seen = self.seen + tf.cast(tf.shape(x)[0], self.seen.dtype)
        self.seen.assign(seen)
        return x / tf.sqrt(self.variance_sum / tf.cast(seen, tf.float32))


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                Observe("int64" if fixed else "int32", name="observe"),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    return Case(
        model,
        mse,
        keras.optimizers.Adam(0.03),
        [(3 * x, y) for x, y in regression(rng)],
        fixed,
        "observe",
        "forward",
    )
