"""An update under half an ulp of a bfloat16 weight rounds away, though the gradients are healthy.

Source: https://github.com/keras-team/keras-hub/issues/2629 (JAX backend; the mechanism is inferred)
Culprit: variable `head/kernel`, op AssignSubVariableOp. Pass: update.
Symptom: loss flat, weights never move.
Fix: float32 variables (mixed_bfloat16).
Adam's default beta_2, 0.999, would be a second fault: it is 1.0 in bfloat16.
"""

import keras

from tests.cases.case import Case, mse, regression, seeded


def build(fixed):
    with seeded("mixed_bfloat16" if fixed else "bfloat16") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="head"),
            ]
        )
    batches = [(x, 1.05 * x.sum(-1, keepdims=True)) for x, _ in regression(rng)]
    return Case(
        model, mse, keras.optimizers.Adam(1.5e-3, beta_2=0.99), batches, fixed, "head", "update"
    )
