"""On a GPU, float32 products default to TF32, which is no reference to hold float16 against."""

import keras
import numpy as np
import tensorflow as tf

import probe


def kinds_found_on(device):
    """Features near 3,000, whose differences carry the signal. float16 keeps steps of 2 there."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    x = (3000 + 0.25 * np.random.default_rng(0).normal(size=(32, 8))).astype("float32")
    with tf.device(device):
        differences = keras.layers.Dense(8, kernel_initializer="zeros", trainable=False)
        head = keras.layers.Dense(8, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((8,)), differences, head])
        identity, no_bias = np.eye(8), np.zeros(8)
        model.set_weights([identity - np.roll(identity, 1, 0), no_bias, identity, no_bias])
        model.compile("sgd", "mse", jit_compile=False)
        return [found.kind for found in probe.explain(model, x, np.zeros_like(x), progress=False)]


def test_explain_replays_in_true_float32(gpu):
    on_gpu = kinds_found_on("/GPU:0")
    assert "gemm" in {event.detail for event in gpu.take()}
    assert on_gpu == kinds_found_on("/CPU:0") != []
    assert tf.config.experimental.tensor_float_32_execution_enabled()
