"""One Callback's watch over one model's fits."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from probe._attach import checks, frameworks
from probe._attach.session import Session
from probe._attach.train_function import WatchedTrainFunction
from probe._core.warn import logger
from probe._keras import keras_parts
from probe._recording import jobs
from probe._recording.instrument import Instrument
from probe._recording.options import Options
from probe._recording.pipeline import Pipeline
from probe._recording.ring import NO_RUN
from probe._run import Run

if TYPE_CHECKING:
    from probe._attach.catching.catcher import Catcher

# A model's Callbacks take turns with one instrument, since a trace serves only its own.
_instruments: weakref.WeakSet[Instrument] = weakref.WeakSet()


class FitWatch:
    """`fit`, in its methods, is any object that the callbacks of one fit share."""

    def __init__(self, model: Any, options: Options, explains: bool, fit: object) -> None:
        if explains:
            keras_parts.require_tensorflow("explain=True", model)
        self.expects_step = self._has_stepped = False
        self._is_fitting: Callable[[], bool] = lambda: True
        self._model, self._fit = model, fit
        traced = getattr(model.train_function, "instruments", [])
        free = (i for i in [*traced, *_instruments] if i not in self._taken(fit))
        self._instrument: Instrument = next(
            (i for i in free if i.model is model and i.serves(options)), None
        ) or frameworks.instrument_for(frameworks.of(model))(
            model, options, follows_optimizers=True
        )
        _instruments.add(self._instrument)
        self.session = Session(options, self._instrument)
        self.session.pipeline.raises = False  # a fit has a gentler way to stop
        self._catcher: Catcher | None = self.session.new_catcher() if explains else None
        self._function: WatchedTrainFunction | None = None
        self._epoch_figures: tuple[int, dict[str, float]] | None = None
        self._evaluation: tuple[Any, Callable[[], None]] | None = None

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
        self._fit, self.expects_step, self._has_stepped = fit, False, False
        for other in self._others():
            if other._fit is not fit:
                other.end()
        self._is_fitting = _while_fitting()
        self.session.open(functools.partial(_is_alive, self._is_fitting, self.session.pipeline))
        if self._catcher:
            self._catcher.start()
        with instrument.warn.on_failure("attach to the model"):
            instrument.recorder.tap_run = NO_RUN
            if keras_parts.has_stock_train_step(model):
                instrument.recorder.tap_run = instrument.run_for(model.optimizer)
                self.session.pipeline.begin(instrument.recorder.tap_run)
            function = WatchedTrainFunction.of(model)
            if instrument not in function.instruments:
                function.remake([*self._taken(fit), instrument])
            function.wrappers.append(self)
            self._function = function

    def expect_step(self) -> None:
        self.expects_step = True
        if not self._has_stepped:
            self._has_stepped = True
            self.session.start_fit(self._model)

    def add_to_logs(self) -> None:
        """Ahead of all callbacks, since a logger may come before probe's in the list."""

        def end_epoch(method: Any, callbacks: Any, /, epoch: int, logs: Any = None) -> Any:
            if getattr(callbacks, "params", None) is self._fit:
                self.update_logs(epoch, logs)
            return method(callbacks, epoch, logs)

        self._epoch_figures = None
        for package in keras_parts.loaded_packages():
            self.session.patches.add(package.callbacks.CallbackList, "on_epoch_end", end_epoch)

    def update_logs(self, epoch: int, logs: Any) -> None:
        with self._instrument.warn.on_failure("add to the logs"):
            if not self._epoch_figures or self._epoch_figures[0] != epoch:
                self._epoch_figures = epoch, self._take_figures()
            if logs is not None:  # a metric of the user's keeps its name
                logs.update(self._epoch_figures[1] | logs)

    def _take_figures(self) -> dict[str, float]:
        """With several optimizers, each but the main one has its label before the names."""
        pipeline, figures = self.session.pipeline, dict[str, float]()
        known = pipeline.catch_up(lambda: list(pipeline.runs))
        for run in known:
            label = self._instrument.recorder.sites.runs[run].about["label"]
            prefix = "" if run == self._main_run(known) else f"{label}_"
            if run == self._main_run(known) or self._instrument.optimizer_of(run) is not None:
                figures |= {prefix + k: v for k, v in pipeline.take_epoch_figures(run).items()}
        return figures

    def _main_run(self, known: list[int]) -> int:
        run = self._instrument.run_of(self._model.optimizer)
        return run if run is not None and run in known else known[0]

    def begin_evaluation(self) -> None:
        if self._catcher:
            from probe._attach.evaluation import Evaluation  # it needs TensorFlow

            evaluation = Evaluation(self.session, self._catcher, self._model)
            self._evaluation = evaluation, evaluation.keep_batches()

    def end_evaluation(self, logs: Any) -> None:
        if self._evaluation:
            (evaluation, stop), self._evaluation = self._evaluation, None
            stop()
            evaluation.conclude(logs)
        else:
            checks.check_evaluation(self.session, self._model, logs)

    def finish(self) -> None:
        """For a fit that has come to its end."""
        if self._function is not None:
            if self._catcher:
                from probe._attach.evaluation import finish_fit

                finish_fit(self.session, self._catcher, self._model)
            else:
                checks.check_model(self.session, self._model)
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

    def __call__(self, train: Callable[..., Any], *arguments: Any) -> Any:
        pipeline = self.session.pipeline
        if not self.expects_step:
            self.end()  # the fit ended in an exception, which no callback is told of
            return train(*arguments)
        self.expects_step = False
        if pipeline.options.stop_on_error and pipeline.errors():
            self._model.stop_training = True
        try:
            logs = (
                self._catcher.train(self._model, train, *arguments)
                if self._catcher
                else train(*arguments)
            )
        except self._instrument.end_of_data:
            raise
        except BaseException as error:
            pipeline.note_death(error, is_in_step=True)
            if self._catcher and isinstance(error, Exception):
                self._catcher.finish(self._model)
            self.end()
            raise
        if not (self._instrument.runs or self._instrument.recorder.steps_launched):
            message = "nothing is recorded: train_step uses no Keras optimizer"
            self._instrument.warn("unseen", message)
        return logs

    def history(self, optimizer: Any) -> Run:
        runs, recorded = self._instrument.runs, self.session.pipeline
        if recorded.is_open:
            _is_alive(self._is_fitting, recorded)
        known = recorded.catch_up(lambda: list(recorded.runs))
        if optimizer is not None and runs.get(optimizer) not in known:
            raise ValueError(f"{optimizer!r} has applied no gradients under this Callback")
        if not known:
            raise RuntimeError("this Callback has no history: no Keras optimizer applied a step")
        return self.session.history(self._main_run(known) if optimizer is None else runs[optimizer])


def _is_alive(is_fitting: Callable[[], bool], pipeline: Pipeline) -> bool:
    """A fit that comes to its end closes the pipeline first."""
    if not (answer := is_fitting()) and pipeline.is_open:
        pipeline.note_death(jobs.uncaught() if not threading.main_thread().is_alive() else None)
    return answer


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
