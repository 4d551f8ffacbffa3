"""One Callback's watch over one model's fits."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from probe._attach.catching.catcher import Catcher
from probe._attach.evaluation import Evaluation, finish_fit
from probe._attach.session import Session
from probe._attach.train_function import WatchedTrainFunction
from probe._core.warn import logger
from probe._recording.options import Options
from probe._recording.ring import NO_RUN
from probe._run import Run
from probe._tf.instrument import Instrument
from probe._tf.private import keras_parts

# A model's Callbacks take turns with one instrument, since a trace serves only its own.
_instruments: weakref.WeakSet[Instrument] = weakref.WeakSet()


class FitWatch:
    """`fit`, in its methods, is any object that the callbacks of one fit share."""

    def __init__(self, model: Any, options: Options, explains: bool, fit: object) -> None:
        self.expects_step = False
        self._model, self._fit = model, fit
        traced = getattr(model.train_function, "instruments", [])
        free = (i for i in [*traced, *_instruments] if i not in self._taken(fit))
        self._instrument: Instrument = next(
            (i for i in free if i.model is model and i.activations == options.activations), None
        ) or Instrument(model, options.activations, follows_optimizers=True)
        _instruments.add(self._instrument)
        self.session = Session(options, self._instrument)
        self.session.pipeline.raises = False  # a fit has a gentler way to stop
        self._catcher = Catcher(self.session) if explains else None
        self._function: WatchedTrainFunction | None = None
        self._evaluation: tuple[Evaluation, Callable[[], None]] | None = None

    def can_continue(self, model: Any, fit: object) -> bool:
        return model is self._model and self._instrument not in self._taken(fit)

    def _taken(self, fit: object) -> list[Instrument]:
        """Those that other Callbacks of this fit are using."""
        return [other._instrument for other in self._others() if other._fit is fit]

    def _others(self) -> list[FitWatch]:
        wrappers = getattr(self._model.train_function, "wrappers", [])
        return [wrapper for wrapper in wrappers if isinstance(wrapper, FitWatch)]

    def begin(self, fit: object) -> None:
        model, instrument = self._model, self._instrument
        self._fit, self.expects_step = fit, False
        for other in self._others():
            if other._fit is not fit:
                other.end()
        self.session.open(_while_fitting())
        if self._catcher:
            self._catcher.start()
        with instrument.warn.on_failure("attach to the model"):
            assert instrument.optimizers is not None
            instrument.recorder.tap_run = NO_RUN
            if keras_parts.has_stock_train_step(model):
                instrument.recorder.tap_run = instrument.optimizers.run_of(model.optimizer)
                self.session.pipeline.begin(instrument.recorder.tap_run)
            function = model.train_function
            if instrument not in getattr(function, "instruments", []):
                wrappers = getattr(function, "wrappers", [])
                function = WatchedTrainFunction(model, [*self._taken(fit), instrument])
                function.wrappers = wrappers
            function.wrappers.append(self)
            self._function = function

    def begin_evaluation(self) -> None:
        evaluation = Evaluation(self.session, self._catcher, self._model)
        self._evaluation = evaluation, evaluation.keep_batches()

    def end_evaluation(self, logs: Any) -> None:
        if self._evaluation:
            (evaluation, stop), self._evaluation = self._evaluation, None
            stop()
            evaluation.conclude(logs)

    def finish(self) -> None:
        """For a fit that has come to its end."""
        if self._function is not None:
            finish_fit(self.session, self._catcher, self._model)
            if self.session.options.stop_on_error and self.session.pipeline.errors():
                logger.error("probe: %s", self.session.pipeline.stop_error())
        self.end()

    def end(self) -> None:
        if self._catcher:
            self._catcher.abandon()
        if self._evaluation:
            self._evaluation[1]()
        if self._function is not None:
            self._function.wrappers.remove(self)
            self._function = None
        self.session.close()

    def __call__(self, train: Callable[[Any], Any], batches: Any) -> Any:
        pipeline = self.session.pipeline
        if not self.expects_step:
            self.end()  # the fit ended in an exception, which no callback is told of
            return train(batches)
        self.expects_step = False
        if pipeline.options.stop_on_error and pipeline.errors():
            self._model.stop_training = True
        try:
            logs = (
                self._catcher.train(self._model, train, batches)
                if self._catcher
                else train(batches)
            )
        except (StopIteration, tf.errors.OutOfRangeError):
            raise  # the end of an epoch
        except BaseException as error:
            if self._catcher and isinstance(error, Exception):
                self._catcher.look()
            self.end()
            raise
        if not self._instrument.recorder.steps_launched:
            message = "nothing is recorded: train_step uses no Keras optimizer"
            self._instrument.warn("unseen", message)
        return logs

    def history(self, optimizer: Any) -> Run:
        assert self._instrument.optimizers is not None
        runs, recorded = self._instrument.optimizers.runs, self.session.pipeline
        known = recorded.catch_up(lambda: list(recorded.runs))
        if optimizer is not None and runs.get(optimizer) not in known:
            raise ValueError(f"{optimizer!r} has applied no gradients under this Callback")
        if not known:
            raise RuntimeError("this Callback has no history: no Keras optimizer applied a step")
        own = self._model.optimizer if optimizer is None else optimizer
        run = runs.get(own) if own is not None else None
        return self.session.history(run if run in known else known[0])


def _while_fitting() -> Callable[[], bool]:
    """Whether the `fit` that is calling us has yet to end. No callback hears of an exception."""
    thread = threading.get_ident()

    def fits(frame: FrameType | None) -> Iterator[int]:
        """Not the frames themselves, which would keep a fit's data and callbacks alive."""
        while frame is not None:
            if frame.f_code.co_name == "fit" and "train_function" in frame.f_code.co_names:
                yield id(frame)
            frame = frame.f_back

    ours = next(fits(inspect.currentframe()), None)
    if ours is None:
        return lambda: True  # a loop of the user's own is calling the callbacks
    return lambda: ours in fits(sys._current_frames().get(thread))
