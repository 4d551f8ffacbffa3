"""Explaining a fault when it first shows, by replaying the step that is about to run."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._capture.optimizers import OptimizerWatch
from probe._capture.session import Session
from probe._data.finding import Finding, Findings
from probe._warn import logger

Method = Callable[..., Any]
_Replay = tuple[Any, tuple[Any, ...]]  # what `explain` takes

_OUT_OF_REACH = Finding(
    "note",
    "not-replayed",
    "",
    "The step could not be replayed automatically: it is neither a tf.function nor Keras's fit "
    "on one device.",
    "Call probe.explain(step, *batch) on it.",
)


class Catcher:
    def __init__(self, session: Session, optimizers: OptimizerWatch) -> None:
        self._session, self._optimizers = session, optimizers
        self._steps: weakref.WeakSet[Any] = weakref.WeakSet()
        self._explained: set[str] = set()
        self._last: _Replay | None = None
        self._is_busy = False

    def watch(self, package: ModuleType) -> None:
        add = self._session.interceptions.add
        add(type(tf.function(lambda: None)), "__call__", self._call_function)
        trainer = next(c for c in package.Model.__mro__ if "make_train_function" in vars(c))
        add(trainer, "make_train_function", self._make_train_function)

    def finish(self) -> None:
        """Explain an error that showed too late to be caught before a step."""
        if self._has_new_error(wait=True):
            self._explain(self._last)
        self._last = None

    def _call_function(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_busy or not self._optimizers.is_active or not tf.executing_eagerly():
            return method(function, *args, **kwargs)
        replay = (functools.partial(function, **kwargs) if kwargs else function, args)
        if function in self._steps and self._has_new_error():
            self._explain(replay)
        steps_seen = self._optimizers.steps_seen
        result = method(function, *args, **kwargs)
        if self._optimizers.steps_seen > steps_seen:
            self._steps.add(function)
        if function in self._steps:
            self._last = replay
        return result

    def _make_train_function(self, method: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
        previous = model.train_function
        method(model, *args, **kwargs)
        if model.train_function is not previous:
            model.train_function = functools.partial(self._train, model, model.train_function)
        return model.train_function

    def _train(self, model: Any, train_function: Method, batches: Any) -> Any:
        is_wanted = self._has_new_error()
        if is_wanted or self._last is None or self._last[0] is not model:
            self._last = None
            with self._session.warn.on_failure("take a batch to explain"):
                if not model.distribute_strategy.num_replicas_in_sync > 1:
                    taken, batches = _borrow(batches, _steps_per_call(model))
                    if taken:
                        self._last = (model, taken[0] if type(taken[0]) is tuple else (taken[0],))
        if is_wanted:
            self._explain(self._last)
        self._is_busy = True
        try:
            return train_function(batches)
        finally:
            self._is_busy = False

    def _has_new_error(self, *, wait: bool = False) -> bool:
        return any(e.kind not in self._explained for e in self._session.errors(wait=wait))

    def _explain(self, replay: _Replay | None) -> None:
        self._explained.update(error.kind for error in self._session.errors())
        was_active, self._optimizers.is_active = self._optimizers.is_active, False
        try:
            with self._session.warn.on_failure("explain the step"):
                from probe._explain import explain

                found = explain(replay[0], *replay[1]) if replay else [_OUT_OF_REACH]
                self._save(Findings(found))
        finally:
            self._optimizers.is_active = was_active

    def _save(self, findings: Findings) -> None:
        if findings:
            logger.error("probe replayed a step:\n%s", findings)
        with self._session.recorder.pacer.lock:
            for channel in self._session.harmed_runs():
                channel.save_findings(map(dataclasses.asdict, findings))


def _steps_per_call(model: Any) -> int:
    return int(model.steps_per_execution or 1)


def _borrow(batches: Iterator[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The batches of the next call, and an iterator that gives training those same batches."""
    taken = list(itertools.islice(batches, count))
    if not isinstance(batches, tf.data.Iterator):
        return taken, itertools.chain(taken, batches)
    if not taken:
        return taken, batches
    again = tf.data.Dataset.from_generator(lambda: taken, output_signature=batches.element_spec)
    return taken, iter(again)
