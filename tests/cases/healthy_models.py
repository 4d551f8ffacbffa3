"""Ordinary classifiers that train well in every precision."""

import keras
import tensorflow as tf
from keras import layers

from tests.cases.case import Case, scaled, seeded

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
CLASSES, BATCH, LENGTH, VOCABULARY = 4, 32, 8, 32


def mlp():
    return keras.Sequential(
        [
            keras.Input((16,)),
            layers.Dense(32, activation="relu"),
            layers.Dropout(0.1),
            layers.Dense(32, activation="relu"),
            layers.Dense(CLASSES),
        ]
    )


def cnn():
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(CLASSES),
        ]
    )


def transformer(width=16, blocks=1, heads=2, length=LENGTH, vocabulary=VOCABULARY):
    tokens = keras.Input((length,), dtype="int32")
    h = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(blocks):
        attention = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)
        h = layers.LayerNormalization()(h + attention(h, h, use_causal_mask=True))
        inner = layers.Dense(4 * width, activation="gelu")(h)
        h = layers.LayerNormalization()(h + layers.Dense(width)(inner))
    return keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(h)))


def lstm():
    return keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            layers.Embedding(VOCABULARY, 8),
            layers.LSTM(16),
            layers.Dense(CLASSES),
        ]
    )


ARCHITECTURES = {"mlp": mlp, "cnn": cnn, "transformer": transformer, "lstm": lstm}


def cross_entropy(y, logits):
    losses = keras.losses.sparse_categorical_crossentropy(
        y, tf.cast(logits, tf.float32), from_logits=True
    )
    return tf.reduce_mean(losses)


def labelled_batches(rng, model, steps):
    """Noisy copies of one prototype for each class."""
    shape, is_tokens = model.input_shape[1:], model.inputs[0].dtype == "int32"
    prototypes = rng.normal(size=(CLASSES, *shape))
    for _ in range(steps):
        y = rng.integers(CLASSES, size=BATCH).astype("int32")
        if is_tokens:
            x = (6 * y[:, None] + rng.integers(12, size=(BATCH, *shape))).astype("int32")
        else:
            x = (prototypes[y] + rng.normal(size=(BATCH, *shape))).astype("float32")
        yield x, y


def healthy(architecture, policy, steps=200, seed=0):
    with seeded(policy, seed) as rng:
        model = ARCHITECTURES[architecture]()
    optimizer = keras.optimizers.Adam(0.01)
    if policy == "mixed_float16":
        optimizer = scaled(optimizer)
    return Case(model, cross_entropy, optimizer, list(labelled_batches(rng, model, steps)), True)
