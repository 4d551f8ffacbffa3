"""Run as a script, under TF_USE_LEGACY_KERAS=1. Prints each step's findings as JSON."""

import json

import deepxde as dde
import numpy as np
import tensorflow as tf
import tf_keras as keras

from probe._tf.replay.explaining import explain


def deeponet(batch_size):
    dde.config.set_random_seed(0)
    dde.config.set_default_float("mixed")
    grid = np.linspace(0, 1, 100)[:, None]
    modes = np.cos(np.pi * np.arange(4)[:, None] * grid.T)
    u = np.random.default_rng(0).normal(size=(batch_size, 4)) @ modes
    x, y = (u.astype("float16"), grid.astype("float16")), (u.cumsum(1) / 100).astype("float16")
    net = dde.nn.DeepONetCartesianProd([100, 40, 40], [1, 40, 40], "relu", "Glorot normal")
    model = dde.Model(dde.data.TripleCartesianProd(x, y, x, y), net)
    model.compile("adam", lr=1e-3, loss="MSE", verbose=0)
    model.train_step(x, y, None)
    return explain(model.train_step, x, y, None)


def classifier():
    return keras.Sequential(
        [
            keras.layers.Embedding(10, 8, input_length=4),
            keras.layers.LSTM(8),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(1, name="head"),
        ]
    )


def custom_loop(inner, scales=True, unscales=True):
    model = classifier()
    optimizer = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=1024)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - y))
            target = optimizer.get_scaled_loss(loss) if scales else loss
        gradients = tape.gradient(target, model.trainable_variables)
        gradients = optimizer.get_unscaled_gradients(gradients) if unscales else gradients
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return explain(step, TOKENS, TARGETS)


def fitted(model, x):
    model.compile("adam", "mse")
    model.fit(x, TARGETS, verbose=0)
    return explain(model, x, TARGETS)


TOKENS = np.random.default_rng(0).integers(10, size=(32, 4))
TARGETS = (TOKENS[:, :1] / 10).astype("float32")

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    rescaled = [keras.layers.Rescaling(1e-4, name="rescale"), keras.layers.Dense(1)]
    results = {
        "right": custom_loop(keras.optimizers.Adam()),
        "right_legacy": custom_loop(keras.optimizers.legacy.Adam()),
        "not_scaled": custom_loop(keras.optimizers.Adam(), scales=False),
        "not_unscaled": custom_loop(keras.optimizers.legacy.SGD(), unscales=False),
        "neither": custom_loop(keras.optimizers.SGD(), scales=False, unscales=False),
        "fit": fitted(classifier(), TOKENS),
        "fit_overflow": fitted(keras.Sequential(rescaled), 1e4 * TOKENS),
        "deepxde_655": deeponet(655),
        "deepxde_656": deeponet(656),
    }
    print(json.dumps({name: [vars(f) for f in findings] for name, findings in results.items()}))
