"""Keras's backend is chosen at import, so JAX needs a process of its own."""

import json
from pathlib import Path

import keras
import tensorflow as tf

import probe
from tests.processes import ROOT, python
from tests.scaler import uses
from tests.scaler.steps import descend, scale_of


def scales_on_tensorflow():
    w, optimizer = tf.Variable([0.0]), probe.LossScaleOptimizer(keras.optimizers.SGD(0.0))

    @tf.function
    def step(size, offset):
        def loss():
            return tf.reduce_sum(tf.cast(tf.cast(w, tf.float16), tf.float32) * size) + offset

        descend(optimizer, [w], loss)

    scales = []
    for size, offset in zip(*uses.uneven_run(), strict=True):
        step(tf.constant(size), tf.constant(offset))
        scales.append(scale_of(optimizer))
    return scales


def test_the_scaler_on_jax_with_no_tensorflow():
    scales = scales_on_tensorflow()
    assert len(set(scales)) > 15
    python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_jax.py")),
        cwd=ROOT,
        KERAS_BACKEND="jax",
        JAX_NUM_CPU_DEVICES="2",
        SCALES=json.dumps(scales),
    )
