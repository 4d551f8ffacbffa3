"""A step under probe's scaler, recorded or not, against an unwatched one under Keras's."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

import probe
from bench import models
from bench.results import Row
from probe._core.timing import estimate, interleave
from probe._overhead.measure import timed_on_device
from probe._overhead.upkeep import Upkeep

_CEILINGS = {"graph": 1.0, "jit": 0.8}
_KERAS, _CONTROL, _ALONE, _RECORDED = "Keras's", "Keras's again", "probe's", "probe's, recording"
_NO_SCALER = "no scaler"  # the least that any scaler's step could take


def _step(
    workload: models.Workload, optimizer: Any, watcher: probe.Probe | None, mode: str
) -> Callable[[], float]:
    model, x, y = workload[0], tf.constant(workload[1]), tf.constant(workload[2])
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=mode == "jit")
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = entropy(y, model(x, training=True))
            scaled = optimizer.scale_loss(loss)
        grads = tape.gradient(scaled, model.trainable_variables)
        if watcher:
            watcher.record(grads, loss=loss)
        optimizer.apply(grads, model.trainable_variables)
        return loss

    run = timed_on_device(lambda: step(x, y))
    for _ in range(3):
        run()
    return run


def step_time(model: str, mode: str, seconds: float) -> Iterator[Row]:
    keras.mixed_precision.set_global_policy("float32")
    with tempfile.TemporaryDirectory() as logdir, contextlib.ExitStack() as stack:
        steps, watcher = {}, None
        for name in (_KERAS, _CONTROL, _NO_SCALER, _ALONE, _RECORDED):
            keras.utils.set_random_seed(0)
            workload = models.MODELS[model]()
            package = keras.optimizers if name in (_KERAS, _CONTROL) else probe
            optimizer = keras.optimizers.Adam(1e-7)
            if name != _NO_SCALER:
                optimizer = package.LossScaleOptimizer(optimizer)
            if name == _RECORDED:
                watcher = stack.enter_context(probe.Probe(workload[0], optimizer, logdir=logdir))
            steps[name] = _step(workload, optimizer, watcher, mode)
        upkeep, recorded = Upkeep(watcher._session.pipeline), steps[_RECORDED]
        steps[_RECORDED] = lambda: upkeep.after_step(recorded())
        times = interleave(steps, seconds=seconds, min_rounds=5)
        times[_RECORDED] += upkeep.seconds_per_step()

    section, base = f"{model}, {mode}", (times[_KERAS] + times[_CONTROL]) / 2
    yield Row(section, _KERAS, estimate(base * 1e3), "ms", f"{len(base):,} rounds")
    yield Row(section, _CONTROL, estimate(times[_CONTROL] / times[_KERAS]))
    for name in (_NO_SCALER, _ALONE):
        yield Row(section, name, estimate(times[name] / base))
    ceiling = _CEILINGS[mode] if model == "mlp" else None
    yield Row(section, _RECORDED, estimate(times[_RECORDED] / base), at_most=ceiling)
