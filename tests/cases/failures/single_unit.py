"""A softmax over one unit is always 1, so no gradient passes.

Source: https://github.com/keras-team/keras/issues/126
Culprit: layer `verdict`, op Softmax. Pass: backward. All in float32.
Symptom: loss flat near 0.5. Gradients are about 1e-8, not 0: the softmax can give 0.99999994.
Fix: sigmoid.
"""

import keras

from tests.cases.case import Case, mse, regression, seeded


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(1, activation="sigmoid" if fixed else "softmax", name="verdict"),
            ]
        )
    batches = [(x, (y > 0).astype("float32")) for x, y in regression(rng)]
    return Case(model, mse, keras.optimizers.Adam(0.03), batches, fixed, "verdict", "backward")
