"""A model that overflows partway through its training: caught, and then mended."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import probe
from probe._core.warn import logger

_STEPS, _BATCH, _WIDTH, _FIRST_LARGE = 60, 32, 16, 25
_CATCH = f"""\
1. Catch the failing step

A mixed_float16 model trains well, until at step {_FIRST_LARGE} its data comes in other units.

>>> model.fit(x, y, callbacks=[probe.Callback(explain=True)])"""
_MEND = """
2. Mend the model

>>> run.failure.restore(model, model.optimizer)
>>> plan = probe.plan(model, *run.failure.batch)"""


class RootMeanSquareNorm(keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x / tf.sqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True))


def show(logdir: Path | None) -> None:
    model = _model()
    x = np.random.default_rng(0).standard_normal((_STEPS * _BATCH, _WIDTH), np.float32)
    y = np.tanh(x[:, :1] - x[:, 1:2])
    x[_FIRST_LARGE * _BATCH :] *= 1000

    print(_CATCH, flush=True)
    run = _fit(model, x, y, logdir=logdir, explain=True)
    assert run.failure is not None
    print(
        f"\n{run.findings()}\n\nSaved: step {run.failure.step}'s batch, and the weights before it."
    )

    print(_MEND, flush=True)
    run.failure.restore(model, model.optimizer)
    plan = probe.plan(model, *run.failure.batch)
    print(
        f"\n{plan}\n\n>>> plan.apply(model)  # and go on from step {run.failure.step}", flush=True
    )
    plan.apply(model)
    rest = slice(run.failure.step * _BATCH, None)
    mended = _fit(model, x[rest], y[rest])
    print(f"\nThe last loss is {mended.loss[-1]:.2g}. Unmended, it was {run.loss[-1]:.2g}.")
    print(mended.findings())


def _model() -> keras.Model:
    keras.utils.set_random_seed(0)
    policy = "mixed_float16"
    layers = [
        keras.layers.Dense(64, name="embed", dtype=policy),
        RootMeanSquareNorm(name="norm", dtype=policy),
        keras.layers.Dense(64, "relu", name="hidden", dtype=policy),
        keras.layers.Dense(1, name="head", dtype=policy),
    ]
    model = keras.Sequential([keras.Input((_WIDTH,)), *layers], name="demo")
    model.compile(probe.LossScaleOptimizer(keras.optimizers.Adam(3e-3)), "mse", jit_compile=False)
    return model


def _fit(model: keras.Model, x: np.ndarray, y: np.ndarray, **options: Any) -> probe.Run:
    callback, level = probe.Callback(**options), logger.level
    logger.setLevel(logging.CRITICAL)  # the findings are printed afterwards
    try:
        model.fit(x, y, batch_size=_BATCH, shuffle=False, verbose=0, callbacks=[callback])
    finally:
        logger.setLevel(level)
    return callback.history()
