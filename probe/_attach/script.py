"""Recording every optimizer in the process, for `probe run`."""

from __future__ import annotations

from types import ModuleType

from probe._attach.session import Session
from probe._recording.options import Options
from probe._run import Run
from probe._tf.instrument import Instrument
from probe._tf.private import keras_parts


class ScriptWatch:
    def __init__(self, options: Options, explains: bool) -> None:
        instrument = Instrument(None, options.activations, follows_optimizers=True)
        self._session = Session(options, instrument)
        self._session.open()

    def watch(self, package: ModuleType) -> None:
        if not keras_parts.is_keras_2(package):
            keras_parts.require_tensorflow_backend()
        self._session.watch([package])

    def finish(self) -> list[Run]:
        self._session.close()
        return [self._session.history(run) for run in sorted(self._session.pipeline.runs)]
