"""What Probe, Callback and `probe run` need of a framework, and all that the frameworks share."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, ClassVar

from probe._core.formats import BLOCK_FORMATS
from probe._core.patching import Interceptor, Patches
from probe._core.weak import WeakAttribute
from probe._keras import keras_parts
from probe._keras.layers import LayerTaps
from probe._recording import description
from probe._recording.names import VariableNames
from probe._recording.options import Options, is_tapped
from probe._recording.recorder import Recorder
from probe._recording.ring import NO_RUN

Method = Callable[..., Any]
Interception = tuple[Any, str, Interceptor]


class Instrument:
    """With an `optimizer` or not, its one run is written by calls to `record`. If it
    `follows_optimizers`, it finds their steps by itself, and gives each a run.

    Each framework has a subclass. This class serves a Probe that has yet to be given a tensor.
    """

    framework: ClassVar[str | None] = None
    end_of_data: ClassVar[tuple[type[BaseException], ...]] = (StopIteration,)
    """What a Keras train function raises at the end of an epoch."""
    has_tapped_modules = False
    """Whether it has tapped layers of its own framework's, which are not Keras's."""
    model, optimizer = WeakAttribute(), WeakAttribute()

    def __init__(
        self,
        model: Any,
        options: Options,
        *,
        optimizer: Any = None,
        follows_optimizers: bool = False,
        recorder: Recorder | None = None,
    ) -> None:
        self.model, self.options, self.optimizer = model, options, optimizer
        self.follows_optimizers = follows_optimizers
        self.recorder = recorder or Recorder()
        self.recorder.keeps_order = options.target in BLOCK_FORMATS
        self.warn = self.recorder.warn
        self.runs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """Of the optimizers that it follows."""
        self.names: dict[int, VariableNames] = collections.defaultdict(VariableNames)
        self.has_recorded_weights = False
        wanted = functools.partial(is_tapped, options.activations)
        self._layers = LayerTaps(self.tap_output, self.is_float_tensor, wanted, model, self.warn)
        if not follows_optimizers and self.recorder.tap_run == NO_RUN:
            self.recorder.tap_run = self.recorder.new_run("")

    # Each framework's own.

    def record(
        self, gradients: Any, variables: Sequence[Any] | None, loss: Any, loss_scale: Any
    ) -> Callable[[], None]:
        """Checks what `Probe.record` was given, and gives the call that records it."""
        raise NotImplementedError

    def check_tensor(self, value: Any, label: str) -> None:
        """Raises TypeError unless it can be recorded."""
        raise NotImplementedError

    def is_float_tensor(self, value: Any) -> bool:
        raise NotImplementedError

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        raise NotImplementedError

    def tap_output(self, value: Any, label: Hashable, suffix: str) -> Any:
        """Of a Keras layer."""
        return self.tap(value, label, suffix)

    def interceptors(self, packages: list[ModuleType]) -> list[Interception]:
        return []

    def is_tracing(self) -> bool:
        return False

    def state_of(self, model: Any) -> dict[str, Any]:
        """By path, what a forward pass may change: its floating-point statistics."""
        weights = getattr(model, "weights", None) or getattr(model, "variables", ())
        state = [v for v in weights if not v.trainable and "float" in str(v.dtype)]
        return dict(zip(VariableNames().of(state), state, strict=True))

    def learning_rate(self, run: int) -> float | None:
        """That of the run's optimizer: its highest so far if that is known, or else its present."""
        optimizer = self.optimizer_of(run)
        is_keras = keras_parts.backend_of(optimizer)
        return description.learning_rate(optimizer, at_its_highest=True) if is_keras else None

    def watched_train_step(self, model: Any, around: Callable[[], Any]) -> Method:
        """Keras's `train_step`, within the context that `around` gives."""
        step = model.train_step

        def train_step(*args: Any, **kwargs: Any) -> Any:
            with around():
                return step(*args, **kwargs)

        return train_step

    def models_of(self, optimizer: Any) -> list[Any]:
        """Those that it trains."""
        return []

    # The same for all.

    def serves(self, options: Options) -> bool:
        """Whether it adds the ops that these options ask for, and no others."""
        own, asked = (
            (each.activations, each.weights, each.scaled) for each in (self.options, options)
        )
        return own == asked

    def intercept(
        self,
        patches: Patches,
        packages: list[ModuleType],
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        """Stand in front of what a step calls, for the calls during which `applies` is true."""
        found = self.interceptors(packages)
        if self.options.activations and self.framework:
            found += [(package.layers.Layer, "__call__", self._layers.call) for package in packages]
        for owner, name, interceptor in found:
            patches.add(owner, name, functools.partial(_when, applies, interceptor))

    def run_of(self, optimizer: Any) -> int | None:
        """None if it has none yet."""
        return None if optimizer is None else self.runs.get(optimizer)

    def run_for(self, optimizer: Any) -> int:
        if optimizer not in self.runs:
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            name = getattr(inner, "name", None) or type(inner).__name__
            run = self.runs[optimizer] = self.recorder.new_run(name)
            if self.model is None:  # a sweep's runs end one by one
                ending = weakref.finalize(optimizer, _end_run, weakref.ref(self.recorder), run)
                ending.atexit = False
        return self.runs[optimizer]

    def optimizer_of(self, run: int) -> Any:
        followed = list(self.runs.items())
        return next((optimizer for optimizer, own in followed if own == run), self.optimizer)

    def listed_variables(self, variables: Sequence[Any] | None) -> tuple[list[Any] | None, str]:
        """Those that a list of gradients is of, and what an error should call their source."""
        if variables is None and self.model is not None:
            return list(self.model.trainable_variables), "the model"
        return None if variables is None else list(variables), "variables="

    def trains_with(self, optimizer: Any, variables: Sequence[Any]) -> bool:
        if self.follows_optimizers or self.optimizer is not None:
            return self.follows_optimizers or optimizer is self.optimizer
        own = set(map(id, getattr(self.model, "trainable_variables", variables)))
        return not own.isdisjoint(map(id, variables))

    def describe_step(self, recorder: Recorder, run: int, optimizer: Any) -> None:
        """Notes in the run what a step has shown of the model and the optimizer."""
        self._layers.settle_names()
        if "compute_dtype" not in recorder.sites.runs[run].about:
            dtype, clips = keras_parts.compute_dtype(self.model), keras_parts.clips(optimizer)
            recorder.describe(run, compute_dtype=dtype, clips_gradients=clips)
        if self._layers.paths:
            recorder.describe(run, layers=self._layers.paths)
        if hasattr(optimizer, "_probe_scaler"):
            recorder.describe(run, scale_is_measured=True)

    def rows_per_step(self) -> int:
        try:
            layers = keras_parts.layers_of(self.model) if self.options.activations else None
            each = 6 if self.options.weights else 1  # with Adam's two moments, and some statistics
            return each * len(self.model.trainable_variables) + 2 * len(layers or ()) + 1
        except (AttributeError, ValueError):  # no model, or one that is not yet built
            return 0

    def is_in_forked_child(self) -> bool:
        pipeline = self.recorder.pipeline
        if is_inherited := bool(pipeline and pipeline.is_inherited):
            self.warn("fork", "steps in a forked child process are not recorded")
        return is_inherited


def _when(
    applies: Callable[[], bool], interceptor: Interceptor, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return interceptor(method, *args, **kwargs) if applies() else method(*args, **kwargs)


def _end_run(recorder: weakref.ref[Recorder], run: int) -> None:
    if (alive := recorder()) and alive.pipeline:
        alive.pipeline.end_run_soon(run)
