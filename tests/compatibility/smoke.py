"""Trains every way with the installed probe, checks the counts, and prints what it found."""

import platform
import tempfile
import warnings

import keras
import numpy as np
import tensorflow as tf

import probe
from probe._tf import routes

warnings.filterwarnings("error", "probe: could not")
X = np.random.default_rng(0).standard_normal((16, 4), np.float32)


def compiled_model(**options):
    keras.mixed_precision.set_global_policy("mixed_float16")
    layers = [keras.layers.Dense(8, "tanh", name="hidden"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "mse", **options)
    return model


def check_tape(compile_step):
    model = compiled_model()
    watcher = probe.Probe(model, activations=True)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x)) * 1e-5
        gradients = tape.gradient(loss, model.trainable_variables)
        watcher.record(gradients)
        return gradients

    step = compile_step(step)
    gradients = [step(tf.constant(X)) for _ in range(3)][-1]
    run = watcher.history()
    assert run["act_grad/hidden"].size.tolist() == [128] * 3
    for name, stats in zip(run.names[-4:], probe.scan(gradients), strict=True):
        assert np.array_equal(run[name].histogram[-1], stats.histogram)
        assert run[name].subnormal[-1] == stats.subnormal


def check_fit(**options):
    with tempfile.TemporaryDirectory() as logdir:
        callbacks = [probe.Callback(logdir=logdir, activations=True)]
        compiled_model(**options).fit(X[:14], X[:14, 0], 4, verbose=0, callbacks=callbacks)
        assert probe.load(logdir)["act/hidden"].size.tolist() == [32, 32, 32, 16]


check_tape(lambda step: step)
check_tape(tf.function)
check_tape(tf.function(jit_compile=True))
check_fit(jit_compile=False, steps_per_execution=2)
check_fit(jit_compile=True)
assert "hidden" in probe.explain(compiled_model(), X * 1e6, X[:, :1])[0].where
used = [routes.TITLES[routes.choose("/CPU:0", jit=jit)[0]] for jit in (False, True)]
print(platform.python_version(), tf.__version__, keras.__version__, *used, sep=" | ")
