"""Recording what an optimizer's step leaves behind: weights, their updates, and its own state."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from probe._core.roles import Role
from probe._core.weak import WeakAttribute
from probe._recording.names import VariableNames, is_state
from probe._tf import owners
from probe._tf.private.variables import handles_of, optimizer_variables
from probe._tf.routes.device_ring import Resource
from probe._tf.writer import Variables, Writer


class WeightWatch:
    """With no `model`, it looks for those that each optimizer trains."""

    _model = WeakAttribute()

    def __init__(self, writer: Writer, model: Any, names: dict[int, VariableNames]) -> None:
        self._writer, self._model, self._names = writer, model, names
        self._state_names: dict[int, VariableNames] = collections.defaultdict(VariableNames)
        self._first_optimizers: dict[int, int] = {}
        self._models: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]
        self._models = weakref.WeakKeyDictionary()

    def before_update(
        self, run: int, optimizer: Any, variables: Sequence[Any], follows_end: bool
    ) -> Callable[[], None]:
        """Gives the call to make after it."""
        updated = _named([v for v in variables if not is_state(v)], self._names[run], str)
        rest = list(filter(is_state, variables))
        # Where several optimizers share a run, one records the weights that none of them updates.
        if self._first_optimizers.setdefault(run, id(optimizer)) == id(optimizer):
            given = set(map(id, variables))
            rest += [v for v in self._untrained(optimizer, variables) if id(v) not in given]
        statistics = _named(rest, self._names[run], Role.WEIGHT.named)

        def others() -> Variables:
            state = optimizer_variables(optimizer)  # the first update may build it
            return {**statistics, **_named(state, self._state_names[run], Role.OPTIMIZER.named)}

        record = self._writer.before_update(run, updated, others(), follows_end)
        return lambda: record(others())

    def _untrained(self, optimizer: Any, variables: Sequence[Any]) -> list[Any]:
        if optimizer not in self._models:
            found = owners.models_of(variables) if self._model is None else [self._model]
            self._models[optimizer] = list(map(weakref.ref, found))
        rest = {}
        for model in (alive for ref in self._models[optimizer] if (alive := ref()) is not None):
            is_keras = hasattr(model, "non_trainable_weights")  # which leaves out its metrics
            own = model.non_trainable_weights if is_keras else model.non_trainable_variables
            rest.update({id(variable): variable for variable in own})
        return list(rest.values())


def _named(variables: Sequence[Any], names: VariableNames, name: Callable[[str], str]) -> Variables:
    floats = {id(v): v for v in variables if tf.as_dtype(v.dtype).is_floating and handles_of(v)}
    return {
        name(path): [Resource(handle, tf.as_dtype(v.dtype)) for handle in handles_of(v)]
        for path, v in zip(names.of(list(floats.values())), floats.values(), strict=True)
    }
