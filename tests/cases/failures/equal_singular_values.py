"""A rotation is taken from the SVD of a matrix that starts as the identity, whose singular values
are all equal.

Source: https://github.com/tensorflow/tensorflow/issues/17476 (NaN there; today's TensorFlow guards
  the division and gives 0)
Culprit: layer `rotate`, the gradient of op Svd. Pass: backward. All in float32.
Symptom: nothing is non-finite. The matrix never moves and the loss stays near 0.5 (fixed: 1e-9).
Fix: start from a matrix whose singular values differ.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded


class Rotate(keras.layers.Layer):
    def __init__(self, diagonal, **kwargs):
        super().__init__(**kwargs)
        self.matrix = self.add_weight(
            shape=(3, 3), initializer=keras.initializers.Constant(np.diag(diagonal)), name="matrix"
        )

    def call(self, points):
        _, u, v = tf.linalg.svd(tf.convert_to_tensor(self.matrix))
        return tf.matmul(points, tf.matmul(u, v, transpose_b=True))


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((3,)),
                Rotate([1.2, 1.0, 0.8] if fixed else [1.0, 1.0, 1.0], name="rotate"),
            ]
        )
    turn = np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]], "float32")
    xs = [rng.normal(size=(64, 3)).astype("float32") for _ in range(STEPS)]
    return Case(
        model,
        mse,
        keras.optimizers.SGD(0.5),
        [(x, x @ turn) for x in xs],
        fixed,
        "rotate",
        "backward",
    )
