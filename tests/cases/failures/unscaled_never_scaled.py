"""The step omits scale_loss, yet LossScaleOptimizer still divides the gradients by 32768.

Source: https://github.com/keras-team/keras/issues/19244 (JAX backend; same API; see #19479, #20894)
Culprit: the training step. Pass: update. Keras 3 gives no warning. Unscaling twice is equivalent.
Symptom: loss flat; weights move 6e-5 (fixed: 0.18).
Fix: call optimizer.scale_loss.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mlp, mse, regression, scaled, seeded


def step(case, x, y):
    with tf.GradientTape() as tape:
        loss = case.loss_fn(y, case.model(x, training=True))
        target = case.optimizer.scale_loss(loss) if case.fixed else loss
    variables = case.model.trainable_variables
    case.optimizer.apply(tape.gradient(target, variables), variables)
    return loss


def build(fixed):
    with seeded() as rng:
        model = mlp()
    return Case(
        model,
        mse,
        scaled(keras.optimizers.SGD(0.1)),
        regression(rng),
        fixed,
        "step",
        "update",
        step,
    )
