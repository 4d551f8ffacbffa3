"""Checking a Keras model as it evaluates and predicts, beside the steps that train it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from probe._attach import checks
from probe._attach.catching.batches import BatchPeeker, as_arguments
from probe._attach.catching.catcher import Catcher
from probe._attach.session import Session
from probe._core.warn import logger
from probe._tf.batch_data import none_if_optional
from probe._tf.private.forks import ForkError
from probe._tf.replay.apart import capture_apart
from probe._tf.replay.capture import Trace
from probe._tf.replay.explaining import explain_recorded, run_recorded

_BATCHES_KEPT = 32


class Evaluation:
    """One pass over validation data. Its first batches are kept for a replay."""

    def __init__(self, session: Session, catcher: Catcher, model: Any) -> None:
        self._session, self._catcher, self._model = session, catcher, model
        self._batches: list[tuple[Any, ...]] = []

    def keep_batches(self) -> Callable[[], None]:
        """Gives the call that stops it."""
        model, function = self._model, self._model.test_function
        if function is None:
            return lambda: None
        peeker = BatchPeeker(model)

        def test(batches: Any) -> Any:
            is_local = not isinstance(batches, tf.distribute.DistributedIterator)
            if is_local and len(self._batches) < _BATCHES_KEPT:
                taken, batches = peeker.peek(batches)
                self._batches += map(as_arguments, taken)
            return function(batches)

        def stop() -> None:
            if model.test_function is test:
                model.test_function = function

        model.test_function = test
        return stop

    def conclude(self, logs: Any) -> None:
        run = self._session.instrument.run_of(self._model.optimizer)
        with self._session.instrument.warn.on_failure("check an evaluation"):
            if run is not None and checks.is_nonfinite(logs):
                self._catcher.look()
                explain_inference(self._session, self._catcher, self._model, self._batches)
                checks.check_state(self._session, run, self._model)
                checks.report_evaluation(self._session, run)


def finish_fit(session: Session, catcher: Catcher, model: Any) -> None:
    last = catcher.last_batch(model)
    catcher.finish(model)
    if last:
        explain_inference(session, catcher, model, [last[:1]])
    checks.check_model(session, model)


def explain_inference(
    session: Session, catcher: Catcher, model: Any, batches: list[tuple[Any, ...]]
) -> None:
    """Replay the first of these batches that gives inf or NaN, if any does."""
    pipeline, run = session.pipeline, session.instrument.run_of(model.optimizer)
    if run is None or checks.has_failed(session, run):
        return
    with catcher.replaying():
        if trace := next(filter(_gives_non_finite, _inference_traces(model, batches)), None):
            live = pipeline.runs[run]
            history, step = pipeline.catch_up(live.recent), live.next_step(0)
            found = explain_recorded(trace, at_step=step, history=history)
            pipeline.save_findings(run, [f for f in found if f.severity == "error"])


def _inference_traces(model: Any, batches: list[tuple[Any, ...]]) -> Iterator[Trace]:
    """Batches of plain tensors share a trace, if their shapes are the same."""
    traces: dict[Any, Trace] = {}
    for index, batch in enumerate(batches):
        batch = tf.nest.map_structure(none_if_optional, batch)
        leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
        is_plain = all(isinstance(leaf, tf.Tensor) for leaf in leaves)
        key = tuple(map(tf.TensorSpec.from_tensor, leaves)) if is_plain else index
        if key not in traces:
            try:
                traces[key] = capture_apart(model, batch, training=False)
            except ForkError as error:  # a model with a train_step of its own need not predict
                logger.debug("the model's inference was not checked: %s", error)
                return
        yield dataclasses.replace(traces[key], arguments=leaves) if is_plain else traces[key]


def _gives_non_finite(trace: Trace) -> bool:
    step, result = run_recorded(trace, until="loss")
    tensors = (result.get(value) for value in (*step.returned, *step.model_outputs))
    return not all(tf.reduce_all(tf.math.is_finite(t)) for t in tensors if t is not None)
