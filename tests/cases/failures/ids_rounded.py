"""Ids fed as floats are cast to float16 by a Flatten; past 2048, neighbouring ids merge.

Source: https://github.com/keras-team/keras/issues/10531 (there id 19999 rounded out of range)
Culprit: layer `flatten_ids`, the Cast of its input. Pass: forward. Nothing overflows or underflows.
The embedding's gradient is an IndexedSlices with duplicate indices.
Symptom: loss stuck at 0.98 (fixed: 5e-5).
Fix: an int32 input.
"""

import keras

from tests.cases.case import STEPS, Case, mse, scaled, seeded


def build(fixed):
    dtype = "int32" if fixed else "float32"
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((1, 1), dtype=dtype),
                keras.layers.Flatten(name="flatten_ids"),
                keras.layers.Embedding(10000, 1, name="item_embedding"),
                keras.layers.Flatten(name="score"),
            ]
        )
    ids = [rng.integers(9000, 9032, size=(64, 1, 1)) for _ in range(STEPS)]
    batches = [(i.astype(dtype), (i[:, 0] % 2 * 2 - 1).astype("float32")) for i in ids]
    return Case(
        model, mse, scaled(keras.optimizers.SGD(2.0)), batches, fixed, "flatten_ids", "forward"
    )
