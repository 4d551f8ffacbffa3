"""Raw features over 65504 become inf in the automatic cast, before they can be rescaled.

Source: https://github.com/keras-team/keras/issues/22586
Culprit: layer `rescale`, the Cast of its input. Pass: forward.
Symptom: NaN loss from step 0.
Fix: rescale in float32.
"""

import keras

from tests.cases.case import Case, mse, regression, scaled, seeded


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Rescaling(
                    1e-4, offset=-5.0, dtype="float32" if fixed else None, name="rescale"
                ),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = [(5e4 + 1e4 * x, y) for x, y in regression(rng)]
    return Case(
        model, mse, scaled(keras.optimizers.Adam(0.03)), batches, fixed, "rescale", "forward"
    )
