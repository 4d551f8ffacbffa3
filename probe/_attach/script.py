"""Recording every optimizer in the process, for `probe run`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from probe._attach import checks, frameworks
from probe._attach.session import Session
from probe._attach.train_function import WatchedTrainFunction
from probe._core.frameworks import TORCH
from probe._recording.options import Options
from probe._run import Run
from probe._scaler.loading import import_scalers

Method = Callable[..., Any]


class ScriptWatch:
    """For the Keras packages on one framework."""

    def __init__(self, framework: str, options: Options, explains: bool) -> None:
        self._instrument = frameworks.instrument_for(framework)(
            None, options, follows_optimizers=True
        )
        self._session = Session(options, self._instrument)
        self._session.open()
        self._catcher = self._session.new_catcher() if explains else None
        if self._catcher:
            from probe._tf.private import functions

            self._catcher.start()
            self._session.patches.add(functions.FUNCTION, "__call__", self._catcher.call_any)

    def watch(self, package: ModuleType) -> None:
        if package.__name__ == TORCH:
            return self._session.watch()
        import_scalers(package)  # only the classes that exist by now are watched
        self._session.watch()
        trainer = next(c for c in package.Model.__mro__ if "make_train_function" in vars(c))
        self._session.patches.add(trainer, "fit", self._fit)
        self._session.patches.add(trainer, "evaluate", self._evaluate)
        self._session.patches.add(package.callbacks.CallbackList, "on_epoch_begin", self._epoch)
        if self._catcher:
            self._session.patches.add(trainer, "make_train_function", self._make_train_function)

    def finish(self, error: BaseException | None = None) -> list[Run]:
        """`error` is the exception that ended the script, if one did."""
        if error is not None:
            self._session.pipeline.note_death(error)
        if self._catcher:
            self._catcher.finish()
        with self._instrument.warn.on_failure("check the models' state"):
            for run in self._session.pipeline.catch_up(lambda: list(self._session.pipeline.runs)):
                checks.note_learning_rate(self._session, run)
                if (optimizer := self._instrument.optimizer_of(run)) is not None:
                    for model in self._instrument.models_of(optimizer):
                        checks.check_state(self._session, run, model)
        self._session.close()
        return [self._session.history(run) for run in sorted(self._session.pipeline.runs)]

    def _fit(self, method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(model, *args, **kwargs)
        if self._catcher:
            from probe._attach.evaluation import finish_fit

            finish_fit(self._session, self._catcher, model)
        else:
            checks.check_model(self._session, model)
        return result

    def _epoch(self, method: Method, callbacks: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(model := getattr(callbacks, "model", None), "optimizer", None) is not None:
            self._session.start_fit(model)
        return method(callbacks, *args, **kwargs)

    def _evaluate(self, method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._catcher:
            logs = method(model, *args, **kwargs)
            checks.check_evaluation(self._session, model, logs)
            return logs
        from probe._attach.evaluation import Evaluation

        evaluation = Evaluation(self._session, self._catcher, model)
        if getattr(model, "optimizer", None) is not None:
            model.make_test_function()
        stop = evaluation.keep_batches()
        try:
            logs = method(model, *args, **kwargs)
        finally:
            stop()
        evaluation.conclude(logs)
        return logs

    def _make_train_function(self, method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        assert self._catcher
        previous, result = model.train_function, method(model, *args, **kwargs)
        if model.train_function is not previous:
            keep = functools.partial(self._catcher.train, model)
            WatchedTrainFunction.of(model).wrappers.append(keep)
        return result and model.train_function  # Keras 2 gives the function, and Keras 3 None
