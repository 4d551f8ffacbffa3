"""Small training tasks on made-up data: healthy ones, and ones that are hard on a loss scaler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

STEPS, BATCH = 600, 32
MIDWAY = STEPS // 2
Random = np.random.Generator


class Problem(NamedTuple):
    model: keras.Model
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    sample: Callable[[int], tuple[np.ndarray, np.ndarray]]


def _dense(inputs: int, outputs: int, activation: str, last: str | None = None) -> keras.Model:
    hidden = [layers.Dense(32, activation) for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, last)])


def _squared(model: keras.Model) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    return lambda x, y: tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32) - y))


def _entropy(model: keras.Model, **options: bool) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    loss = keras.losses.SparseCategoricalCrossentropy(**options)
    return lambda x, y: loss(y, model(x))


def _labels(rng: Random, scores: np.ndarray) -> np.ndarray:
    return np.argmax(scores + rng.gumbel(size=scores.shape), -1)


def regression(rng: Random) -> Problem:
    model, teacher = _dense(8, 1, "tanh"), rng.normal(size=(8, 4)) / 2

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, 8))
        return x, np.tanh(x @ teacher).sum(1, keepdims=True) + rng.normal(0, 0.2, (count, 1))

    return Problem(model, _squared(model), sample)


def separable(rng: Random, last: str | None = None) -> Problem:
    """Most batches' gradients all but vanish. That of a float16 softmax as `last` can be huge."""
    model, centres = _dense(8, 4, "relu", last), 2 * rng.normal(size=(4, 8))

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        y = rng.integers(4, size=count)
        return centres[y] + rng.normal(size=(count, 8)), y

    return Problem(model, _entropy(model, from_logits=last is None), sample)


def cnn(rng: Random) -> Problem:
    body = [layers.Conv2D(4, 3), layers.LayerNormalization(), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input((6, 6, 1)), *body, layers.Dense(4)])
    teacher = rng.normal(size=(36, 4))

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, 36))
        return x.reshape(-1, 6, 6, 1), _labels(rng, x @ teacher)

    return Problem(model, _entropy(model, from_logits=True), sample)


def transformer(rng: Random) -> Problem:
    tokens = keras.Input((6,))
    h = layers.Embedding(24, 16)(tokens)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 8)(h, h))
    h = layers.LayerNormalization()(h + layers.Dense(16)(layers.Dense(32, "gelu")(h)))
    model = keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(h)))
    teacher = 2 * rng.normal(size=(24, 4))

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.integers(24, size=(count, 6))
        return x, _labels(rng, teacher[x].sum(1))

    return Problem(model, _entropy(model, from_logits=True), sample)


def pinn(rng: Random) -> Problem:
    """Solves u' + u = y, with u(0) = 0, from noisy y."""
    model = _dense(1, 1, "tanh")

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = tf.cast(model(x), tf.float32)
        at_zero = tf.cast(model(tf.zeros((1, 1))), tf.float32)
        return tf.reduce_mean(tf.square(tape.gradient(u, x) + u - y) + tf.square(at_zero))

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.uniform(-1, 1, (count, 1))
        return x, 3 * np.cos(3 * x) + np.sin(3 * x) + rng.normal(0, 0.2, x.shape)

    return Problem(model, loss, sample)


def small_inputs(rng: Random) -> Problem:
    """The gradient of its output is thousands of times that of its weights."""
    model = keras.Sequential([keras.Input((8,)), layers.Dense(1, use_bias=False)])
    teacher = rng.normal(size=(8, 1)) / 3

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, 8))
        return x / 2**14, x @ teacher + rng.normal(0, 0.2, (count, 1))

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(2**14 * tf.cast(model(x), tf.float32) - y))

    return Problem(model, loss, sample)


@dataclass(frozen=True)
class Task:
    """The loss has one of `weights` in each half. The `spoilt` steps' inputs or targets are
    multiplied by `factors`. `settles_from` is the step from which the scale must be found."""

    problem: Callable[[Random], Problem] = regression
    weights: tuple[float, float] = (1, 1)
    spoilt: range = range(0)
    factors: tuple[float, float] = (1, 1)
    clip: float | None = None
    settles_from: int = 0


_ONE_IN_20, _ONE_IN_100 = range(10, STEPS, 20), range(50, STEPS, 100)
_FIFTY = range(MIDWAY, MIDWAY + 50)
HEALTHY = {
    "MLP": Task(),
    "separable classes": Task(separable),
    "CNN": Task(cnn),
    "transformer": Task(transformer),
    "PINN": Task(pinn),
}
HARD = {
    "loss x 1e-10": Task(weights=(1e-10, 1e-10)),
    "loss x 1e7": Task(weights=(1e7, 1e7)),
    "loss x 1, then 1e-8": Task(weights=(1, 1e-8), settles_from=MIDWAY),
    "loss x 1, then 1e6": Task(weights=(1, 1e6), settles_from=MIDWAY),
    "float16 softmax": Task(lambda rng: separable(rng, "softmax")),
    "inputs near 2^-14": Task(small_inputs),
    "1 NaN batch in 20": Task(spoilt=_ONE_IN_20, factors=(np.nan, 1)),
    "50 NaN batches": Task(spoilt=_FIFTY, factors=(np.nan, 1), settles_from=_FIFTY.stop),
    "outliers": Task(spoilt=_ONE_IN_100, factors=(1, 100)),
    "outliers, clipped": Task(spoilt=_ONE_IN_100, factors=(1, 100), clip=1.0),
}
