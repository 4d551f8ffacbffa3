"""A flow takes log|det W| through the determinant, a product of 48 factors that shrinks out of
float32's range.

Source: https://github.com/pytorch/pytorch/issues/18450 (the same form in a flow:
  chaiyujin/glow-pytorch#7)
Culprit: layer `mix`, op MatrixDeterminant. The inf first shows at the Log after it. Pass: forward.
  All in float32.
Symptom: the loss falls smoothly, is inf at step 24 and NaN afterwards (fixed: settles at 2.8, the
  optimum).
Fix: take the log determinant directly.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, regression, seeded

WIDTH = 48


class Mix(keras.layers.Layer):
    """An invertible linear map. Returns each row's negative log likelihood per feature."""

    def __init__(self, direct, **kwargs):
        super().__init__(**kwargs)
        self.direct = direct
        self.kernel = self.add_weight(shape=(WIDTH, WIDTH), initializer="orthogonal", name="kernel")

    def call(self, x):
        kernel = tf.convert_to_tensor(self.kernel)
        if self.direct:
            log_det = 0.5 * tf.linalg.logdet(tf.matmul(kernel, kernel, transpose_a=True))
        else:
            log_det = tf.math.log(tf.abs(tf.linalg.det(kernel)))
        return (
            0.5 * tf.reduce_mean(tf.square(tf.matmul(x, kernel)), -1, keepdims=True)
            - log_det / WIDTH
        )


def mean_loss(_, nll):
    return tf.reduce_mean(nll)


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential([keras.Input((WIDTH,)), Mix(fixed, name="mix")])
    batches = [(10 * x, 0 * y) for x, y in regression(rng, n=128, width=WIDTH, steps=60)]
    return Case(model, mean_loss, keras.optimizers.SGD(0.04), batches, fixed, "mix", "forward")
