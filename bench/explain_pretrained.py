"""Time `probe.explain` on a pretrained model's step, or inside a small LSTM's `fit`.

python -m bench.explain_pretrained lstm|t5-small|all-MiniLM-L6-v2|...

Everything is under mixed_float16, which breaks T5. From step 5, the LSTM is given too large inputs.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

import probe
from bench import pretrained


class ProgressClock(io.StringIO):
    first_line = float("nan")

    def write(self, text: str) -> int:
        if "probe.explain" in text and np.isnan(self.first_line):
            self.first_line = time.perf_counter()
        return super().write(text)


def explain_step(name: str) -> Callable[[], Any]:
    model = pretrained.load(name)
    loss, variables = pretrained.loss_of(model), model.trainable_variables
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam(1e-4))
    optimizer.inner_optimizer.build(variables)

    def step(batch: pretrained.Batch) -> Any:
        with tf.GradientTape() as tape:
            value = loss(batch)
            scaled = optimizer.get_scaled_loss(value)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(scaled, variables))
        optimizer.apply_gradients(
            (g, v) for g, v in zip(gradients, variables, strict=True) if g is not None
        )
        return value

    return functools.partial(probe.explain, step, pretrained.batches(name)[0])


def fit_lstm() -> Any:
    layers = tf_keras.layers
    model = tf_keras.Sequential([layers.LSTM(64, input_shape=(100, 8)), layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(640, 100, 8)).astype("float32")
    y = x[:, -1, :1].copy()
    x[160:] *= 1e5
    with tempfile.TemporaryDirectory() as logdir:
        callback = probe.Callback(logdir=logdir, explain=True)
        model.fit(x, y, callbacks=[callback], shuffle=False, verbose=0)
        return probe.load(logdir).findings()


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["lstm", *pretrained.MODELS])
    name = parser.parse_args().model
    tf_keras.utils.set_random_seed(0)
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    call = fit_lstm if name == "lstm" else explain_step(name)

    before, started = peak_gigabytes(), time.perf_counter()
    with contextlib.redirect_stderr(ProgressClock()) as clock:
        findings = call()
    seconds = time.perf_counter() - started
    print(f"{clock.getvalue()}\n{findings}")
    print(
        f"{name}: {seconds:.1f} s, first progress line at {clock.first_line - started:.1f} s, "
        f"peak memory {peak_gigabytes():.2f} GB ({before:.2f} GB before the call)"
    )


if __name__ == "__main__":
    main()
