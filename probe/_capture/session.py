"""What Probe, Callback and `probe run` have in common: recording, from opening to closing."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._capture.board import Board
from probe._capture.layers import LayerTaps
from probe._capture.monitor import Monitor
from probe._capture.recorder import Recorder
from probe._capture.scaling import SCALING_METHODS, Scalings
from probe._capture.taps import Taps
from probe._findings.errors import NumericsError
from probe._findings.finding import Findings
from probe._recording.options import Options
from probe._run import Run
from probe._tf import routes
from probe._tf.patching import Patches
from probe._tf.private import keras_parts
from probe._tf.private.graphs import NAME_SCOPE

_open: set[Session] = set()
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _close_all() -> None:
    for session in list(_open):
        session.close()


class Session:
    def __init__(self, options: Options, model: Any, *, raises: bool = True) -> None:
        """`raises` is False if the caller will act on `stop_on_error` itself."""
        routes.requested()
        self.options, self.model = options, model
        self.is_open = False
        self.recorder = Recorder(options, self._before_launch)
        self.warn = self.recorder.warn
        self.taps = Taps(self.recorder)
        self.scalings = Scalings(self.warn)
        self.interceptions = Patches()
        with contextlib.suppress(AttributeError, ValueError):  # a model that is not yet built
            self.recorder.expected_rows = _rows_per_step(model, options)
        self._layers = LayerTaps(self.taps, options, model)
        self._monitors: list[Monitor] = []
        self._boards: list[Board] = []
        self._raises = raises and options.stop_on_error
        self._launches, self._next_review = 0, 1

    def open(self) -> None:
        self.is_open = True
        _open.add(self)
        self.recorder.pacer.start(self.after_drain)
        for package in keras_parts.loaded_packages():
            self.watch(package)

    def watch(self, package: ModuleType) -> None:
        for cls, name in keras_parts.optimizer_methods(package, *SCALING_METHODS):
            self.interceptions.add(cls, name, self.scalings.scale_loss)
        if self.options.activations:
            self.interceptions.add(package.layers.Layer, "__call__", self._layers.call)

    def new_run(self, label: str = "") -> int:
        channel = self.recorder.new_channel(label)
        self._monitors.append(Monitor(self.recorder.channels[channel], self.recorder.pacer))
        if self.options.tensorboard:
            folder = self.options.tensorboard / f"probe-{channel}"
            self._boards.append(Board(folder, self.recorder.channels[channel], self._monitors[-1]))
        return channel

    def record(
        self,
        channel: int,
        gradients: Mapping[str, tf.Tensor | None],
        optimizer: Any,
        loss: Any,
        loss_scale: Any,
    ) -> None:
        self.recorder.expect(len(gradients) + 1)
        with self.warn.on_failure("record a step"), tf.name_scope(NAME_SCOPE):
            self._layers.settle_names()
            about = self.recorder.channels[channel].about
            if "compute_dtype" not in about:
                about["compute_dtype"] = keras_parts.compute_dtype(self.model)
            self.recorder.end_step(
                channel,
                gradients,
                loss,
                self.scalings.take_scale(optimizer) if loss_scale is None else loss_scale,
                keras_parts.skips_nonfinite_steps(optimizer),
                next((g.device for g in gradients.values() if g is not None), None),
            )

    def history(self, channel: int) -> Run:
        pacer = self.recorder.pacer
        with pacer.lock:
            pacer.drain()
            return self.recorder.channels[channel].history()

    def errors(self, *, wait: bool = False) -> Findings:
        """The errors seen so far. Call it on the training thread."""
        self._catch_up(wait=wait)
        return Findings(e for monitor in self._monitors for e in list(monitor.errors.values()))

    def harms(self, *, wait: bool = False) -> set[tuple[int, str]]:
        """The channel and the kind of each of `errors`."""
        self._catch_up(wait=wait)
        monitors = enumerate(self._monitors)
        return {(channel, kind) for channel, monitor in monitors for kind in list(monitor.errors)}

    def _catch_up(self, *, wait: bool) -> None:
        """Waits for a review after 1, 2, 4, ... launches, so that a fast run cannot end first."""
        if wait or self._launches >= self._next_review:
            self._next_review = 2 * self._launches or 1
            self.recorder.pacer.drain()
            self._review(everything=True)

    def _before_launch(self) -> None:
        if self._raises and self.is_open and (errors := self.errors()):
            self._raises = False  # once, so that a caller who catches it can go on
            raise NumericsError(errors)
        self._launches += 1

    def _review(self, *, everything: bool) -> None:
        with self.warn.on_failure("look for errors"):
            for monitor in list(self._monitors):
                if everything or monitor.is_due():
                    monitor.review()

    def after_drain(self, is_last: bool) -> None:
        if is_last:
            self.recorder.finish()
        self._review(everything=is_last)
        with self.warn.on_failure("write to TensorBoard"):
            for board in list(self._boards):
                board.update(self.recorder.pacer, is_last)
        if is_last:
            _open.discard(self)

    def close_soon(self) -> None:
        """For finalizers, which may run on any thread and must not wait."""
        self.is_open = False
        self.interceptions.remove_all()
        self.recorder.pacer.stop_soon()

    def close(self) -> None:
        self.close_soon()
        self.recorder.pacer.stop()


def _rows_per_step(model: Any, options: Options) -> int:
    layers = keras_parts.layers_of(model) if options.activations else None
    return len(model.trainable_variables) + 2 * len(layers or ()) + 1
