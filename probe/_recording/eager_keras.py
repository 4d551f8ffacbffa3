"""Recording Keras's steps at the optimizer, on a backend that runs them in Python: PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from probe._core.patching import argument
from probe._core.roles import path_of
from probe._findings.errors import NumericsError
from probe._keras import keras_parts
from probe._recording import description
from probe._recording.float8 import fullness
from probe._recording.instrument import Interception, Method
from probe._recording.names import VariableNames, is_state, name_gradients


class KerasSteps:
    def __init__(
        self, instrument: Any, take_loss: Callable[[Any], Any], keep_weights: Callable[..., Any]
    ) -> None:
        """`take_loss` gives what was differentiated, for a step that does not scale its loss."""
        self._instrument, self._is_applying = instrument, False
        self._take_loss, self._keep_weights = take_loss, keep_weights
        self._loss: Any = None
        self._scale: Any = None
        """As it was when the loss was scaled. An update may change it."""

    def interceptors(self, keras: ModuleType) -> list[Interception]:
        methods = {"scale_loss": self._scale_loss, "apply": self._apply}
        found = keras_parts.optimizer_methods(keras, *methods)
        return [(kind, name, methods[name]) for kind, name in found]

    def start(self, run: int, optimizer: Any) -> None:
        variables = keras_parts.known_variables(optimizer)
        description.start(self._instrument.recorder, run, optimizer, variables)

    def take_scale(self, optimizer: Any) -> Any:
        used, self._scale = self._scale, None
        return keras_parts.loss_scale(optimizer) if used is None else used

    def _scale_loss(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        instrument = self._instrument
        if instrument.follows_optimizers or optimizer is instrument.optimizer:
            with instrument.warn.on_failure("read the loss scale"):
                scale = keras_parts.loss_scale(optimizer)
                self._scale = None if scale is None else scale * 1  # a copy
                self._loss = (
                    argument(args, kwargs, 0, "loss") if instrument.follows_optimizers else None
                )
        return method(optimizer, *args, **kwargs)

    def _apply(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An inner optimizer never sees a skip, so only the outermost call is recorded."""
        gradients = argument(args, kwargs, 0, "grads")
        variables = argument(args, kwargs, 1, "trainable_variables")
        variables = keras_parts.known_variables(optimizer) if variables is None else variables
        if self._is_applying or not all(isinstance(x, Sequence) for x in (gradients, variables)):
            return method(optimizer, *args, **kwargs)
        warn, after_update = self._instrument.warn, None
        with warn.on_failure("read an optimizer's step", but=NumericsError):
            after_update = self._before_update(optimizer, gradients, variables)
        self._is_applying = True
        try:
            result = method(optimizer, *args, **kwargs)
        finally:
            self._is_applying = False
        if after_update:
            with warn.on_failure("record the weights"):
                after_update()
        return result

    def _before_update(self, optimizer: Any, gradients: Any, variables: Sequence[Any]) -> Any:
        instrument = self._instrument
        if not instrument.trains_with(optimizer, variables):
            return None
        follows = instrument.follows_optimizers
        run = instrument.run_for(optimizer) if follows else instrument.recorder.tap_run
        names = instrument.names[run]
        if follows:
            named = name_gradients(gradients, variables, names, "the optimizer's list")
            scale, loss, self._loss = self.take_scale(optimizer), self._loss, None
            loss = self._take_loss(None) if loss is None else loss
            paths = {path_of(name): gradient for name, gradient in named.items()}
            if full := fullness(names, variables, gradients):
                instrument.add_to_step(run, full)
            instrument.end_step(run, paths, loss, scale, hasattr(optimizer, "initial_scale"))
        if not instrument.options.weights:
            return None

        def by_path(names: Any, variables: Sequence[Any]) -> dict[str, Any]:
            floats = list({id(v): v for v in variables if "float" in v.dtype}.values())
            return {path: v.value for path, v in zip(names.of(floats), floats, strict=True)}

        owners = instrument.owners(run, [v.value for v in variables]).values()
        others = [v for model in owners for v in getattr(model, "non_trainable_weights", ())]
        others += filter(is_state, variables)
        updated = by_path(names, [v for v in variables if not is_state(v)])
        slots = VariableNames(keras_parts.state_path(optimizer))
        return self._keep_weights(
            instrument,
            run,
            updated,
            lambda: (by_path(names, others), by_path(slots, optimizer.variables)),
        )
