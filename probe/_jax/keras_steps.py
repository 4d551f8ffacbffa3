"""Recording Keras's steps on JAX, at the optimizer."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax

from probe._core.patching import argument
from probe._core.roles import Role
from probe._findings.errors import NumericsError
from probe._jax import private, trees
from probe._keras import keras_parts
from probe._recording.float8 import fullness
from probe._recording.instrument import Interception, Method
from probe._recording.names import VariableNames, is_state, name_gradients

if TYPE_CHECKING:
    from probe._jax.instrument import JaxInstrument, Tensors


class _Pass(threading.local):
    """What the step under way has shown. JAX's steps are pure, so no variable holds these."""

    def __init__(self) -> None:
        self.is_applying = self.is_recorded = self.is_applied = False
        self.loss = self.unscaled_loss = self.scale = None
        self.statistics: list[tuple[Any, Any]] = []


class KerasSteps:
    def __init__(self, instrument: JaxInstrument) -> None:
        self._instrument, self._pass = instrument, _Pass()
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._state_names: dict[int, VariableNames] = {}

    def interceptors(self, keras: ModuleType) -> list[Interception]:
        methods = {
            "scale_loss": self._scale_loss,
            "stateless_apply": self._stateless_apply,
            "apply": self._apply,
        }
        found = [
            (c, name, methods[name]) for c, name in keras_parts.optimizer_methods(keras, *methods)
        ]
        found.append((keras.Layer, "stateless_call", self._stateless_call))
        if self._instrument.follows_optimizers:
            found.append((jax, "value_and_grad", self._value_and_grad))
        return found

    def models_of(self, optimizer: Any) -> list[Any]:
        trained = set(map(id, keras_parts.known_variables(optimizer)))
        return [m for m in self._models if not trained.isdisjoint(map(id, m.trainable_variables))]

    def gradients(self, run: int, gradients: Any, variables: list[Any], owner: str) -> Tensors:
        found = name_gradients(gradients, variables, self._instrument.names[run], owner)
        return {name: None if private.is_made_of_zeros(g) else g for name, g in found.items()}

    def end_users_step(self, gradients: Tensors, loss: Any, scale: Any) -> None:
        """A loop may call `record` before it applies the update, or after."""
        instrument, seen = self._instrument, self._pass
        seen.is_recorded, seen.is_applied = not seen.is_applied, False
        used, seen.scale = seen.scale, None
        if scale is None and (optimizer := instrument.optimizer) is not None:
            scale = used if private.is_in_reach(used) else None
            if scale is None and not private.is_tracing():
                scale = keras_parts.loss_scale(optimizer)
        self._end_step(
            instrument.recorder.tap_run, instrument.optimizer, gradients, {}, loss, scale
        )

    def _end_step(
        self, run: int, optimizer: Any, gradients: Tensors, state: Tensors, loss: Any, scale: Any
    ) -> None:
        with self._instrument.warn.on_failure("describe the run"):
            self._instrument.describe_step(self._instrument.recorder, run, optimizer)
        skips = hasattr(optimizer, "initial_scale")
        self._instrument.end_step(run, gradients, state, loss, scale, skips)

    def _value_and_grad(self, method: Method, /, *args: Any, **kwargs: Any) -> Method:
        differentiate = method(*args, **kwargs)

        @functools.wraps(differentiate)
        def noting_the_loss(*args: Any, **kwargs: Any) -> Any:
            result = differentiate(*args, **kwargs)
            self._pass.loss = jax.tree.leaves(result)[0]
            return result

        return noting_the_loss

    def _scale_loss(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._instrument.warn.on_failure("read the loss scale"):
            self._pass.unscaled_loss = private.primal(argument(args, kwargs, 0, "loss"))
            self._pass.scale = private.primal(keras_parts.loss_scale(optimizer))
        return method(optimizer, *args, **kwargs)

    def _stateless_call(self, method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(model, *args, **kwargs)
        self._models.add(model)
        if self._instrument.options.weights and private.is_deriving():
            with self._instrument.warn.on_failure("record the weights"):
                own = set(map(id, model.non_trainable_weights))  # with no seed or metric
                pairs = zip(model.non_trainable_variables, result[1], strict=True)
                self._pass.statistics += [(v, private.primal(x)) for v, x in pairs if id(v) in own]
        return result

    def _stateless_apply(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = ("optimizer_variables", "grads", "trainable_variables")
        state, gradients, before = (argument(args, kwargs, *each) for each in enumerate(names))
        result = self._applying(lambda: method(optimizer, *args, **kwargs))
        if not self._pass.is_applying:
            variables = keras_parts.known_variables(optimizer)
            self._record(
                optimizer,
                lambda: (
                    gradients,
                    variables,
                    before,
                    keras_parts.loss_scale(optimizer, state),
                    *result,
                ),
            )
        return result

    def _apply(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        gradients = argument(args, kwargs, 0, "grads")
        variables = argument(args, kwargs, 1, "trainable_variables")
        variables = keras_parts.known_variables(optimizer) if variables is None else variables
        if self._pass.is_applying or not all(
            isinstance(x, Sequence) for x in (gradients, variables)
        ):
            return method(optimizer, *args, **kwargs)
        before, scale = _values(variables), keras_parts.loss_scale(optimizer)
        result = self._applying(lambda: method(optimizer, *args, **kwargs))
        self._record(
            optimizer,
            lambda: (
                gradients,
                variables,
                before,
                scale,
                _values(variables),
                _values(optimizer.variables),
            ),
        )
        return result

    def _applying(self, apply: Callable[[], Any]) -> Any:
        """An inner optimizer never sees a skip, so only the outermost call is recorded."""
        was_applying, self._pass.is_applying = self._pass.is_applying, True
        try:
            return apply()
        finally:
            self._pass.is_applying = was_applying

    def _record(self, optimizer: Any, read: Callable[[], tuple[Any, ...]]) -> None:
        instrument, seen = self._instrument, self._pass
        losses, statistics = (seen.unscaled_loss, seen.loss), seen.statistics
        seen.loss, seen.unscaled_loss, seen.statistics = None, None, []
        with instrument.warn.on_failure("read an optimizer's step", but=NumericsError):
            gradients, variables, before, scale, after, slots = read()
            if not instrument.trains_with(optimizer, variables):
                return
            follows = instrument.follows_optimizers
            run = instrument.run_for(optimizer) if follows else instrument.recorder.tap_run
            state = {}
            if instrument.options.weights:
                names = instrument.names[run]
                own_names = self._state_names.setdefault(
                    run, VariableNames(keras_parts.state_path(optimizer))
                )
                changes = list(map(trees.change, before, after))
                weights = [*zip(variables, after, strict=True)]
                weights += [(v, x) for v, x in statistics if private.is_in_reach(x)]
                state = {
                    **_named(Role.UPDATE, names, zip(variables, changes, strict=True)),
                    **_named(Role.WEIGHT, names, weights),
                    **_named(
                        Role.OPTIMIZER, own_names, zip(optimizer.variables, slots, strict=True)
                    ),
                }
            if follows:
                loss = next((x for x in losses if x is not None and private.is_in_reach(x)), None)
                named = self.gradients(run, gradients, variables, "the optimizer's list")
                if full := fullness(instrument.names[run], variables, gradients, before):
                    instrument.write(run, tuple(full), [*full.values()])
                self._end_step(run, optimizer, named, state, loss, scale)
            elif state:
                follows_end = seen.is_recorded
                seen.is_recorded, seen.is_applied = False, not follows_end
                instrument.write(run, tuple(state), [*state.values()], follows_end=follows_end)
                instrument.has_recorded_weights = True


def _values(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _named(role: Role, names: VariableNames, pairs: Any) -> Tensors:
    pairs = [pair for pair in pairs if role is not Role.UPDATE or not is_state(pair[0])]
    floats = {id(variable): (variable, x) for variable, x in pairs if trees.is_float_array(x)}
    paths = names.of([variable for variable, _ in floats.values()])
    return {role.named(path): x for path, (_, x) in zip(paths, floats.values(), strict=True)}
