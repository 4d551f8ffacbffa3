"""Gradients that float16 loses, and the loss scale that brings them back."""

from __future__ import annotations

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import probe
from probe._core.formats import TARGETS
from probe._core.tables import share, sparkline
from probe._core.text import table

_STEPS, _BATCH, _WIDTH = 300, 256, 16
_LOSS_WEIGHT = 1e-4
_WATCHED = "act_grad/prediction"
_INTRODUCTION = f"""
3. Scale for free

Another model's loss is weighted by {_LOSS_WEIGHT:g}, as a mean over millions of pixels would be.
Each row is the gradient on its way into the float16 model. Values left of the first bar become
zero there. probe.LossScaleOptimizer sets the scale from the same scan that records them."""


def show(logdir: Path | None) -> None:
    print(_INTRODUCTION)
    for title, is_scaled in (("Without loss scaling", False), ("With loss scaling", True)):
        run = _train(is_scaled, logdir)
        print(f"\n{title}\n{_progress(run)}\n\n{run.findings()}")


def _train(is_scaled: bool, logdir: Path | None) -> probe.Run:
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(64, "tanh", name="hidden", dtype="mixed_float16")
    head = keras.layers.Dense(1, name="head", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((_WIDTH,)), hidden, head], name="demo")
    optimizer = keras.optimizers.Adam(3e-3, epsilon=1e-12)
    if is_scaled:
        optimizer = probe.LossScaleOptimizer(optimizer)
    optimizer.build(model.trainable_variables)
    watcher = probe.Probe(model, optimizer, logdir=logdir, activations=True)

    def step(x: np.ndarray, y: np.ndarray) -> None:
        with tf.GradientTape() as tape:
            # Tapped in float32, so that its gradient is seen before the cast that loses it.
            prediction = watcher.tap(tf.cast(model(x), tf.float32), "prediction")
            loss = _LOSS_WEIGHT * tf.reduce_mean(tf.square(prediction - y))
            scaled = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_variables)
        watcher.record(gradients, loss=loss)
        optimizer.apply(gradients, model.trainable_variables)

    rng, compiled = np.random.default_rng(0), tf.function(step, autograph=False)
    with watcher:
        for _ in range(_STEPS):
            x = rng.standard_normal((_BATCH, _WIDTH), np.float32)
            compiled(x, x.mean(axis=1, keepdims=True))
    return watcher.history()


def _progress(run: probe.Run) -> str:
    history = run[_WATCHED]
    rows = [["step", "error", "scale", "underflow", "subnormal", "lost|  float16's range  |inf"]]
    for i in (0, 20, 80, _STEPS - 1):
        rows.append(
            [
                str(run.steps[i]),
                f"{run.loss[i] / _LOSS_WEIGHT:.2e}",
                f"2^{np.log2(run.loss_scale[i]):g}",
                share(history.underflow[i], history.size[i]),
                share(history.subnormal[i], history.size[i]),
                "   " + sparkline(history.histogram[i], TARGETS[run.target]),
            ]
        )
    return table(rows, ">>>>><")
