"""A VAE's unbounded log variance is exponentiated, on features that are not normalised.

Source: https://github.com/vanderschaarlab/synthcity/issues/331
Culprit: layer `sample`, op Exp. Pass: forward. All in float32.
Symptom: inf loss at step 0, NaN after.
Fix: clamp the log variance.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded


class Sample(keras.layers.Layer):
    def __init__(self, limit, **kwargs):
        super().__init__(**kwargs)
        self.limit, self.seeds = limit, keras.random.SeedGenerator(0)

    def call(self, x):
        mean, log_variance = tf.split(x, 2, -1)
        if self.limit:
            log_variance = tf.clip_by_value(log_variance, -self.limit, self.limit)
        self.add_loss(
            0.5 * tf.reduce_mean(tf.exp(log_variance) + tf.square(mean) - 1 - log_variance)
        )
        return mean + tf.exp(log_variance / 2) * keras.random.normal(
            tf.shape(mean), seed=self.seeds
        )


def step(case, x, y):
    with tf.GradientTape() as tape:
        loss = case.loss_fn(y, case.model(x, training=True)) + tf.add_n(case.model.losses)
    variables = case.model.trainable_variables
    case.optimizer.apply(tape.gradient(loss, variables), variables)
    return loss


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(8, name="encoder"),
                Sample(8.0 if fixed else None, name="sample"),
                keras.layers.Dense(8, name="decoder"),
            ]
        )
    xs = [rng.uniform(0, 50, size=(64, 8)).astype("float32") for _ in range(STEPS)]
    return Case(
        model,
        mse,
        keras.optimizers.Adam(0.03),
        [(x, x) for x in xs],
        fixed,
        "sample",
        "forward",
        step,
    )
