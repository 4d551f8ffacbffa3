"""What watching adds to a step's first call, which traces and compiles it."""

import gc
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

import probe
from bench.results import Row
from probe._core.timing import estimate, interleave, timed


def first_calls(rounds: int) -> Iterator[Row]:
    yield _first_call("ResNet50", rounds, activations=False, at_most=None)
    yield _first_call("MobileNetV2", rounds, activations=True, at_most=1.5)


def _first_call(name: str, rounds: int, *, activations: bool, at_most: float | None) -> Row:
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3))
    optimizer = keras.optimizers.SGD(1e-9)
    optimizer.build(model.trainable_variables)
    x = tf.random.normal((2, 32, 32, 3))

    def step(x: tf.Tensor, watcher: probe.Probe | None) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True)[:, 0])
        gradients = tape.gradient(loss, model.trainable_variables)
        if watcher:
            watcher.record(gradients, loss=loss)
        optimizer.apply(gradients, model.trainable_variables)

    def contender(is_watched: bool) -> Callable[[], float]:
        def trace_and_run() -> float:
            gc.collect()
            with probe.Probe(model, activations=activations and is_watched) as watcher:
                fresh = tf.function(lambda x: step(x, is_watched and watcher), jit_compile=True)
                return timed(lambda: fresh(x))()

        return trace_and_run

    contenders = {"unwatched": contender(False), "watched": contender(True)}
    times = interleave(contenders, seconds=0, min_rounds=rounds)
    title = f"{name}'s first call under XLA, with {'every layer' if activations else 'gradients'}"
    ratio, note = (
        estimate(times["watched"] / times["unwatched"]),
        f"of {times['unwatched'][-1]:.1f} s",
    )
    return Row("tracing", title, ratio, "x", note, at_most=at_most)
