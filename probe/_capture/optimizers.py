"""Recording steps that someone else wrote, at the optimizer. Each optimizer gets a run."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import tensorflow as tf

from probe._capture.gradients import name_gradients
from probe._capture.session import Session
from probe._tf.private import graphs, keras_parts

Method = Callable[..., Any]


class _Differentiation(NamedTuple):
    graph: tf.Graph | None
    loss: Any
    variables: set[int]


class _Caller:
    """What one replica, or one thread without a strategy, has done in the step under way."""

    def __init__(self) -> None:
        self.is_applying = False
        self.differentiations = collections.deque[_Differentiation](maxlen=8)
        self.before_unscaling: dict[int, tuple[tf.Graph | None, list[Any]]] = {}


class OptimizerWatch:
    def __init__(self, session: Session) -> None:
        self.is_active = True
        self.channels: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.steps_seen = collections.Counter[int]()
        """For each channel, counts a step when it is traced or run eagerly."""
        self._session = session
        self._callers: dict[tuple[int, int], _Caller] = collections.defaultdict(_Caller)

    def watch(self, package: ModuleType) -> None:
        add = self._session.interceptions.add
        add(tf.GradientTape, "gradient", self._gradient)
        if keras_parts.is_keras_2(package):
            methods: dict[str, Method] = {
                "apply_gradients": self._apply_pairs,
                "get_unscaled_gradients": self._unscale,
            }
        else:
            methods = {"apply": self._apply}
        for cls, name in keras_parts.optimizer_methods(package, *methods):
            add(cls, name, methods[name])

    def _caller(self) -> _Caller | None:
        if not self.is_active or tf.distribute.in_cross_replica_context():
            return None
        # A strategy moves a replica from thread to thread.
        thread = 0 if tf.distribute.has_strategy() else threading.get_ident()
        caller = self._callers[graphs.replica_id(), thread]
        return None if caller.is_applying else caller  # an inner optimizer never sees a skip

    def _gradient(
        self, method: Method, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (caller := self._caller()) and isinstance(target, tf.Tensor):
            variables = set(map(id, tf.nest.flatten(sources)))
            caller.differentiations.appendleft(
                _Differentiation(graphs.current_graph(), target, variables)
            )
        return method(tape, target, sources, *args, **kwargs)

    def _unscale(self, method: Method, optimizer: Any, grads: Any) -> Any:
        """Keras 2 is handed unscaled gradients to apply; a run holds them as the tape gave them."""
        if caller := self._caller():
            grads = list(grads)
            caller.before_unscaling[id(optimizer)] = (graphs.current_graph(), grads)
        return method(optimizer, grads)

    def _apply(
        self, method: Method, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        def apply() -> Any:
            return method(optimizer, grads, trainable_variables)

        if trainable_variables is None:
            return self._step(optimizer, grads, keras_parts.known_variables(optimizer), apply)
        trainable_variables = list(trainable_variables)
        return self._step(optimizer, grads, trainable_variables, apply)

    def _apply_pairs(
        self, method: Method, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return self._step(
            optimizer, gradients, variables, lambda: method(optimizer, pairs, *args, **kwargs)
        )

    def _step(
        self, optimizer: Any, gradients: Sequence[Any], variables: list[Any], apply: Method
    ) -> Any:
        caller = self._caller()
        if caller is None:
            return apply()
        if variables:
            self._record(caller, optimizer, gradients, variables)
        caller.is_applying = True
        try:
            return apply()
        finally:
            caller.is_applying = False

    def _record(
        self, caller: _Caller, optimizer: Any, gradients: Sequence[Any], variables: list[Any]
    ) -> None:
        session, named, loss, scale = self._session, None, None, None
        with session.warn.on_failure("read an optimizer's gradients"):
            if hasattr(optimizer, "get_unscaled_gradients"):
                graph, scaled = caller.before_unscaling.pop(id(optimizer), (None, []))
                if graphs.is_within(graph) and len(scaled) == len(variables):
                    gradients = scaled
                else:
                    scale = 1.0
            loss = session.scalings.unscaled(optimizer, _take_loss(caller, variables))
            named = name_gradients(gradients, variables, "the optimizer's list")
        if named is not None:
            channel = self.channel_of(optimizer)
            self.steps_seen[channel] += 1
            session.record(channel, named, optimizer, loss, scale)

    def channel_of(self, optimizer: Any) -> int:
        if optimizer not in self.channels:
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            name = getattr(inner, "name", None) or type(inner).__name__
            taken = [channel.about["label"] for channel in self._session.recorder.channels]
            label = f"{name}#{len(taken) + 1}" if name in taken else name
            self.channels[optimizer] = self._session.new_run(label)
        return self.channels[optimizer]


def _take_loss(caller: _Caller, variables: list[Any]) -> Any:
    """What was last differentiated with respect to these variables, if it is within reach."""
    for index, (graph, loss, sources) in enumerate(caller.differentiations):
        if not sources.isdisjoint(map(id, variables)) and graphs.is_within(graph):
            del caller.differentiations[index]
            return loss
    return None
