"""The PyTorch side of recording, for Probe, Callback and `probe run`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from probe._core.frameworks import TORCH
from probe._core.patching import Patches
from probe._findings.errors import NumericsError
from probe._keras import keras_parts
from probe._recording.eager_keras import KerasSteps
from probe._recording.instrument import Instrument, Interception
from probe._recording.options import Options
from probe._recording.ring import NO_RUN
from probe._storage.chunks import HAS_LOSS, OPTIMIZER_SKIPS
from probe._torch import models, ops, optimizers, private, tensors
from probe._torch.steps import Steps
from probe._torch.taps import ModuleTaps, Taps
from probe._torch.writer import Tensors, Writer

_NARROWEST_FIRST = ("float16", "bfloat16", "float32", "float64")


class TorchInstrument(Instrument):
    framework = TORCH

    def __init__(self, model: Any, options: Options, **settings: Any) -> None:
        optimizer = settings.get("optimizer")
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if not (optimizer is None or is_torchs(optimizer) or keras_parts.backend_of(optimizer)):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
        super().__init__(model, options, **settings)
        self.writer = Writer(self.recorder)
        self.steps, self._modules = Steps(self), ModuleTaps()
        self._keras = KerasSteps(self, self.steps.take_loss, optimizers.keep_weights)
        self._own_taps, self._key = Taps(self), ops.new_key(self)
        self._taps: weakref.WeakKeyDictionary[Any, Taps] = weakref.WeakKeyDictionary()
        """Of the models and optimizers that it has found by itself."""
        self._owners: dict[int, models.Models] = {}
        self._started: set[int] = set()
        if options.activations and (model is not None or optimizer is not None):
            found = self.owners(self.recorder.tap_run, models.trained_by(optimizer))
            self._modules.add(found, options.activations, self._own_taps)
            self.has_tapped_modules = bool(self._modules.tapped)

    def interceptors(self, packages: list[ModuleType]) -> list[Interception]:
        found = (each for package in packages for each in self._keras.interceptors(package))
        return [(owner, name, torch.compiler.disable(call)) for owner, name, call in found]

    def intercept(self, patches: Patches, packages: Any, applies: Any = lambda: True) -> None:
        super().intercept(patches, packages, torch.compiler.disable(applies))
        self.steps.intercept(patches)
        if self._modules.tapped or (self.options.activations and self.follows_optimizers):
            self._modules.intercept(patches)

    def is_recording(self) -> bool:
        return not self.is_in_forked_child() and self.recorder.open_pipeline is not None

    def check_tensor(self, value: Any, label: str) -> None:
        if not tensors.is_float(value):
            raise TypeError(f"{label} is not a floating-point tensor")

    def is_float_tensor(self, value: Any) -> bool:
        return tensors.is_float(value)

    def owners(self, run: int, parameters: Iterable[Any]) -> models.Models:
        if self.model is not None:
            return {"": self.model}
        if run not in self._owners:
            self._owners[run] = weakref.WeakValueDictionary(models.owners_of(parameters))
        return self._owners[run]

    def models_of(self, optimizer: Any) -> list[Any]:
        return list(self._owners.get(self.run_for(optimizer), {}).values())

    def state_of(self, model: Any) -> dict[str, Any]:
        is_keras = keras_parts.backend_of(model)
        return super().state_of(model) if is_keras else models.statistics_of({"": model})

    def learning_rate(self, run: int) -> float | None:
        if is_torchs(optimizer := self.optimizer_of(run)):
            return optimizers.settings_of(optimizer).get("learning_rate")
        return super().learning_rate(run)

    def trained(self, run: int, optimizer: Any) -> dict[str, Any]:
        trained = [p for p in models.trained_by(optimizer) if p.requires_grad]
        return models.by_path(self.owners(run, trained), trained)

    @private.only_inlined
    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        return self._own_taps.tap(label, value)

    @torch.compiler.disable  # the label must be known before the tap writes
    def tap_output(self, value: Any, label: Hashable, suffix: str) -> Any:
        self._own_taps.labels[name := f"{id(label)}{suffix}"] = label, suffix
        return self._own_taps.tap(name, value)

    def tap_models_of(self, optimizer: Any) -> None:
        owners = models.owners_of(models.trained_by(optimizer))
        taps = next(filter(None, map(self._taps.get, owners.values())), None) or Taps(self)
        self._taps.update(dict.fromkeys([optimizer, *owners.values()], taps))
        taps.optimizers.add(optimizer)
        self._modules.add(owners, self.options.activations, taps)

    def taps_of(self, optimizer: Any) -> Taps:
        return self._own_taps if optimizer is None else self._taps.get(optimizer, self._own_taps)

    def record(
        self, gradients: Any, variables: Sequence[Any] | None, loss: Any, loss_scale: Any
    ) -> Callable[[], None]:
        scale = self.steps.scaler if loss_scale is None and gradients is None else loss_scale
        skips = hasattr(self.optimizer, "initial_scale")
        if isinstance(scale, torch.amp.GradScaler):
            skips = (scale := private.scale_of(scale)) is not None
        elif scale is None and hasattr(self.optimizer, "scale_loss"):
            scale = self._keras.take_scale(self.optimizer)
        listed = None if isinstance(gradients, Mapping) else self.listed(variables)
        if gradients is not None:
            named = tensors.named(gradients, listed)
        elif listed is None:
            raise TypeError("record needs the gradients, since this Probe has no model")
        else:
            named = self.steps.scaled_gradients(listed, scale)
        if torch.compiler.is_dynamo_compiling() and all(map(tensors.is_dense, named.values())):
            flags = skips * OPTIMIZER_SKIPS | (loss is not None) * HAS_LOSS
            scalars = [torch.as_tensor(1.0 if x is None else x) for x in (loss, scale)]
            operands = "\n".join(named), list(named.values()), *scalars, flags
            return functools.partial(ops.end, self._key, *operands)
        loss, scale = tensors.checked_scalars(loss, scale)
        return functools.partial(self.end_step, self.recorder.tap_run, named, loss, scale, skips)

    def listed(self, variables: Sequence[Any] | None) -> Tensors | None:
        if variables is not None:
            values = [getattr(variable, "value", variable) for variable in variables]
            return models.by_path(self.owners(self.recorder.tap_run, values), values)
        if self.model is not None:
            found = models.parameters_of({"": self.model}).values()
            return {path: parameter for path, parameter in found if parameter.requires_grad}
        optimizer = self.optimizer
        return self.trained(self.recorder.tap_run, optimizer) if is_torchs(optimizer) else None

    def end(self, paths: str, gradients: list[Any], loss: Any, scale: Any, flags: int) -> None:
        """What a compiled `record` comes to."""
        named = dict(zip(paths.split("\n"), gradients, strict=False))
        loss = loss if flags & HAS_LOSS else None
        self.end_step(self.recorder.tap_run, named, loss, scale, bool(flags & OPTIMIZER_SKIPS))

    @torch.compiler.disable
    def end_step(self, run: int, gradients: Tensors, loss: Any, scale: Any, skips: bool) -> None:
        if not (self.is_recording() and (pipeline := self.recorder.pipeline)):
            return
        with self.warn.on_failure("record a step", but=NumericsError):
            optimizer = self.optimizer_of(run)
            self.start(run, optimizer, gradients.values())
            passes = self.taps_of(optimizer).passes
            passes.end_step()
            self.writer.end_step(run, passes.queue, gradients, loss, scale, skips)
            self.recorder.count({run: 1})
            self.steps.is_recorded = True
            pipeline.before_launch()  # of the next step, so that one which is stopped is whole

    def add_to_step(self, run: int, named: Tensors) -> None:
        """Before its end."""
        if self.is_recording():
            queue = self.taps_of(self.optimizer_of(run)).passes.queue
            own = {name: self.writer.readable(x) for name, x in named.items()}
            self.writer.write(run, queue, own, follows_end=False)

    def start(self, run: int, optimizer: Any, seen: Iterable[Any]) -> None:
        """Notes in the run what its first step shows, before the optimizer has changed anything."""
        if hasattr(self.model, "trainable_variables") or hasattr(optimizer, "scale_loss"):
            self.recorder.describe(run, framework="keras-torch")
            self.describe_step(self.recorder, run, optimizer)
        elif run not in self._started:
            self.recorder.describe(run, framework=TORCH)
            self.describe_dtype(run, seen)
            self.steps.dtypes.clear()
        if run not in self._started and self.recorder.pipeline:
            self._started.add(run)
            self.recorder.pipeline.before_launch()
            if is_torchs(optimizer):
                optimizers.start(self.recorder, run, optimizer, self._owners.get(run, {}))
            elif optimizer is not None:
                self._keras.start(run, optimizer)

    def describe_dtype(self, run: int, seen: Iterable[Any]) -> None:
        if run != NO_RUN and not keras_parts.backend_of(self.model):
            dtypes = self.steps.dtypes | {x.dtype for x in seen if x is not None}
            names = (name for name in _NARROWEST_FIRST if getattr(torch, name) in dtypes)
            self.recorder.describe(run, compute_dtype=next(names, None))


def is_torchs(optimizer: Any) -> bool:
    return hasattr(optimizer, "param_groups")
