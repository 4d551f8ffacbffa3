"""One step function, run with and without recording, and with no trace left in the user's runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from probe._attach.session import Session
from probe._core.patching import Patches
from probe._keras import keras_parts
from probe._recording.options import Options
from probe._tf.instrument import TensorFlowInstrument, diverted
from probe._tf.private import functions, graphs

Method = Callable[..., Any]
WATCHED = "watched"


class Variants:
    """Each variant has its own traces of every tf.function. Only WATCHED is recorded."""

    def __init__(self) -> None:
        self._scratch: Session | None = None
        self._instrument: TensorFlowInstrument | None = None
        self._users_options: Options | None = None
        self._variant = ""
        self._traces: dict[tuple[str, Any], Any] = {}
        self._patches = Patches()
        self._patches.add(functions.FUNCTION, "__call__", self._call)

    @property
    def has_recorded(self) -> bool:
        return bool(self._scratch and self._scratch.instrument.recorder.steps_launched)

    def run(self, variant: str, step: Method, batch: tuple[Any, ...]) -> None:
        self._variant = variant
        with diverted(self._divert):
            step(*batch)

    def attach(self, options: Options, logdir: Path) -> Session:
        """Record as the step's own Probe does; if it has shown none, at its optimizer."""
        if self._users_options:
            unwanted: Any = dict(activations=False, stop_on_error=False, tensorboard=None)
            options = dataclasses.replace(self._users_options, **unwanted)
        follows = self._users_options is None
        self._instrument = instrument = TensorFlowInstrument(
            None, options, follows_optimizers=follows
        )
        self._scratch = Session(dataclasses.replace(options, logdir=logdir), instrument)
        self._scratch.open()
        packages = keras_parts.loaded_packages()
        instrument.intercept(self._patches, packages, lambda: self._variant == WATCHED)
        return self._scratch

    def close(self) -> None:
        self._patches.remove_all()
        if self._scratch:
            self._scratch.close()

    def _call(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = (self._variant, function)
        if key not in self._traces:
            self._traces[key] = graphs.untraced_copy(function)
        return method(self._traces[key], *args, **kwargs)

    def _divert(self, asked: TensorFlowInstrument, ends_step: bool) -> TensorFlowInstrument | None:
        scratch = self._instrument
        is_a_probe = not asked.follows_optimizers
        if is_a_probe and ends_step and asked.recorder.pipeline:
            self._users_options = asked.recorder.pipeline.options
        is_timed = asked is scratch or (is_a_probe and self._users_options is not None)
        return scratch if is_timed and self._variant == WATCHED else None
