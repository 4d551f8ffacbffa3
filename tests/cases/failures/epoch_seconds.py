"""Unix times are cast to float32, whose spacing there is 128 seconds, before the gaps between them
are taken.

Source: https://github.com/open-mmlab/mmdetection3d/issues/296 (see also facebookresearch/fairo#537)
Culprit: layer `gaps`, the Cast from int64 ahead of the Sub. Pass: forward.
Symptom: nothing is non-finite. The loss stays near 1 (fixed: 0.01).
Fix: subtract as integers, then cast.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded


class Gaps(keras.layers.Layer):
    def __init__(self, exact, **kwargs):
        super().__init__(**kwargs)
        self.exact = exact

    def call(self, times):
        if not self.exact:
            times = tf.cast(times, tf.float32)
        return tf.cast(times[:, 1:] - times[:, :-1], tf.float32) / 20 - 1


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((5,), dtype="int64"),
                Gaps(fixed, name="gaps"),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    waits = [rng.integers(1, 40, size=(64, 5)) for _ in range(STEPS)]
    batches = [
        (
            1_700_000_000 + rng.integers(10**6, size=(64, 1)) + w.cumsum(1),
            ((w[:, 4:] - w[:, 1:2]) / 16).astype("float32"),
        )
        for w in waits
    ]
    return Case(model, mse, keras.optimizers.Adam(0.03), batches, fixed, "gaps", "forward")
