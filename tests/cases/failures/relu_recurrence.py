"""An LSTM is given relu for its activation, so nothing bounds its state, which can grow at every
time step.

Source: https://github.com/AlexanderVNikitin/tsgm/issues/59 (see also keras-team/keras#13221)
Culprit: layer `lstm`, the recurrent MatMul and Mul inside its loop. Pass: forward. All in float32.
Symptom: the loss is 5.4, then 3e25 after one update, and NaN from step 3 (fixed: falls to 0.1).
Fix: the default activation, tanh.
"""

import keras

from tests.cases.case import STEPS, Case, mse, seeded


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((120, 2)),
                keras.layers.LSTM(16, activation="tanh" if fixed else "relu", name="lstm"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    levels = [rng.uniform(0, 6, size=(16, 1, 2)) for _ in range(STEPS)]
    xs = [(level + 0.3 * rng.normal(size=(16, 120, 2))).astype("float32") for level in levels]
    batches = [(x, x.mean((1, 2))[:, None]) for x in xs]
    return Case(model, mse, keras.optimizers.Adam(0.05), batches, fixed, "lstm", "forward")
