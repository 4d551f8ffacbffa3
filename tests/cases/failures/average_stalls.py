"""A moving average of the weights is kept in bfloat16, where a thousandth of a difference is lost.

Source: https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417
Culprit: the `shadow` variables. Pass: update. Training itself is healthy.
Symptom: after 40 steps 88% and 94% of the two averaged kernels have never moved.
Fix: keep the average in float32.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mlp, mse, regression, seeded, standard_step


def step(case, x, y):
    loss = standard_step(case, x, y)
    for shadow, weight in zip(case.shadows, case.model.trainable_variables, strict=True):
        shadow.assign_add(0.001 * (tf.cast(weight, shadow.dtype) - shadow))
    return loss


def build(fixed):
    with seeded("mixed_bfloat16") as rng:
        model = mlp()
    case = Case(
        model, mse, keras.optimizers.Adam(0.03), regression(rng), fixed, "shadow", "update", step
    )
    dtype = tf.float32 if fixed else tf.bfloat16
    case.shadows = [
        tf.Variable(tf.cast(v, dtype), trainable=False, name=f"shadow_{i}")
        for i, v in enumerate(model.trainable_variables)
    ]
    return case
