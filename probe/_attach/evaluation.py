"""Checking a Keras model as it evaluates and predicts, beside the steps that train it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from probe._attach import checks
from probe._attach.catching.batches import Borrower, as_arguments
from probe._attach.catching.catcher import Catcher
from probe._attach.session import Session
from probe._explain import explain_recorded
from probe._tf.private import accesses, functions
from probe._tf.private.variables import handles_of

_BATCHES_KEPT = 32


class Evaluation:
    """One pass over validation data. With a `catcher`, its first batches are kept for a replay."""

    def __init__(self, session: Session, catcher: Catcher | None, model: Any) -> None:
        self._session, self._catcher, self._model = session, catcher, model
        self._batches: list[tuple[Any, ...]] = []

    def keep_batches(self) -> Callable[[], None]:
        """Gives the call that stops it."""
        model, function = self._model, self._model.test_function
        if self._catcher is None or function is None:
            return lambda: None
        borrower = Borrower(model)

        def test(batches: Any) -> Any:
            is_local = not isinstance(batches, tf.distribute.DistributedIterator)
            if is_local and len(self._batches) < _BATCHES_KEPT:
                taken, batches = borrower.borrow(batches)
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
                if self._catcher:
                    self._catcher.look()
                    explain_inference(self._session, self._catcher, self._model, self._batches)
                checks.check_state(self._session, run, self._model)
                checks.report_evaluation(self._session, run)


def finish_fit(session: Session, catcher: Catcher | None, model: Any) -> None:
    if catcher:
        last = catcher.last_batch(model)
        catcher.finish(model)
        if last:
            explain_inference(session, catcher, model, [last[:1]])
    if (run := session.instrument.run_of(model.optimizer)) is not None:
        checks.check_state(session, run, model)


def explain_inference(
    session: Session, catcher: Catcher, model: Any, batches: list[tuple[Any, ...]]
) -> None:
    """Replay the first of these batches that gives inf or NaN, if any does."""
    pipeline, run = session.pipeline, session.instrument.run_of(model.optimizer)
    if run is None or checks.has_failed(session, run):
        return
    with catcher.replaying():
        with _variables_kept(model):
            is_finite = _finiteness_check(model)
            batch = next((batch for batch in batches if not is_finite(*batch)), None)
        if batch is not None:
            live = pipeline.runs[run]
            history, step = pipeline.catch_up(live.recent), live.next_step(0)
            found = explain_recorded(model, batch, at_step=step, history=history, training=False)
            pipeline.save_findings(run, [f for f in found if f.severity == "error"])


def _finiteness_check(model: Any) -> Callable[..., bool]:
    @functools.partial(tf.function, autograph=False, jit_compile=model.jit_compile or None)
    def all_finite(x: Any, *targets: Any) -> tf.Tensor:
        outputs = functions.python_body(model.predict_step)((x,))
        results = [outputs, model.compute_loss(x, targets[0], outputs) if targets else None]
        floats = (t for t in tf.nest.flatten(results) if tf.is_tensor(t) and t.dtype.is_floating)
        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(t)) for t in floats])

    def check(*batch: Any) -> bool:
        try:
            return bool(all_finite(*batch))
        except Exception:  # a model with a train_step of its own need not predict at all
            return True

    return check


@contextlib.contextmanager
def _variables_kept(model: Any) -> Iterator[None]:
    """Inference may move seeds, and a loss its metrics."""
    variables = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
    kept = [(handle, accesses.read(handle)) for v in variables for handle in handles_of(v)]
    try:
        yield
    finally:
        for handle, value in kept:
            accesses.write(handle, value)
