"""Recording steps that someone else wrote, at the optimizer. Each optimizer gets a run."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterator, Sequence, ValuesView
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from probe._core.patching import Interceptor, argument
from probe._core.warn import WarnOnce
from probe._keras import keras_parts
from probe._recording.names import VariableNames, name_gradients
from probe._scan.tensors import is_tensorflow_value
from probe._tf.gradients import dense_gradients
from probe._tf.keeping import Recall
from probe._tf.private import graphs
from probe._tf.private.loss_scales import loss_scale_of
from probe._tf.scalings import Scalings

Method = Callable[..., Any]


class Runs(Protocol):
    warn: WarnOnce
    scalings: Scalings
    names: dict[int, VariableNames]

    def run_for(self, optimizer: Any) -> int: ...

    def introduce(self, run: int, optimizer: Any, variables: Sequence[Any]) -> None: ...

    def add_fullness(self, run: int, variables: Sequence[Any], gradients: Any) -> None: ...

    def end_step(
        self,
        run: int,
        gradients: dict[str, Any],
        optimizer: Any,
        loss: Any,
        loss_scale: Any,
        are_totals: bool,
    ) -> None: ...

    def before_update(self, optimizer: Any, variables: Sequence[Any]) -> Method | None: ...


class _Differentiation(NamedTuple):
    loss: Recall
    variables: set[int]


class _Caller:
    """What one replica, or one thread without a strategy, has done in the step under way."""

    def __init__(self) -> None:
        self.is_applying = False
        self.differentiations = collections.deque[_Differentiation](maxlen=8)
        self.before_unscaling: dict[int, tuple[tf.Graph | None, list[Any]]] = {}


class OptimizerWatch:
    """Its interceptors pass every call on as it was made. One whose arguments they cannot read, as
    a subclass may have, is recorded where it calls the method that it overrides.

    Unless it `records`, it leaves the gradients to the user, and only tells of each update.
    """

    def __init__(self, owner: Runs, *, records: bool) -> None:
        self._owner, self._records = owner, records
        self._callers: dict[tuple[int, int], _Caller] = collections.defaultdict(_Caller)

    def interceptors(self, package: ModuleType) -> list[tuple[Any, str, Interceptor]]:
        methods: dict[str, Interceptor] = {"apply": self._apply}
        if keras_parts.is_keras_2(package):
            methods = {
                "apply_gradients": self._apply_pairs,
                "get_unscaled_gradients": self._unscale,
            }
        owners = keras_parts.optimizer_methods(package, *methods)
        return [(tf.GradientTape, "gradient", self._gradient)] * self._records + [
            (cls, name, methods[name]) for cls, name in owners
        ]

    def _caller(self) -> _Caller | None:
        if tf.distribute.in_cross_replica_context():
            return None
        # A strategy moves a replica from thread to thread.
        thread = 0 if tf.distribute.has_strategy() else threading.get_ident()
        caller = self._callers[graphs.replica_id(), thread]
        return None if caller.is_applying else caller  # an inner optimizer never sees a skip

    def _gradient(self, method: Method, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = argument(args, kwargs, 0, "target")
        if (caller := self._caller()) and isinstance(target, tf.Tensor):
            with self._owner.warn.on_failure("read a tape's sources"):
                variables = set(map(id, tf.nest.flatten(argument(args, kwargs, 1, "sources"))))
                loss = self._owner.scalings.unscaled(target)
                caller.differentiations.appendleft(_Differentiation(loss, variables))
        return method(tape, *args, **kwargs)

    def _unscale(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Keras 2 is handed unscaled gradients to apply; a run holds them as the tape gave them."""
        gradients, args = _read_list(args, kwargs, 0, "grads")
        if self._records and (caller := self._caller()):
            caller.before_unscaling[id(optimizer)] = (graphs.current_graph(), gradients or [])
        return method(optimizer, *args, **kwargs)

    def _apply(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        gradients, args = _read_list(args, kwargs, 0, "grads")
        variables, args = _read_list(args, kwargs, 1, "trainable_variables")
        if all(extra is None for extra in (*args, *kwargs.values())[1:]):
            variables = keras_parts.known_variables(optimizer)
        return self._step(
            optimizer, gradients, variables, lambda: method(optimizer, *args, **kwargs)
        )

    def _apply_pairs(self, method: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        pairs, args = _read_list(args, kwargs, 0, "grads_and_vars")
        gradients = variables = None
        if pairs and all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
            gradients, variables = map(list, zip(*pairs, strict=True))
        are_totals = bool(kwargs.get("skip_gradients_aggregation")) or not kwargs.get(
            "experimental_aggregate_gradients", True
        )
        return self._step(
            optimizer, gradients, variables, lambda: method(optimizer, *args, **kwargs), are_totals
        )

    def _step(
        self,
        optimizer: Any,
        gradients: list[Any] | None,
        variables: list[Any] | None,
        apply: Method,
        are_totals: bool = False,
    ) -> Any:
        caller = self._caller()
        if not (caller and gradients and variables and _are_gradients(gradients, variables)):
            return apply()
        if self._records:
            self._record(caller, optimizer, gradients, variables, are_totals)
        after_update = None
        with self._owner.warn.on_failure("record the weights"):
            after_update = self._owner.before_update(optimizer, variables)
        caller.is_applying = True
        try:
            result = apply()
        finally:
            caller.is_applying = False
        if after_update:
            with self._owner.warn.on_failure("record the weights"):
                after_update()
        return result

    def _record(
        self,
        caller: _Caller,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        are_totals: bool,
    ) -> None:
        owner, named, loss, scale = self._owner, None, None, None
        with owner.warn.on_failure("read an optimizer's gradients"):
            if (scaling := loss_scale_of(optimizer)) and not scaling.unscales_itself:
                graph, scaled = caller.before_unscaling.pop(id(optimizer), (None, []))
                if graphs.is_within(graph) and len(scaled) == len(variables):
                    gradients, are_totals = scaled, False
                else:
                    scale = 1.0
            loss = _take_loss(caller, variables)
            run = owner.run_for(optimizer)
            owner.introduce(run, optimizer, variables)
            given = name_gradients(gradients, variables, owner.names[run], "the optimizer's list")
            named = dense_gradients(given)
        if named is not None:
            owner.add_fullness(run, variables, gradients)
            owner.end_step(run, named, optimizer, loss, scale, are_totals)


def _read_list(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str
) -> tuple[list[Any] | None, tuple[Any, ...]]:
    """An argument's items, and `args` to pass on. An iterator is replaced, since it is used up."""
    value = argument(args, kwargs, position, name)
    if not isinstance(value, Iterator | Sequence | ValuesView):
        return None, args
    items = list(value)
    if isinstance(value, Iterator) and name in kwargs:
        kwargs[name] = iter(items)
    elif isinstance(value, Iterator):
        args = (*args[:position], iter(items), *args[position + 1 :])
    return items, args


def _are_gradients(gradients: list[Any], variables: list[Any]) -> bool:
    are_tensors = all(g is None or is_tensorflow_value(g) or hasattr(g, "dtype") for g in gradients)
    are_variables = all(hasattr(variable, "assign") for variable in variables)
    return are_tensors and are_variables and len(gradients) == len(variables)


def _take_loss(caller: _Caller, variables: list[Any]) -> Any:
    """What was last differentiated with respect to these variables, if it is within reach."""
    for index, (recall, sources) in enumerate(caller.differentiations):
        if not sources.isdisjoint(map(id, variables)) and (loss := recall()) is not None:
            del caller.differentiations[index]
            return loss
    return None
