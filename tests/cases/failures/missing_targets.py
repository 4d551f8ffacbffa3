"""NaN marks a missing target. The loss drops it after the square, so 0 * NaN flows back.

Source: https://github.com/keras-team/keras/issues/1628 (also #9549)
Culprit: function `known_error`, the gradient of Square. Pass: backward. The NaN is meant.
Symptom: finite loss, all 40 steps skipped, scale falls to 3e-8.
Fix: replace the missing targets before the subtraction. The batches are the same.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import Case, mlp, regression, scaled, seeded


def build(fixed):
    def known_error(y, prediction):
        is_known = ~tf.math.is_nan(y)
        y = tf.where(is_known, y, 0.0) if fixed else y
        return tf.reduce_mean(
            tf.where(is_known, tf.square(tf.cast(prediction, tf.float32) - y), 0.0)
        )

    with seeded() as rng:
        model = mlp()
    batches = regression(rng)
    for _, y in batches:
        y[::4] = np.nan
    return Case(
        model,
        known_error,
        scaled(keras.optimizers.Adam(0.03)),
        batches,
        fixed,
        "known_error",
        "backward",
    )
