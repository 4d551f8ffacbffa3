"""The models whose steps are timed. All are float32: on a CPU, float16 is so slow that it would
flatter any overhead."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers

_CLASSES, _VOCABULARY = 10, 1000
Workload = tuple[keras.Model, np.ndarray, np.ndarray]


def _finish(inputs: keras.KerasTensor, features: keras.KerasTensor, batch: int) -> Workload:
    rng, shape = np.random.default_rng(0), (batch, *inputs.shape[1:])
    is_tokens = inputs.dtype == "int32"
    x = rng.integers(_VOCABULARY, size=shape) if is_tokens else rng.standard_normal(shape)
    model = keras.Model(inputs, layers.Dense(_CLASSES)(features))
    return model, x.astype(inputs.dtype), rng.integers(_CLASSES, size=batch, dtype=np.int32)


def wide_mlp() -> Workload:
    h = inputs = keras.Input((1024,))
    for _ in range(4):
        h = layers.Dense(1024, "relu")(h)
    return _finish(inputs, h, 128)


def small_cnn() -> Workload:
    h = inputs = keras.Input((32, 32, 3))
    for filters in (32, 64, 128):
        h = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(h))
    return _finish(inputs, layers.Dense(128, "relu")(layers.Flatten()(h)), 64)


def transformer() -> Workload:
    inputs = keras.Input((64,), dtype="int32")
    h = layers.Embedding(_VOCABULARY, 256)(inputs)
    for _ in range(4):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 64)(h, h))
        h = layers.LayerNormalization()(h + layers.Dense(256)(layers.Dense(1024, "relu")(h)))
    return _finish(inputs, layers.GlobalAveragePooling1D()(h), 16)


def lstm() -> Workload:
    inputs = keras.Input((64,), dtype="int32")
    return _finish(inputs, layers.LSTM(256)(layers.Embedding(_VOCABULARY, 256)(inputs)), 32)


def tiny() -> Workload:
    inputs = keras.Input((4,))
    return _finish(inputs, inputs, 2)


MODELS: dict[str, Callable[[], Workload]] = {
    "mlp": wide_mlp,
    "cnn": small_cnn,
    "transformer": transformer,
    "lstm": lstm,
}
