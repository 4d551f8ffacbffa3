"""The TensorFlow side of recording, wired together once for Probe, Callback and `probe run`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._core.frameworks import TENSORFLOW
from probe._core.patching import Patches, unconverted
from probe._core.roles import PARTS, TOTAL
from probe._keras import keras_parts
from probe._recording import description
from probe._recording.float8 import fullness
from probe._recording.instrument import Instrument, Interception, Method
from probe._recording.names import is_state, name_gradients
from probe._recording.options import Options
from probe._scan.tensors import dense_values
from probe._tf import owners, routes
from probe._tf.gradients import check_loss, check_loss_scale, dense_gradients, gradient_values
from probe._tf.optimizers import OptimizerWatch
from probe._tf.passes import Passes
from probe._tf.peaks import peaks_of
from probe._tf.private import functions, graphs, names
from probe._tf.private.loss_scales import loss_scale_of
from probe._tf.scalings import SCALING_METHODS, Scalings
from probe._tf.sums import Sums
from probe._tf.taps import Taps
from probe._tf.weights import WeightWatch
from probe._tf.writer import Writer

Diversion = Callable[["TensorFlowInstrument", bool], "TensorFlowInstrument | None"]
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


class TensorFlowInstrument(Instrument):
    framework = TENSORFLOW
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)

    def __init__(self, model: Any, options: Options, **settings: Any) -> None:
        routes.requested()
        super().__init__(model, options, **settings)
        follows = self.follows_optimizers
        self._passes = Passes(self._discard_taps, self._before_pass)
        self._has_seen_a_pass = False
        self._introduced: set[int] = set()
        self._writer = Writer(
            self.recorder,
            self.rows_per_step(),
            self._passes.before_pass,
            tells_threads_apart=follows and model is None,
        )
        self.scalings = Scalings(self.warn, lambda seen: follows or seen is self.optimizer)
        has_weights = options.weights and names.WEIGHTS.works()
        self._weights = WeightWatch(self._writer, model, self.names) if has_weights else None
        self.has_recorded_weights = not has_weights  # so that nothing more is said of them
        self._applications = OptimizerWatch(self, records=follows)
        self._sums = Sums(self._write_sum, self.warn)
        self._latest_runs: dict[int, int] = {}  # by replica
        self._taps = Taps(self._writer, self._passes)

    def interceptors(self, packages: list[ModuleType]) -> list[Interception]:
        found = self._passes.interceptors()
        for package in packages:
            scalers = keras_parts.optimizer_methods(package, *SCALING_METHODS)
            found += [(cls, name, self.scalings.scale_loss) for cls, name in scalers]
            if self.follows_optimizers or self._weights:
                found += self._applications.interceptors(package)
        return found

    def intercept(
        self,
        patches: Patches,
        packages: list[ModuleType],
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        super().intercept(patches, packages, applies)
        # On any thread, since a loss scaler starts the replicas anew to apply their gradients.
        for interception in self._sums.interceptors(packages, self._reduces_ours):
            patches.add(*interception)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def check_tensor(self, value: Any, label: str) -> None:
        dense_values(value, label)

    def is_float_tensor(self, value: Any) -> bool:
        is_tensor = isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
        return is_tensor and value.dtype.is_floating

    def models_of(self, optimizer: Any) -> list[Any]:
        return owners.models_of(keras_parts.known_variables(optimizer))

    def watched_train_step(self, model: Any, around: Callable[[], Any]) -> Method:
        # A seeded op counts its draws in its trace, and no other trace can take that count over.
        earlier_steps = _steps_so_far(model) if _has_been_traced(model.train_function) else 0
        step = model.train_step
        step = graphs.untraced_copy(step) if functions.is_tf_function(step) else step

        @unconverted
        def train_step(*args: Any, **kwargs: Any) -> Any:
            with around(), graphs.reseeded(earlier_steps) as moved:
                logs = graphs.as_autograph_would(step)(*args, **kwargs)
            if moved:
                self.warn(
                    "seeds",
                    "this model's step had to be traced again, so its seeded random ops go on with "
                    "new seeds; for the very same draws, watch from its first fit",
                )
            return logs

        return train_step

    def record(
        self, gradients: Any, variables: Sequence[Any] | None, loss: Any, loss_scale: Any
    ) -> Callable[[], None]:
        if tf.distribute.in_cross_replica_context():
            raise RuntimeError("call record inside strategy.run, where each replica has gradients")
        run, (listed, owner) = self.recorder.tap_run, self.listed_variables(variables)
        named = dense_gradients(name_gradients(gradients, listed, self.names[run], owner))
        loss = None if loss is None else check_loss(loss)
        loss_scale = None if loss_scale is None else check_loss_scale(loss_scale)
        if not self._has_seen_a_pass and not self.is_tracing():
            self._before_pass()
        self.add_fullness(run, listed or (), gradients)
        return functools.partial(self.end_step, run, named, self.optimizer, loss, loss_scale)

    def add_fullness(self, run: int, variables: Sequence[Any], gradients: Any) -> None:
        """Before the end of the step."""
        if not any(map(is_state, variables)) or self._target(ends_step=False) is not self:
            return
        self._writer.before_writing()
        with self.warn.on_failure("record the float8 scales"), tf.name_scope(graphs.NAME_SCOPE):
            named = fullness(self.names[run], variables, gradients)
            self._writer.add(run, list(named.items()), follows_end=False, is_last=False)

    def _before_pass(self) -> None:
        """A checkpoint may be restored at any time until the first step."""
        self._has_seen_a_pass = True
        if self.optimizer is not None and not self.recorder.steps_launched:
            variables = getattr(self.model, "trainable_variables", ())
            description.start(self.recorder, self.recorder.tap_run, self.optimizer, variables)

    def introduce(self, run: int, optimizer: Any, variables: Sequence[Any]) -> None:
        """Before each update by an optimizer that it follows."""
        if run in self._introduced or self._target(ends_step=False) is not self:
            return
        self._introduced.add(run)
        with self.warn.on_failure("name the run"), tf.init_scope():
            models = owners.models_of(variables) if self.model is None else [self.model]
            description.name_run(self.recorder, run, optimizer, models, variables)
            description.start(self.recorder, run, optimizer, variables)
            if self.model is None and models:
                dtype, clips = keras_parts.compute_dtype(models[0]), keras_parts.clips(optimizer)
                self.recorder.describe(run, compute_dtype=dtype, clips_gradients=clips)

    def end_step(
        self,
        run: int,
        gradients: Mapping[str, tf.Tensor | None],
        optimizer: Any,
        loss: Any,
        loss_scale: Any,
        are_totals: bool = False,
    ) -> None:
        """`are_totals` if the replicas' gradients have been added up already."""
        self._latest_runs[graphs.replica_id()] = run
        with self.warn.on_failure("record the replicas' sum"):
            self._sums.before_end(gradients.values(), are_totals=are_totals)
        self._passes.note_record()
        if (target := self._target(ends_step=True)) is None:
            return
        target._writer.before_writing()
        with self.warn.on_failure("record a step"), tf.name_scope(graphs.NAME_SCOPE):
            run = run if target is self else target.recorder.tap_run
            self.describe_step(target.recorder, run, optimizer)
            used, scaling = self.scalings.take_scale(optimizer), loss_scale_of(optimizer)
            if optimizer is not None and self._passes.is_recorded and self._sums.are_awaited():
                target.recorder.sites.has_late_rows = True
            target._writer.end_step(
                run,
                gradients,
                loss,
                used if loss_scale is None else loss_scale,
                bool(scaling and scaling.skips),
                peaks_of(optimizer),
            )

    def before_update(self, optimizer: Any, variables: Sequence[Any]) -> Callable[[], None] | None:
        """Gives what to call after it, if its weights are to be recorded."""
        if not self._weights or not self.trains_with(optimizer, variables):
            return None
        follows_end = self._passes.is_recorded or self.follows_optimizers
        self._passes.note_update()
        run = self.run_of(optimizer) if self.follows_optimizers else self.recorder.tap_run
        # Every replica has the same weights.
        if run is None or graphs.replica_id() or self._target(ends_step=False) is not self:
            return None
        after_update = self._weights.before_update(run, optimizer, variables, follows_end)
        self.has_recorded_weights = True
        return after_update

    def _reduces_ours(self, optimizer: Any) -> bool:
        if self.follows_optimizers and not self._passes.is_recorded:
            return False  # by hand: the optimizer will be given the totals
        own = list(self.runs) if self.follows_optimizers else [self.optimizer]
        inner = [getattr(each, "inner_optimizer", None) for each in own]
        return own == [None] or any(optimizer is each for each in own + inner)

    def _write_sum(self, parts: Sequence[Any], totals: Sequence[Any], before_end: bool) -> None:
        if self._target(ends_step=False) is not self:
            return
        follows_end = not before_end and self._passes.is_recorded
        if not before_end:
            self._passes.note_update()
        replica = graphs.replica_id()
        named = [
            (name, gradient_values(gradient, name))
            for name, gradients in ((PARTS, parts), (TOTAL, totals))
            for gradient in gradients
            if gradient is not None and gradient.dtype.is_floating
        ]
        run = self._latest_runs.get(replica, self.recorder.tap_run)
        is_last = not self._weights or replica > 0
        self._writer.add(run, named, follows_end=follows_end, is_last=is_last)

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        target = self._target(ends_step=False)
        return target._taps.tap(value, label, suffix) if target else value

    def _target(self, *, ends_step: bool) -> TensorFlowInstrument | None:
        if graphs.is_saving():
            return None
        target = _diversions[-1](self, ends_step) if _diversions else self
        if target is None or target.is_in_forked_child():
            return None
        # A trace keeps its ops while no pipeline is open, because one may be later.
        return target if self.is_tracing() or target.recorder.open_pipeline else None

    def _discard_taps(self) -> None:
        if self.recorder.pipeline:
            self.recorder.pipeline.discard_unfinished_step(self._writer.thread())


def _steps_so_far(model: Any) -> int:
    counter = getattr(model.optimizer, "iterations", None)
    return 1 + (int(counter) if counter is not None else 0)


def _has_been_traced(function: Any) -> bool:
    """Keras 3 has its tf.function within plain functions."""
    if functions.is_tf_function(function):
        return function.experimental_get_tracing_count() > 0
    if hasattr(function, "__wrapped__"):
        return _has_been_traced(function.__wrapped__)
    within = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return any(_has_been_traced(each) for each in within.values() if each is not function)
