"""What `record` adds to tracing and compiling ResNet-50's step."""

import gc
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

import probe
from bench.results import Row
from probe._core.timing import estimate, interleave, timed


def first_call(rounds: int) -> Iterator[Row]:
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3))
    optimizer = keras.optimizers.SGD(1e-9)
    optimizer.build(model.trainable_variables)
    x = tf.random.normal((2, 32, 32, 3))

    def contender(is_watched: bool, jit: bool) -> Callable[[], float]:
        def step(x: tf.Tensor, watcher: probe.Probe | None) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True)[:, 0])
            gradients = tape.gradient(loss, model.trainable_variables)
            if watcher:
                watcher.record(gradients, loss=loss)
            optimizer.apply(gradients, model.trainable_variables)

        def trace_and_run() -> float:
            gc.collect()
            with probe.Probe(model) as watcher:
                fresh = tf.function(lambda x: step(x, is_watched and watcher), jit_compile=jit)
                return timed(lambda: fresh(x))()

        return trace_and_run

    for mode in ("graph", "jit"):
        contenders = {str(watched): contender(watched, mode == "jit") for watched in (False, True)}
        times = interleave(contenders, seconds=0, min_rounds=rounds)
        added, note = estimate(times["True"] / times["False"] - 1), f"of {times['False'][-1]:.1f} s"
        yield Row(
            "tracing", f"probe, ResNet-50's first call, {mode}", added, "%", note, at_most=0.1
        )
