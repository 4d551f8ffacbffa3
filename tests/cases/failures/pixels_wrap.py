"""An augmentation pushes pixels outside 0 to 255 and stores them as bytes, so the brightest turn
dark.

Source: https://github.com/tensorpack/tensorpack/issues/614
Culprit: layer `vivid`, the Cast to uint8. Pass: forward. No float overflows.
Symptom: nothing is non-finite. About a third of the pixels wrap round, and the loss stalls.
Fix: clip to 0 to 255 before the cast.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded


class Vivid(keras.layers.Layer):
    def __init__(self, clip, **kwargs):
        super().__init__(**kwargs)
        self.clip = clip

    def call(self, pixels):
        stretched = tf.cast(128 + 1.4 * (tf.cast(pixels, tf.float32) - 128), tf.int32)
        if self.clip:
            stretched = tf.clip_by_value(stretched, 0, 255)
        return tf.cast(stretched, tf.uint8)


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,), dtype="uint8"),
                Vivid(fixed, name="vivid"),
                keras.layers.Rescaling(1 / 128, -1, name="rescale"),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    xs = [rng.integers(256, size=(64, 8)).astype("uint8") for _ in range(STEPS)]
    batches = [(x, ((x.mean(1, keepdims=True) - 127.5) / 26).astype("float32")) for x in xs]
    return Case(model, mse, keras.optimizers.Adam(0.03), batches, fixed, "vivid", "forward")
