"""With float16 variables Adam's epsilon 1e-8 and its second moment both round to 0.

Source: https://github.com/tensorflow/tensorflow/issues/7226 (also keras-team/keras#11860)
Culprit: the optimizer, op RealDiv. Pass: update. The first loss and gradients are finite.
Symptom: a weight is non-finite after step 0, but tanh hides it; NaN loss from step 27.
Fix: float32 variables (mixed_float16).
"""

import keras

from tests.cases.case import Case, mlp, mse, regression, seeded


def build(fixed):
    with seeded("mixed_float16" if fixed else "float16") as rng:
        model = mlp()
    return Case(
        model,
        mse,
        keras.optimizers.Adam(0.03, epsilon=1e-8),
        regression(rng),
        fixed,
        "adam",
        "update",
    )
