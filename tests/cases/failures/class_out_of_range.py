"""One class id equals the number of classes. A GPU or XLA gives NaN where the CPU kernel raises.

Source: https://github.com/tensorflow/tensorflow/issues/8484 (also #15962)
Culprit: the labels of batch 20, op SparseSoftmaxCrossEntropyWithLogits. Pass: forward.
Symptom: NaN loss and weights from step 20.
Fix: one more output class.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, seeded


@tf.function(jit_compile=True, autograph=False)
def cross_entropy(y, logits):
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(5 if fixed else 4, name="head"),
            ]
        )
    xs = [rng.normal(size=(64, 8)).astype("float32") for _ in range(STEPS)]
    batches = [(x, x[:, :4].argmax(-1).astype("int32")) for x in xs]
    batches[20][1][3] = 4
    return Case(
        model, cross_entropy, keras.optimizers.Adam(0.03), batches, fixed, "crossentropy", "forward"
    )
