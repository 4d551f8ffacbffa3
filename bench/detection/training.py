"""Training a case: under probe, or under TensorFlow's own check."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import probe
from bench.detection import models
from bench.detection.cases import Case
from probe._attach.script import ScriptWatch
from probe._recording.options import check_options


def watched(case: Case) -> tuple[list[probe.Run], list[probe.Finding]]:
    """The job's runs, and its findings: the worst first, and then the earliest."""
    with tempfile.TemporaryDirectory() as logdir:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            _WAYS[case.way](case, _trainer(case), logdir)
        runs = probe.runs(logdir)
        found = [finding for run in runs for finding in run.findings()]
    order = ("error", "warning", "note")
    if len(runs) > 1:
        found.sort(
            key=lambda f: (order.index(f.severity), case.steps if f.step is None else f.step)
        )
    return runs, found


def is_stopped(case: Case) -> bool:
    """By `enable_check_numerics`, which names the op that gave an inf or a NaN."""
    tf.debugging.enable_check_numerics()
    try:
        step = tf.function(_trainer(case).step)
        for batch in zip(*models.data(case), strict=True):
            try:
                step(*batch)
            except tf.errors.InvalidArgumentError as error:
                return "Detected Infinity or NaN" in error.message
    finally:
        tf.debugging.disable_check_numerics()
    return False


def _trainer(case: Case) -> models.Trainer:
    keras.utils.set_random_seed(case.seed)
    keras.mixed_precision.set_global_policy(case.policy)
    return models.Trainer(case)


def _by_callback(case: Case, trainer: models.Trainer, logdir: str) -> None:
    model, loss = trainer, None
    if len(trainer.parts) == 1:  # with Keras's own step
        model, loss = trainer.parts[0], keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(trainer.steppers[0], loss, auto_scale_loss=False, jit_compile=False)
    batches = tf.data.Dataset.from_tensor_slices(models.data(case))
    callback = probe.Callback(logdir=logdir, explain=case.explains)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[callback])


def _by_loop(case: Case, trainer: models.Trainer, logdir: str) -> None:
    with contextlib.ExitStack() as stack:
        watchers = [
            stack.enter_context(probe.Probe(part, stepper, logdir=logdir))
            for part, stepper in zip(trainer.parts, trainer.steppers, strict=True)
        ]

        def record(number: int, gradients: Any, loss: Any) -> None:
            watchers[number].record(gradients, loss=loss)

        step = tf.function(lambda x, y, weights: trainer.step(x, y, weights, record))
        _loop(case, watchers[0].watch(step) if case.explains else step)


def _by_script(case: Case, trainer: models.Trainer, logdir: str) -> None:
    """As `probe run` attaches, without a process for each case."""
    watch = ScriptWatch("tensorflow", check_options(logdir=logdir), case.explains)
    watch.watch(keras)
    error = None
    try:
        _loop(case, tf.function(trainer.step))
    except tf.errors.InvalidArgumentError as raised:
        error = raised
    watch.finish(error)


def _loop(case: Case, step: Callable[..., Any]) -> None:
    for batch in zip(*models.data(case), strict=True):
        step(*map(tf.constant, batch))


_WAYS = {"callback": _by_callback, "loop": _by_loop, "script": _by_script}
