"""A case's models, optimizers and data, with its fault planted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from bench.detection.cases import Case

CLASSES, NOISE = 4, 8
_SHAPES = {"mlp": (12,), "cnn": (6, 6, 1), "transformer": (5, 6), "lstm": (4, 6), "gan": (4,)}
Record = Callable[[int, Any, Any], None]
"""Takes an optimizer's number, its scaled gradients and its loss."""


class Spot(layers.Layer):
    """It passes its input on, unless the case's fault is inside a layer."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self._fault, self._growth = case.fault, 1.02 + 0.02 * case.size
        self.gain = self.add_weight(shape=(), initializer="ones", trainable=False, autocast=False)

    def call(self, h: Any, training: bool = False) -> Any:
        if self._fault == "sqrt at zero":
            return ops.sqrt(ops.square(ops.relu(h)))
        if self._fault == "dead layer":
            return ops.relu(h - 50)
        if self._fault == "growth":  # as attention logits grow, behind a softmax that hides it
            if training:
                self.gain.assign(self.gain * self._growth)
            root = ops.cast(ops.sqrt(self.gain), h.dtype)
            return h + 0.1 * ops.softmax(ops.stop_gradient(h) * root * root)
        return h

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def classifier(case: Case) -> keras.Model:
    inputs, width = keras.Input(_SHAPES[case.model]), case.width
    if case.model == "mlp":
        h = Spot(case)(layers.Dense(width, "relu")(inputs))
        h = layers.Dense(width, "relu")(layers.Dropout(0.1)(h))
    elif case.model == "cnn":
        h = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width // 4, 3)(inputs)))
        h = layers.Flatten()(layers.Conv2D(width // 4, 3, activation="relu")(Spot(case)(h)))
    elif case.model == "lstm":
        h = layers.LSTM(width)(Spot(case)(layers.Dense(width)(inputs)))
    else:
        h = Spot(case)(layers.Dense(width)(inputs))
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, width // 2)(h, h))
        h = layers.GlobalAveragePooling1D()(h + layers.Dense(width, "gelu")(h))
    return keras.Model(inputs, layers.Dense(CLASSES, dtype="float32")(h), name=case.model)


def optimizer(case: Case) -> Any:
    rate = 10**case.size if case.fault == "learning rate" else case.rate
    epsilon = 1e-20 if case.fault == "no loss scale" else 1e-7  # so that there is one cause
    adam = keras.optimizers.Adam(rate, 0.5 if case.model == "gan" else 0.9, epsilon=epsilon)
    is_scaled = case.policy == "mixed_float16" and case.fault != "no loss scale"
    return keras.optimizers.LossScaleOptimizer(adam) if is_scaled else adam


def data(case: Case) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each step's inputs, labels and weights. The inputs are noisy copies of a few prototypes."""
    rng, shape = np.random.default_rng(case.seed), _SHAPES[case.model]
    y = rng.integers(CLASSES, size=(case.steps, case.batch))
    x = 0.7 * rng.normal(size=(CLASSES, *shape))[y] + rng.normal(size=(*y.shape, *shape))
    weights, sample = np.ones(y.shape), (case.at, rng.integers(case.batch))
    if case.fault == "NaN in a batch":
        x[sample].flat[0] = np.nan
    elif case.fault == "input overflow":
        x[sample] *= 10 ** (5.5 + case.size)
    elif case.fault == "bad label":
        y[sample] = CLASSES + 3
    elif case.fault == "epsilon":
        weights *= 10 ** (-8 - 2 * case.size)
    elif case.fault == "no loss scale":
        weights *= 10 ** (-5.5 - case.size)
    elif case.fault == "stale moment":  # as when a loss term's weight is switched on
        weights[: case.at] = 10 ** (-2 - case.size)
    return x.astype("float32"), y.astype("int32"), weights.astype("float32")


class Trainer(keras.Model):
    """The models and their optimizers, with a step that any way of attaching can use."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.parts = _gan(case) if case.model == "gan" else [classifier(case)]
        self.steppers = [optimizer(case) for _ in self.parts]
        for part, stepper in zip(self.parts, self.steppers, strict=True):
            stepper.build(part.trainable_variables)
        self.seeds, self.built = keras.random.SeedGenerator(case.seed), True

    def step(self, x: Any, y: Any, weights: Any, record: Record | None = None) -> Any:
        with tf.GradientTape(persistent=len(self.parts) > 1) as tape:
            losses = [tf.reduce_mean(each * weights) for each in self._losses_of(x, y)]
            scaled = [s.scale_loss(loss) for s, loss in zip(self.steppers, losses, strict=True)]
        variables = [part.trainable_variables for part in self.parts]
        gradients = list(map(tape.gradient, scaled, variables))
        for number, stepper in enumerate(self.steppers):
            if record:
                record(number, gradients[number], losses[number])
            stepper.apply(gradients[number], variables[number])
        return tf.add_n(losses)

    def train_step(self, batch: Any) -> dict[str, Any]:
        return {"loss": self.step(*batch)}

    def _losses_of(self, x: Any, y: Any) -> list[Any]:
        if len(self.parts) == 1:
            logits = self.parts[0](x, training=True)
            return [tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)]
        generator, critic = self.parts
        noise = keras.random.normal((x.shape[0], NOISE), seed=self.seeds)
        real, fake = (critic(each)[:, 0] for each in (x, generator(noise, training=True)))
        return [tf.nn.softplus(-fake), tf.nn.softplus(-real) + tf.nn.softplus(fake)]


def _gan(case: Case) -> list[keras.Model]:
    (size,), dense = _SHAPES["gan"], layers.Dense
    generator = [keras.Input((NOISE,)), dense(case.width, "relu"), Spot(case), dense(size)]
    critic = [keras.Input((size,)), dense(case.width, "leaky_relu"), dense(1, dtype="float32")]
    return [keras.Sequential(generator, name="generator"), keras.Sequential(critic, name="critic")]
