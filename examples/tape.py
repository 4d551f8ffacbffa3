"""A GradientTape step of your own: make a Probe, and call record."""

import keras
import numpy as np
import tensorflow as tf

import probe

keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01))
optimizer.build(model.trainable_variables)
watcher = probe.Probe(model, optimizer, logdir="runs/tape")


@tf.function(jit_compile=True)
def step(x: tf.Tensor, y: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        prediction = watcher.tap(tf.cast(model(x), tf.float32), "prediction")  # optional
        loss = tf.reduce_mean(tf.square(prediction - y))
        scaled = optimizer.scale_loss(loss)
    grads = tape.gradient(scaled, model.trainable_variables)
    watcher.record(grads, loss=loss)
    optimizer.apply(grads, model.trainable_variables)


for x in np.random.default_rng(0).standard_normal((50, 32, 8), np.float32):
    step(x, x.mean(axis=1, keepdims=True))
watcher.close()
print(watcher.history(), watcher.history().findings(), sep="\n\n")
