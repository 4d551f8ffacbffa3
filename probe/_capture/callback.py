"""Callback: recording Keras's `fit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from probe._capture.catcher import Catcher
from probe._capture.optimizers import OptimizerWatch
from probe._capture.session import Session
from probe._recording.options import Activations, Folder, check_options
from probe._run import Run
from probe._tf.private import keras_parts


class Callback(keras_parts.Keras2Callback, keras.callbacks.Callback):
    """Records every step of `model.fit`, in Keras 3 or Keras 2. It takes `Probe`'s options.

    stop_on_error: end the fit once training is being harmed.
    explain: when an error first shows, replay a step to find its cause, and save that with the run.

    Fitting the same model again with the same callback continues the run.
    """

    async_safe = True

    def __init__(
        self,
        *,
        logdir: Folder | None = None,
        target: str = "float16",
        activations: Activations = False,
        every: int = 1,
        first_step: int = 0,
        stop_on_error: bool = False,
        tensorboard: Folder | None = None,
        explain: bool = False,
    ) -> None:
        super().__init__()
        self._options = check_options(
            logdir=logdir,
            target=target,
            activations=activations,
            every=every,
            first_step=first_step,
            stop_on_error=stop_on_error,
            tensorboard=tensorboard,
        )
        self._explains = explain
        self._fit: _Fit | None = None

    def history(self, optimizer: Any = None) -> Run:
        """Every step so far. Where a `train_step` has several optimizers, say which."""
        if self._fit is None:
            raise RuntimeError("this Callback has no history: pass it to model.fit first")
        return self._fit.history(optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.detach()
        if self._fit is None or self._fit.session.model is not self.model:
            self._fit = _Fit(Session(self._options, self.model, raises=False), self._explains)
        self._fit.attach()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.expects_step = True

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.finish()


class _Fit:
    """Stands in for the model's train function during a fit."""

    def __init__(self, session: Session, explains: bool) -> None:
        self.session = session
        self.expects_step = False
        self._optimizers = OptimizerWatch(session)
        self._catcher = Catcher(session, self._optimizers) if explains else None
        self._train_function: Callable[..., Any] | None = None
        self._restore_train_step: Callable[[], object] = lambda: None

    def attach(self) -> None:
        session, model = self.session, self.session.model
        session.open()
        self._optimizers.is_active = False
        with session.warn.on_failure("attach to the model"):
            for package in keras_parts.loaded_packages():
                self._optimizers.watch(package)
                if self._catcher:
                    self._catcher.watch(package)
            if keras_parts.has_stock_train_step(model):
                session.taps.channel = self._optimizers.channel_of(model.optimizer)
            self._restore_train_step = keras_parts.forget_train_step_traces(model)
            model.make_train_function(force=True)
            self._train_function, model.train_function = model.train_function, self._train

    def finish(self) -> None:
        if self._catcher:
            self._catcher.finish()
        self.detach()

    def detach(self) -> None:
        self.session.close()
        if self._train_function is not None:
            self._train_function = None
            self._restore_train_step()
            self.session.model.make_train_function(force=True)

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        model = self.session.model
        if not self.expects_step or self._train_function is None:
            # The fit ended in an exception, which no callback is told of.
            self.detach()
            return model.train_function(*args, **kwargs)
        self.expects_step = False
        if self.session.options.stop_on_error and self.session.errors():
            model.stop_training = True
        self._optimizers.is_active = True
        try:
            logs = self._train_function(*args, **kwargs)
        except (StopIteration, tf.errors.OutOfRangeError):
            raise  # the end of an epoch
        except BaseException:
            self.detach()
            raise
        finally:
            self._optimizers.is_active = False
        if not self._optimizers.steps_seen:
            self.session.warn("unseen", "nothing is recorded: train_step uses no Keras optimizer")
        return logs

    def history(self, optimizer: Any) -> Run:
        channels = self._optimizers.channels
        if optimizer is not None and optimizer not in channels:
            raise ValueError(f"{optimizer!r} has applied no gradients under this Callback")
        if not self.session.recorder.channels:
            raise RuntimeError("this Callback has no history: no Keras optimizer applied a step")
        own = self.session.model.optimizer if optimizer is None else optimizer
        return self.session.history(channels.get(own, 0) if own is not None else 0)
