import keras
import numpy as np
import tensorflow as tf

MODES = ["eager", "graph", "jit"]


def compiled(step, mode, **options):
    return step if mode == "eager" else tf.function(step, jit_compile=mode == "jit", **options)


def small_model(k=keras, policy="mixed_float16"):
    k.mixed_precision.set_global_policy(policy)
    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(8, "relu", name="hidden"), k.layers.Dense(1, name="head")]
    return k.Sequential([k.Input((4,)), *layers], name="net")


def data(rows=32):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, x.sum(1, keepdims=True) / 4


def tape_step(model, optimizer, watcher, loss_fn=None):
    """Gives the loss and the scaled gradients."""

    def step(x, y):
        with tf.GradientTape() as tape:
            out = model(x, training=True)
            mse = lambda: tf.reduce_mean(tf.square(tf.cast(out, tf.float32) - y))  # noqa: E731
            loss = loss_fn(y, out) if loss_fn else mse()
            scaled = optimizer.scale_loss(loss)
        grads = tape.gradient(scaled, model.trainable_variables)
        if watcher:
            watcher.record(grads, loss=loss)
        optimizer.apply(grads, model.trainable_variables)
        return loss, grads

    return step


def weight_bytes(model):
    return [weight.tobytes() for weight in model.get_weights()]
