"""The output bias is set from the log of class counts, and one class was never counted, so it
starts as NaN.

Source: https://github.com/perslev/MultiPlanarUNet/issues/24
Culprit: the variable `head/bias`, before any step. All in float32.
Symptom: NaN loss from step 0, and every weight NaN after it.
Fix: add 1 to every count.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import STEPS, Case, seeded


def class_loss(y, logits):
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(y, logits))


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(4, name="head"),
            ]
        )
    xs = [rng.normal(size=(64, 8)).astype("float32") for _ in range(STEPS)]
    batches = [(x, np.eye(4, dtype="float32")[(x[:, :4] - [0, 0, 0, 2.5]).argmax(1)]) for x in xs]
    counts = batches[0][1][:10].sum(0) + (1 if fixed else 0)
    with np.errstate(all="ignore"):
        prior = np.log(counts / counts.sum())
        model.get_layer("head").bias.assign(prior / np.linalg.norm(prior))
    return Case(model, class_loss, keras.optimizers.Adam(0.03), batches, fixed, "head", "forward")
