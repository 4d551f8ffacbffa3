"""Five questions from users, rebuilt. Causes are model-labelled."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

from tests.cases.case import Case, scaled, seeded


def logits_as_probs(variant, seed=1):
    """Logits go to a loss that expects probabilities; in float16 log's gradient overflows.

    Variants: broken, fixed, float32, loss_scale_only, cast_only.
    """
    fixed = variant == "fixed"
    with seeded("float32" if variant == "float32" else "mixed_float16", seed=seed):
        model = keras.Sequential(
            [
                keras.Input((64,)),
                layers.Dense(128, activation="relu", name="hidden"),
                layers.Dense(10, name="logits"),
            ]
        )
    optimizer = keras.optimizers.Adam()
    if variant in ("fixed", "loss_scale_only"):
        optimizer = scaled(optimizer)

    def loss_fn(y, out):
        if variant in ("fixed", "cast_only"):
            out = tf.cast(out, tf.float32)
        losses = keras.losses.sparse_categorical_crossentropy(y, out, from_logits=fixed)
        return tf.reduce_mean(losses)

    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    epoch = [(x[i : i + 64], y[i : i + 64]) for i in range(0, len(x) - 63, 64)]
    return Case(model, loss_fn, optimizer, 8 * epoch, fixed)


def nan_custom_loop(variant):
    """A loss with one value for each sample, which the tape sums.

    Variants: posted (float32, trains well), broken (mixed_float16, targets up to 100), fixed,
    broken_sgd and fixed_sgd (float32), broken_rmse and fixed_rmse (a root for each sample).
    """
    sgd, rmse, fixed = "sgd" in variant, "rmse" in variant, "fixed" in variant
    half = not (sgd or variant == "posted")
    with seeded("mixed_float16" if half else "float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((10,)),
                layers.Dense(64, activation="relu", name="hidden"),
                layers.Dense(1, name="out"),
            ]
        )
    x = rng.random((1000, 10), dtype="float32")
    y = rng.random((1000, 1), dtype="float32") * (100 if half and not rmse else 1)
    optimizer = keras.optimizers.SGD(0.01) if sgd else keras.optimizers.Adam(1e-3)

    def loss_fn(y, out):
        loss = keras.losses.mean_squared_error(y, tf.cast(out, tf.float32) if fixed else out)
        if rmse:
            loss = tf.sqrt(loss + 1e-12 if fixed else loss)
        return tf.reduce_mean(loss) if fixed else loss

    return Case(model, loss_fn, optimizer, [(x, y)] * 100, fixed)


def slow_mixed_cnn(variant):
    """Mixed precision is slower than float32, and "Gradients do not exist".

    Variants: broken (a float16 softmax at the output), fixed (float32), f32_softmax, and
    cut_gradient (a round trip through uint8 after the first convolution).
    """
    half = variant != "fixed"
    convert = tf.image.convert_image_dtype
    with seeded("mixed_float16" if half else "float32"):
        quantize = layers.Lambda(lambda t: convert(convert(t, tf.uint8), t.dtype), name="quantize")
        last_dtype = "float32" if variant == "f32_softmax" else None
        model = keras.Sequential(
            [
                keras.Input((12, 12, 1)),
                layers.Conv2D(8, 3, activation="relu", name="conv1"),
                *[quantize] * (variant == "cut_gradient"),
                layers.MaxPooling2D(),
                layers.Conv2D(16, 3, activation="relu", name="conv2"),
                layers.Flatten(),
                layers.Dense(32, activation="relu", name="hidden"),
                layers.Dense(10, activation="softmax", name="probs", dtype=last_dtype),
            ]
        )
    x, y = load_digits(return_X_y=True)
    x = tf.image.resize(x[:192].reshape(-1, 8, 8, 1) / 16, (12, 12)).numpy()
    batches = [(x[i : i + 16], y[i : i + 16]) for i in range(0, len(x), 16)]
    optimizer = scaled(keras.optimizers.Adam()) if half else keras.optimizers.Adam()
    return Case(model, keras.losses.SparseCategoricalCrossentropy(), optimizer, batches, not half)


def tape_vs_fit(variant):
    """fit() learns and a tape does not: a (B,) target minus a (B,1) prediction is (B,B).

    Variants: broken (which also leaves out model.losses), fixed, add_reg_only.
    """
    size, length = 512, 8
    with seeded("float32") as rng:
        tokens, extra = keras.Input((length,), dtype="int32"), keras.Input((length, 3))
        h = layers.Concatenate()([layers.Embedding(30, 8, mask_zero=True)(tokens), extra])
        h = layers.Bidirectional(layers.LSTM(16, kernel_regularizer=keras.regularizers.L2(1e-4)))(h)
        h = layers.Dense(32)(layers.Activation("softmax")(h))
        out = keras.ops.abs(layers.Dense(1, bias_initializer="ones")(h))
        model = keras.Model([tokens, extra], out)
    kept = np.arange(length) < rng.integers(4, length + 1, (size, 1))
    tokens = (rng.integers(1, 30, (size, length)) * kept).astype("int32")
    extra = rng.random((size, length, 3), dtype="float32")
    targets = (3 * extra[:, 0, 0] + (tokens[:, 0] > 15)).astype("float32")

    def loss_fn(y, out):
        loss = tf.reduce_mean(tf.square((y[:, None] if variant == "fixed" else y) - out))
        return loss if variant == "broken" else loss + sum(model.losses)

    slices = [slice(i, i + 32) for i in range(0, size, 32)]
    epoch = [([tokens[s], extra[s]], targets[s]) for s in slices]
    return Case(model, loss_fn, keras.optimizers.Adam(1e-2), 18 * epoch, variant == "fixed")


class DeepONet(keras.Model):
    def __init__(self, grid):
        super().__init__()
        self.grid = grid
        self.branch, self.trunk = (
            keras.Sequential([layers.Dense(40, activation="relu"), layers.Dense(40)])
            for _ in range(2)
        )

    def call(self, u):
        basis = tf.nn.relu(self.trunk(tf.constant(self.grid)))
        return tf.matmul(self.branch(u), basis, transpose_b=True)


def deeponet_batch_656(variant):
    """The gradient of a float16 mean divides by float16(count), and 656 * 100 is inf.

    Variants: broken, fixed, batch655 (trains), loss_scale_only (does not).
    """
    with seeded() as rng:
        grid = np.linspace(0, 1, 100, dtype="float32")[:, None]
        modes = np.cos(np.pi * np.arange(4)[:, None] * grid.T)
        u = (rng.normal(size=(655 if variant == "batch655" else 656, 4)) @ modes).astype("float32")
        model = DeepONet(grid)
        model(u[:1])
    optimizer = keras.optimizers.Adam(1e-3)
    if variant in ("fixed", "loss_scale_only"):
        optimizer = scaled(optimizer)
    dtype = tf.float32 if variant == "fixed" else tf.float16

    def loss_fn(y, out):
        return tf.reduce_mean(tf.square(tf.cast(y, dtype) - tf.cast(out, dtype)))

    batches = [(u, np.cumsum(u, axis=1) / len(grid))] * 60
    return Case(model, loss_fn, optimizer, batches, variant in ("fixed", "batch655"))


QUESTIONS = {
    build.__name__: build
    for build in (logits_as_probs, nan_custom_loop, slow_mixed_cnn, tape_vs_fit, deeponet_batch_656)
}
