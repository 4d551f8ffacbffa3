"""One outlier overflows float16. The step is skipped, but the moving statistics keep the NaN.

Source: https://github.com/pytorch/pytorch/issues/88474 (also #90342)
Culprit: layer `batch_norm`, its moving statistics; the inf comes from `hidden`. Pass: forward.
Symptom: one NaN loss at step 20, then training goes on well; every evaluation is NaN.
Fix: clip the features.
"""

import keras
import numpy as np

from tests.cases.case import Case, mse, regression, scaled, seeded


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, name="hidden"),
                keras.layers.BatchNormalization(momentum=0.8, name="batch_norm"),
                keras.layers.Activation("tanh", name="squash"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = regression(rng)
    batches[20][0][3] = 6e4  # One row of sensor garbage, itself inside float16's range.
    if fixed:
        batches = [(np.clip(x, -5, 5), y) for x, y in batches]
    return Case(
        model,
        mse,
        scaled(keras.optimizers.Adam(0.03), initial_scale=1024.0),
        batches,
        fixed,
        "batch_norm",
        "forward",
    )
