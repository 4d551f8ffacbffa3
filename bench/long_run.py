"""A long run of 200 real gradients: memory, bytes on disk, and the time to read and report it."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

import probe
from bench.record import recording
from bench.report_size import reports
from bench.results import Row, exactly
from probe._core.timing import estimate, timed

_BLOCKS, _WIDTH, _KEPT_STEPS = 100, 64, 16


def _real_gradients() -> list[list[tf.Variable]]:
    """From a few steps of a deep residual network. Training for every step would take hours."""
    keras.utils.set_random_seed(0)
    h = inputs = keras.Input((_WIDTH,))
    for _ in range(_BLOCKS):
        h = h + 0.1 * keras.layers.Dense(_WIDTH, "tanh")(h)
    model, optimizer, kept = keras.Model(inputs, h), keras.optimizers.SGD(0.01), []
    for _ in range(_KEPT_STEPS):
        x = tf.random.normal((32, _WIDTH))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x[:, ::-1]))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        kept.append([tf.Variable(gradient) for gradient in gradients])
    return kept


def _resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def long_run(steps: int) -> Iterator[Row]:
    gradients, tenth = _real_gradients(), steps // 10
    for has_logdir in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            with probe.Probe(logdir=folder if has_logdir else None) as watcher:
                calls = [tf.function(recording(watcher, step)) for step in gradients]
                first, *others = gradients[0]
                overflow = tf.function(recording(watcher, [tf.Variable(first / 0), *others]))
                for call in [*calls, overflow, *calls]:
                    call()
                marks = [(time.perf_counter(), _resident_megabytes())]
                for step in range(steps):
                    calls[step % len(calls)]()
                    if (step + 1) % tenth == 0:
                        marks.append((time.perf_counter(), _resident_megabytes()))
            (start, _), (early, early_memory), (end, late_memory) = marks[0], marks[1], marks[-1]
            case = f"{steps:,} steps, {'with' if has_logdir else 'no'} logdir"
            growth = exactly(late_memory - early_memory)
            yield Row("long run", f"{case}: memory growth after {tenth:,}", growth, "MB")
            ratio = exactly((end - start) / (early - start))
            yield Row("long run", f"{case}: time / time of the first {tenth:,}", ratio)
            if has_logdir:
                yield from _on_disk(Path(folder))
                yield from reports(Path(folder))


def _on_disk(folder: Path) -> Iterator[Row]:
    run = probe.load(folder)
    size = sum(path.stat().st_size for path in folder.glob("*/*"))
    each = exactly(size / len(run.steps) / len(run.names))
    yield Row("long run", "on disk, a tensor and step", each, "B", f"{run.dropped} dropped", 100)
    reads = [timed(lambda n=name: probe.load(folder)[n])() for name in run.names[::25]]
    yield Row("long run", "open the run and read one tensor", estimate(reads), "s", at_most=2)
