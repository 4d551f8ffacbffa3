"""Plain SGD overshoots on features that are not normalised, and each step overshoots more.

Source: https://github.com/keras-team/keras/issues/3040
The report is about float32; here it runs under mixed_float16.
Culprit: the optimizer's learning rate. Pass: update. Precision is not the cause.
Symptom: the loss grows from step 0 and is inf from step 17; the scale collapses.
Fix: a learning rate ten times lower.
"""

import keras

from tests.cases.case import Case, mse, regression, scaled, seeded


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, name="head")])
    batches = [(10 * x, y) for x, y in regression(rng, steps=80)]
    optimizer = keras.optimizers.SGD(0.002 if fixed else 0.02)
    return Case(model, mse, scaled(optimizer, initial_scale=128.0), batches, fixed, "sgd", "update")
