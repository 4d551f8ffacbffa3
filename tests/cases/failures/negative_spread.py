"""A Normal's scale comes straight from a Dense layer, and training takes it below zero.

Source: https://github.com/tensorflow/probability/issues/721
The density is written out, as TFP computes it.
Culprit: function `likelihood_loss`, op Log of a negative number. Pass: forward. All in float32.
Symptom: NaN loss in 4 of 40 steps from step 12, with finite gradients; the fit is poor.
Fix: softplus on the scale.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, regression, seeded


def build(fixed):
    def likelihood_loss(y, output):
        mean, scale = tf.split(output, 2, -1)
        scale = 1e-3 + tf.nn.softplus(scale) if fixed else scale
        return tf.reduce_mean(0.5 * tf.square((y - mean) / scale) + tf.math.log(scale))

    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(
                    2, kernel_initializer="zeros", bias_initializer="ones", name="head"
                ),
            ]
        )
    return Case(
        model,
        likelihood_loss,
        keras.optimizers.Adam(0.05),
        regression(rng),
        fixed,
        "likelihood_loss",
        "forward",
    )
