"""An instrument joined to a pipeline, from opening to closing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from probe._core.patching import Patches
from probe._core.weak import weakly
from probe._keras import keras_parts
from probe._recording import description
from probe._recording.instrument import Instrument
from probe._recording.options import Options
from probe._recording.pipeline import Pipeline
from probe._run import Run
from probe._tf.private.names import CATCHING, REPLAY

if TYPE_CHECKING:
    from probe._attach.catching.catcher import Catcher


class Session:
    def __init__(self, options: Options, instrument: Instrument) -> None:
        self.options, self.instrument = options, instrument
        self.patches = Patches()
        dashboard = None
        if options.tensorboard:
            from probe._attach.dashboard import Dashboard  # TensorBoard is an extra

            dashboard = Dashboard(options.tensorboard)
        dtype = functools.partial(_compute_dtype, weakly(instrument.model))
        sites = instrument.recorder.sites
        self.pipeline = Pipeline(options, sites, instrument.warn, dashboard, dtype)

    def open(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        recorder = self.instrument.recorder
        if recorder.pipeline:
            recorder.pipeline.close()

        def stays_open() -> bool:
            if not (answer := is_wanted()):
                patches.remove_all()
            return answer

        patches = self.patches
        self.pipeline.open(stays_open)
        with self.instrument.warn.on_failure("start recording"):
            recorder.attach(self.pipeline)

    def watch(self) -> None:
        """Follow steps on every thread until it closes, in the Keras packages so far imported."""
        self.instrument.intercept(self.patches, keras_parts.packages_on(self.instrument.framework))

    def change_instrument(self, kind: type[Instrument]) -> None:
        """Before anything has been recorded."""
        old = self.instrument
        self.instrument = kind(
            old.model, self.options, optimizer=old.optimizer, recorder=old.recorder
        )
        self.patches.remove_all()
        if self.pipeline.is_open:
            self.watch()

    def start_fit(self, model: Any) -> None:
        """Just before a fit's first step, when every callback has restored what it will."""
        instrument, recorder = self.instrument, self.instrument.recorder
        with instrument.warn.on_failure("read the optimizer"):
            if keras_parts.has_stock_train_step(model):
                run, variables = instrument.run_for(model.optimizer), model.trainable_variables
                description.name_run(recorder, run, model.optimizer, [model], variables)
                description.start(recorder, run, model.optimizer, variables)
            elif instrument.model is model:  # an earlier fit's trace may serve this one
                for optimizer, run in list(instrument.runs.items()):
                    variables = keras_parts.known_variables(optimizer)
                    description.start(recorder, run, optimizer, variables)

    def new_catcher(self) -> Catcher | None:
        from probe._attach.catching.catcher import Catcher  # it needs TensorFlow

        return Catcher(self) if REPLAY.works() and CATCHING.works() else None

    def history(self, run: int) -> Run:
        self.pipeline.begin(run)
        live = self.pipeline.runs[run]
        return Run(self.pipeline.catch_up(live.everything), live.failure)

    def close_soon(self) -> None:
        """For finalizers, which may run on any thread and must not wait."""
        self.patches.remove_all()
        self.pipeline.close_soon()

    def close(self) -> None:
        self.patches.remove_all()
        self.pipeline.close()


def _compute_dtype(model: Callable[[], Any]) -> str | None:
    return keras_parts.compute_dtype(model())
