"""The TensorFlow side of recording, wired together once for Probe, Callback and `probe run`."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._recording.options import Options
from probe._recording.sites import RunInfo
from probe._tf import routes
from probe._tf.gradients import VariableNames
from probe._tf.layers import LayerTaps
from probe._tf.optimizers import OptimizerWatch
from probe._tf.passes import Passes
from probe._tf.patching import Interceptor, Patches
from probe._tf.peaks import peaks_of
from probe._tf.private import graphs, keras_parts, saving
from probe._tf.private.loss_scales import loss_scale_of
from probe._tf.recorder import Recorder
from probe._tf.scalings import SCALING_METHODS, Scalings
from probe._tf.taps import Taps
from probe._tf.weights import WeightWatch

Diversion = Callable[["Instrument", bool], "Instrument | None"]
"""Takes the instrument that is asked to record, and whether to end a step.

Gives the one that will, if any.
"""

_diversions: list[Diversion] = []


@contextlib.contextmanager
def diverted(diversion: Diversion) -> Iterator[None]:
    """For steps that are not the user's own training. It acts on what is traced or run eagerly."""
    _diversions.append(diversion)
    try:
        yield
    finally:
        _diversions.remove(diversion)


class Instrument:
    """With an `optimizer` or not, its one run is written by calls to `record`. If it
    `follows_optimizers`, it finds their steps by itself, and gives each a run."""

    def __init__(
        self,
        model: Any,
        options: Options,
        *,
        optimizer: Any = None,
        follows_optimizers: bool = False,
    ) -> None:
        routes.requested()
        activations = options.activations
        self.model, self.activations, self._optimizer = model, activations, optimizer
        self._passes = Passes(self._discard_taps)
        self.recorder = Recorder(
            _rows_per_step(model, options),
            self._passes.before_pass,
            tells_threads_apart=follows_optimizers and model is None,
        )
        self.warn = self.recorder.warn
        self.scalings = Scalings(self.warn, lambda seen: follows_optimizers or seen is optimizer)
        self.names: dict[int, VariableNames] = collections.defaultdict(VariableNames)
        self.weights = WeightWatch(self.recorder, model, self.names) if options.weights else None
        self._applications = OptimizerWatch(self, records=follows_optimizers)
        self.optimizers = self._applications if follows_optimizers else None
        self._taps = Taps(self.recorder, self._passes)
        self._layers = LayerTaps(self.tap, activations, model)
        if not follows_optimizers:
            self.recorder.tap_run = self.recorder.sites.new_run(RunInfo({"label": ""}))

    def serves(self, options: Options) -> bool:
        """Whether it adds the ops that these options ask for, and no others."""
        return (self.activations, bool(self.weights)) == (options.activations, options.weights)

    def intercept(
        self,
        patches: Patches,
        packages: list[ModuleType],
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        """Stand in front of what a step calls, for the calls during which `applies` is true."""
        found = self._passes.interceptors() + saving.interceptors()
        for package in packages:
            scalers = keras_parts.optimizer_methods(package, *SCALING_METHODS)
            found += [(cls, name, self.scalings.scale_loss) for cls, name in scalers]
            if self.activations:
                found.append((package.layers.Layer, "__call__", self._layers.call))
            if self.optimizers or self.weights:
                found += self._applications.interceptors(package)
        for owner, name, interceptor in found:
            patches.add(owner, name, functools.partial(_when, applies, interceptor))

    def run_of(self, optimizer: Any) -> int | None:
        """None if it has none yet."""
        return self.optimizers.runs.get(optimizer) if self.optimizers and optimizer else None

    def optimizer_of(self, run: int) -> Any:
        followed = list(self.optimizers.runs.items()) if self.optimizers else []
        return next((optimizer for optimizer, own in followed if own == run), self._optimizer)

    def new_run(self, optimizer: Any) -> int:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        name = getattr(inner, "name", None) or type(inner).__name__
        taken = [run.about["label"] for run in self.recorder.sites.runs]
        label = f"{name}#{len(taken) + 1}" if name in taken else name
        run = self.recorder.sites.new_run(RunInfo({"label": label}))
        if self.model is None:  # a sweep's runs end one by one
            weakref.finalize(optimizer, _end_run, weakref.ref(self.recorder), run).atexit = False
        return run

    def record(
        self,
        run: int,
        gradients: Mapping[str, tf.Tensor | None],
        optimizer: Any,
        loss: Any,
        loss_scale: Any,
    ) -> None:
        self._passes.note_record()
        if (target := self._target(ends_step=True)) is None:
            return
        target.recorder.before_writing()
        with self.warn.on_failure("record a step"), tf.name_scope(graphs.NAME_SCOPE):
            self._layers.settle_names()
            run = run if target is self else target.recorder.tap_run
            info = target.recorder.sites.runs[run]
            if "compute_dtype" not in info.about:
                info.about = info.about | {
                    "compute_dtype": keras_parts.compute_dtype(self.model),
                    "clips_gradients": _clips(optimizer),
                }
            if self._layers.paths:
                info.about = {**info.about, "layers": self._layers.paths}
            used = self.scalings.take_scale(optimizer)
            scaling, peaks = loss_scale_of(optimizer), peaks_of(optimizer)
            if peaks and "scale_is_measured" not in info.about:
                info.about = {**info.about, "scale_is_measured": True}
            target.recorder.end_step(
                run,
                gradients,
                loss,
                used if loss_scale is None else loss_scale,
                bool(scaling and scaling.skips),
                peaks,
            )

    def before_update(self, optimizer: Any, variables: Sequence[Any]) -> Callable[[], None] | None:
        """Gives what to call after it, if its weights are to be recorded."""
        if not self.weights or not self._trains_with(optimizer, variables):
            return None
        follows_end = self._passes.is_recorded or bool(self.optimizers)
        self._passes.note_update()
        run = self.run_of(optimizer) if self.optimizers else self.recorder.tap_run
        # Every replica has the same weights.
        if run is None or graphs.replica_id() or self._target(ends_step=False) is not self:
            return None
        return self.weights.before_update(run, optimizer, variables, follows_end)

    def _trains_with(self, optimizer: Any, variables: Sequence[Any]) -> bool:
        if self.optimizers or self._optimizer is not None:
            return bool(self.optimizers) or optimizer is self._optimizer
        own = set(map(id, getattr(self.model, "trainable_variables", variables)))
        return not own.isdisjoint(map(id, variables))

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        target = self._target(ends_step=False)
        return target._taps.tap(value, label, suffix) if target else value

    def _target(self, *, ends_step: bool) -> Instrument | None:
        if graphs.is_saving():
            return None
        target = _diversions[-1](self, ends_step) if _diversions else self
        pipeline = target and target.recorder.pipeline
        if pipeline and pipeline.is_inherited:
            self.warn("fork", "steps in a forked child process are not recorded")
            return None
        # A trace keeps its ops while no pipeline is open, because one may be later.
        is_idle = tf.executing_eagerly() and not (pipeline and pipeline.is_open)
        return None if is_idle else target

    def _discard_taps(self) -> None:
        if self.recorder.pipeline:
            self.recorder.pipeline.discard_unfinished_step(self.recorder.thread())


def _when(
    applies: Callable[[], bool], interceptor: Interceptor, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return interceptor(method, *args, **kwargs) if applies() else method(*args, **kwargs)


def _clips(optimizer: Any) -> bool:
    both = optimizer, getattr(optimizer, "inner_optimizer", None)
    ways = ("clipnorm", "global_clipnorm", "clipvalue")
    return any(getattr(each, way, None) is not None for each in both for way in ways)


def _end_run(recorder: weakref.ref[Recorder], run: int) -> None:
    if (alive := recorder()) and alive.pipeline:
        alive.pipeline.end_run_soon(run)


def _rows_per_step(model: Any, options: Options) -> int:
    try:
        layers = keras_parts.layers_of(model) if options.activations else None
        each = 6 if options.weights else 1  # with Adam's two moments, and some statistics
        return each * len(model.trainable_variables) + 2 * len(layers or ()) + 1
    except (AttributeError, ValueError):  # no model, or one that is not yet built
        return 0
