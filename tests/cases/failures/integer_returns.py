"""Discounted returns are kept in the dtype of the rewards, which are integers, so each fraction is
cut off.

Source: https://github.com/inoryy/tensorflow2-deep-reinforcement-learning/issues/7 (see also
  thu-ml/tianshou#85)
Culprit: function `value_loss`, the Cast to int32 in its loop. Pass: forward.
Symptom: the loss falls nicely, on wrong targets. The mean value learnt is 0.29 where the true
  return is 0.86.
Fix: keep the returns in float32.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, seeded


def build(fixed):
    def value_loss(rewards, values):
        dtype = tf.float32 if fixed else rewards.dtype
        returns = [tf.zeros_like(rewards[:, 0], dtype)]
        for t in reversed(range(6)):
            total = tf.cast(rewards[:, t], tf.float32) + 0.9 * tf.cast(returns[0], tf.float32)
            returns.insert(0, tf.cast(total, dtype))
        return mse(tf.cast(tf.stack(returns[:-1], 1), tf.float32), values)

    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((6,)),
                keras.layers.Dense(16, activation="tanh", name="hidden"),
                keras.layers.Dense(6, name="head"),
            ]
        )
    rewards = [(rng.random((64, 6)) < 0.3).astype("int32") for _ in range(80)]
    batches = [(r.astype("float32") - 0.3, r) for r in rewards]
    return Case(
        model, value_loss, keras.optimizers.Adam(0.03), batches, fixed, "value_loss", "forward"
    )
