"""What a case is, and the parts that cases share."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

STEPS = 40


@dataclass(eq=False, repr=False)
class Case:
    """A model with its training set-up.

    `culprit` is a layer's or an optimizer's name, or "step" for misused loss scaling.
    `step` is None, or step(case, x, y) -> loss where the fault is in the step.
    """

    model: keras.Model
    loss_fn: Callable
    optimizer: keras.optimizers.Optimizer
    batches: list
    fixed: bool
    culprit: str = ""
    phase: str = ""
    step: Callable | None = None

    def __post_init__(self):
        self.optimizer.build(self.model.trainable_variables)

    def train_step(self, x, y):
        return (self.step or standard_step)(self, x, y)


def standard_step(case, x, y):
    """The correct Keras 3 step: scale the loss, and let the optimizer unscale."""
    with tf.GradientTape() as tape:
        loss = case.loss_fn(y, case.model(x, training=True))
        scaled_loss = case.optimizer.scale_loss(loss)
    variables = case.model.trainable_variables
    case.optimizer.apply(tape.gradient(scaled_loss, variables), variables)
    return loss


@contextlib.contextmanager
def seeded(policy="mixed_float16", seed=0):
    """Seed everything, build layers under `policy`, and yield a NumPy generator."""
    before = keras.config.dtype_policy()
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(policy)
    try:
        yield np.random.default_rng(seed)
    finally:
        keras.config.set_dtype_policy(before)


def mse(y, prediction):
    return tf.reduce_mean(tf.square(tf.cast(prediction, tf.float32) - y))


def scaled(optimizer, **kwargs):
    return keras.optimizers.LossScaleOptimizer(optimizer, **kwargs)


def regression(rng, n=64, width=8, steps=STEPS):
    """Batches of a noiseless linear problem with unit-variance targets."""
    w = rng.normal(size=(width, 1))
    w /= np.linalg.norm(w)
    xs = [rng.normal(size=(n, width)).astype("float32") for _ in range(steps)]
    return [(x, (x @ w).astype("float32")) for x in xs]


def mlp(width=8):
    return keras.Sequential(
        [
            keras.Input((width,)),
            keras.layers.Dense(16, activation="tanh", name="hidden"),
            keras.layers.Dense(1, name="head"),
        ]
    )
