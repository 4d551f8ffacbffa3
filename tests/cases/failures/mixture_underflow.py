"""A mixture's densities are added up before the log. For a far target they all underflow, and
log(0) is -inf.

Source: https://github.com/keras-team/keras/issues/1061
Culprit: `mixture_loss`, op Exp, which underflows; Log then gives the inf. Pass: forward. All in
  float32.
Symptom: inf loss at step 0, NaN after.
Fix: stay in logs, with logsumexp. An epsilon in the log stops the inf, but far targets then give no
  gradient.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, seeded

PARTS, WIDTH = 3, 8


def build(fixed):
    def mixture_loss(y, out):
        logits, log_spread, centres = tf.split(out, [PARTS, PARTS, PARTS * WIDTH], -1)
        squares = tf.reduce_sum(tf.square(y[:, None] - tf.reshape(centres, (-1, PARTS, WIDTH))), -1)
        log_density = -0.5 * squares * tf.exp(-2 * log_spread) - WIDTH * log_spread
        if fixed:
            return -tf.reduce_mean(tf.reduce_logsumexp(tf.nn.log_softmax(logits) + log_density, -1))
        likelihood = tf.reduce_sum(tf.nn.softmax(logits) * tf.exp(log_density), -1)
        return -tf.reduce_mean(tf.math.log(likelihood))

    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((WIDTH,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(PARTS * (2 + WIDTH), name="head"),
            ]
        )
    xs = [rng.normal(size=(64, WIDTH)).astype("float32") for _ in range(80)]
    batches = [(x, (6 * x + rng.normal(size=x.shape)).astype("float32")) for x in xs]
    return Case(
        model, mixture_loss, keras.optimizers.Adam(0.03), batches, fixed, "mixture_loss", "forward"
    )
