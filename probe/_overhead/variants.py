"""One step function, run with and without recording, and with no trace left in the user's runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from probe._capture.optimizers import OptimizerWatch
from probe._capture.session import Session
from probe._capture.taps import Taps
from probe._recording.options import Options
from probe._tf.patching import Patches
from probe._tf.private import graphs, keras_parts

Method = Callable[..., Any]
WATCHED = "watched"


class Variants:
    """Each variant has its own traces of every tf.function. Only WATCHED is recorded."""

    def __init__(self) -> None:
        self.scratch: Session | None = None
        self.has_recorded = False
        self._users_options: Options | None = None
        self._optimizers: OptimizerWatch | None = None
        self._variant = ""
        self._traces: dict[tuple[str, Any], Any] = {}
        self._interceptions = Patches()
        self._interceptions.add(type(tf.function(lambda: None)), "__call__", self._call)
        self._interceptions.add(Session, "record", self._record)
        self._interceptions.add(Taps, "tap", self._tap)

    def run(self, variant: str, step: Method, batch: tuple[Any, ...]) -> None:
        self._variant = variant
        if self._optimizers:
            self._optimizers.is_active = variant == WATCHED
        step(*batch)

    def attach(self, options: Options, logdir: Path) -> Session:
        """Record as the step's own Probe does; if it has shown none, at its optimizer."""
        if self._users_options:
            unwanted: Any = dict(activations=False, stop_on_error=False, tensorboard=None)
            options = dataclasses.replace(self._users_options, **unwanted)
        self.scratch = Session(dataclasses.replace(options, logdir=logdir), None)
        self.scratch.open()
        if self._users_options:
            self.scratch.taps.channel = self.scratch.new_run()
        else:
            self._optimizers = OptimizerWatch(self.scratch)
            for package in keras_parts.loaded_packages():
                self._optimizers.watch(package)
        return self.scratch

    def close(self) -> None:
        self._interceptions.remove_all()
        if self.scratch:
            self.scratch.close()

    def _call(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = (self._variant, function)
        if key not in self._traces:
            self._traces[key] = graphs.untraced_copy(function)
        return method(self._traces[key], *args, **kwargs)

    def _record(self, method: Method, session: Session, channel: int, *step: Any) -> None:
        if session is not self.scratch:
            self._users_options, channel = session.options, 0
        if self._variant == WATCHED:
            self.has_recorded = True
            method(self.scratch, channel, *step)

    def _tap(self, method: Method, taps: Taps, value: Any, *name: Any) -> Any:
        if self._variant == WATCHED and self.scratch:
            return method(self.scratch.taps, value, *name)
        return value
