"""A smooth kernel matrix is singular to float32's precision, and 1e-7 on its diagonal does not mend
that.

Source: https://github.com/google/edward2/issues/400
Culprit: layer `process`, op Cholesky. Pass: forward. All in float32.
Symptom: an exception in the report. Today's TensorFlow fills the factor with NaN, so the loss is
  NaN.
Fix: a larger jitter on the diagonal.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, regression, seeded


class Process(keras.layers.Layer):
    """The first feature, plus a draw from a Gaussian process over all the features."""

    def __init__(self, jitter, **kwargs):
        super().__init__(**kwargs)
        self.jitter, self.seeds = jitter, keras.random.SeedGenerator(0)

    def call(self, x):
        n = tf.shape(x)[0]
        kernel = tf.exp(-0.5 * tf.reduce_sum(tf.square(x[:, None] - x[None]), -1))
        factor = tf.linalg.cholesky(kernel + self.jitter * tf.eye(n))
        return x[:, :1] + 0.1 * tf.matmul(factor, keras.random.normal((n, 1), seed=self.seeds))


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(2, name="features"),
                Process(1e-3 if fixed else 1e-7, name="process"),
            ]
        )
    return Case(
        model, mse, keras.optimizers.Adam(0.03), regression(rng), fixed, "process", "forward"
    )
