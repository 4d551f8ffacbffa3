"""Callback: recording Keras's `fit`."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import keras

from probe._attach import frameworks
from probe._attach.fit import FitWatch
from probe._core.frameworks import refuse_unless_tensorflow
from probe._keras import keras_parts
from probe._recording.options import Activations, Folder, check_options
from probe._run import Run


class Callback(keras_parts.Keras2Callback, keras.callbacks.Callback):
    """Records every step of `model.fit`, in Keras 3 or Keras 2. It takes `Probe`'s options.

    stop_on_error: end the fit once training is being harmed.
    explain: catch the first step that does harm, replay it to find the cause, and save both.
    logs: add `grad_norm`, `loss_scale` and `skipped_steps` to each epoch's logs.

    Fitting the same model again with the same callback continues the run.
    """

    async_safe = True

    def __init__(
        self,
        *,
        logdir: Folder | None = None,
        target: str | None = None,
        scale: str | None = None,
        activations: Activations = False,
        every: int = 1,
        first_step: int | None = None,
        stop_on_error: bool = False,
        tensorboard: Folder | None = None,
        explain: bool = False,
        weights: bool = False,
        logs: bool = False,
    ) -> None:
        super().__init__()
        if "tf_keras" not in sys.modules:  # otherwise only the model can tell
            frameworks.instrument_for(backend := keras.backend.backend())
            if explain:
                refuse_unless_tensorflow("explain=True", backend)
        self._options = check_options(
            logdir=logdir,
            target=target,
            scale=scale,
            activations=activations,
            every=every,
            first_step=first_step,
            stop_on_error=stop_on_error,
            tensorboard=tensorboard,
            weights=weights,
        )
        self._explains, self._adds_logs = explain, logs
        self._fit: FitWatch | None = None

    def history(self, optimizer: Any = None) -> Run:
        """Every step so far. Where a `train_step` has several optimizers, say which."""
        if self._fit is None:
            raise RuntimeError("this Callback has no history: pass it to model.fit first")
        return self._fit.history(optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.end()
        if self._fit is None or not self._fit.can_continue(self.model, self.params):
            self._fit = FitWatch(self.model, self._options, self._explains, self.params)
            weakref.finalize(self, self._fit.session.pipeline.close_soon).atexit = False
        self._fit.begin(self.params)
        if self._adds_logs:
            self._fit.add_to_logs()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.expect_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None and self._adds_logs:
            self._fit.update_logs(epoch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.begin_evaluation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.end_evaluation(logs)

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.finish()
