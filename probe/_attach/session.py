"""An instrument joined to a pipeline, from opening to closing."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from probe._recording.options import Options
from probe._recording.pipeline import Pipeline
from probe._run import Run
from probe._tf.instrument import Instrument
from probe._tf.patching import Patches


class Session:
    def __init__(self, options: Options, instrument: Instrument) -> None:
        self.options, self.instrument = options, instrument
        self.patches = Patches()
        dashboard = None
        if options.tensorboard:
            from probe._attach.dashboard import Dashboard  # TensorBoard is an extra

            dashboard = Dashboard(options.tensorboard)
        self.pipeline = Pipeline(options, instrument.recorder.sites, instrument.warn, dashboard)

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

    def watch(self, packages: list[ModuleType]) -> None:
        """Follow the steps of these Keras packages on every thread, until it closes."""
        self.instrument.intercept(self.patches, packages)

    def history(self, run: int) -> Run:
        self.pipeline.begin(run)
        live = self.pipeline.runs[run]
        return Run(self.pipeline.catch_up(live.everything), live.failure)

    def close_soon(self) -> None:
        """For finalizers, which may run on any thread and must not wait."""
        self.patches.remove_all()
        self.pipeline.close_soon()

    def close(self) -> None:
        self.close_soon()
        self.pipeline.close()
