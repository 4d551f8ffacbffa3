"""The gradients need a loss scale under 1, and the scaler will not go there.

Source: https://github.com/keras-team/tf-keras/issues/644
Keras 2 has the floor; here the step imposes it.
Culprit: the training step, whose loss is a sum over a large output. Pass: backward.
Symptom: finite loss, all 80 steps skipped, scale stuck at 1 (fixed: it settles at 0.03).
Fix: let the scale fall below 1, as the report asks and Keras 3 does.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mlp, regression, scaled, seeded, standard_step


def total_error(y, prediction):
    return 50000 * tf.reduce_sum(tf.square(tf.cast(prediction, tf.float32) - y))


def step(case, x, y):
    loss = standard_step(case, x, y)
    if not case.fixed:
        case.optimizer.dynamic_scale.assign(tf.maximum(case.optimizer.dynamic_scale, 1.0))
    return loss


def build(fixed):
    with seeded() as rng:
        model = mlp()
    return Case(
        model,
        total_error,
        scaled(keras.optimizers.Adam(0.03)),
        regression(rng, steps=80),
        fixed,
        "step",
        "backward",
        step,
    )
