"""With no loss scaling, per-element gradients under 3e-8 become 0 on entering float16.

Source: https://github.com/tensorflow/tensorflow/issues/52236 (also #49368)
The report averages over 35 million voxels; a loss weight of 1e-7 stands in for that size here.
Culprit: the gradient arriving at layer `head`, op Cast. Pass: backward.
Symptom: finite loss, weights never move.
Fix: LossScaleOptimizer.
"""

import keras

from tests.cases.case import Case, mlp, mse, regression, scaled, seeded


def tiny_loss(y, prediction):
    return 1e-7 * mse(y, prediction)


def build(fixed):
    with seeded() as rng:
        model = mlp()
    optimizer = keras.optimizers.Adam(0.03, epsilon=1e-12)
    return Case(
        model,
        tiny_loss,
        scaled(optimizer) if fixed else optimizer,
        regression(rng),
        fixed,
        "head",
        "backward",
    )
