"""A bfloat16 segment sum stops growing once each addend is under half an ulp of the total.

Source: https://github.com/tensorflow/tensorflow/issues/127818
Culprit: layer `segment_mean`, op UnsortedSegmentSum. Pass: forward.
Symptom: loss stuck at 0.056 (fixed: 5e-5).
Fix: accumulate in float32.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded

SIZE = 4096


class SegmentMean(keras.layers.Layer):
    def call(self, x):
        by_member = tf.transpose(x)
        return tf.transpose(tf.math.unsorted_segment_mean(by_member, tf.zeros(SIZE, tf.int32), 1))


def build(fixed):
    with seeded("mixed_bfloat16") as rng:
        model = keras.Sequential(
            [
                keras.Input((SIZE,)),
                SegmentMean(dtype="float32" if fixed else None, name="segment_mean"),
                keras.layers.Dense(1, kernel_initializer="zeros", name="head"),
            ]
        )
    batches = []
    for _ in range(STEPS):
        rate = rng.uniform(0.1, 0.9, size=(32, 1))
        x = (rng.uniform(size=(32, SIZE)) < rate).astype("float32")
        batches.append((x, (rate - 0.5).astype("float32")))
    return Case(
        model,
        mse,
        keras.optimizers.SGD(0.5, momentum=0.7),
        batches,
        fixed,
        "segment_mean",
        "forward",
    )
