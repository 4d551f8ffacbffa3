"""Explaining a fault when it first shows, by replaying the step that is about to run."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._capture.optimizers import OptimizerWatch
from probe._capture.session import Session
from probe._core.warn import logger
from probe._findings.finding import Finding, Findings, to_fields

Method = Callable[..., Any]
_Replay = tuple[Any, tuple[Any, ...]]  # what `explain` takes

_RUNS_KEPT = 8  # a replay keeps its model alive, and a sweep trains many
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
        self._channels: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        """The runs that each step records to. A step is a tf.function, or a model under fit."""
        self._replays: dict[int, _Replay] = {}  # each run's latest step
        self._explained: set[tuple[int, str]] = set()
        self._is_busy = False

    def watch(self, package: ModuleType) -> None:
        add = self._session.interceptions.add
        add(type(tf.function(lambda: None)), "__call__", self._call_function)
        trainer = next(c for c in package.Model.__mro__ if "make_train_function" in vars(c))
        add(trainer, "make_train_function", self._make_train_function)

    def finish(self) -> None:
        """Explain an error that showed too late to be caught before a step."""
        self._explain(self._newly_harmed(wait=True))
        self._replays.clear()

    def _call_function(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_busy or not self._optimizers.is_active or not tf.executing_eagerly():
            return method(function, *args, **kwargs)
        replay = (functools.partial(function, **kwargs) if kwargs else function, args)
        harmed = self._newly_harmed() if function in self._channels else set()
        return self._run_step(function, replay, harmed, lambda: method(function, *args, **kwargs))

    def _make_train_function(self, method: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
        previous = model.train_function
        method(model, *args, **kwargs)
        if model.train_function is not previous:
            model.train_function = functools.partial(self._train, model, model.train_function)
        return model.train_function

    def _train(self, model: Any, train_function: Method, batches: Any) -> Any:
        harmed, own = self._newly_harmed(), self._channels.get(model, set())
        replay = next(filter(None, map(self._replays.get, own)), None)
        if harmed & own or replay is None:
            with self._session.warn.on_failure("take a batch to explain"):
                if not model.distribute_strategy.num_replicas_in_sync > 1:
                    taken, batches = _borrow(batches, _steps_per_call(model))
                    if taken:
                        replay = (model, taken[0] if type(taken[0]) is tuple else (taken[0],))
        self._is_busy = True
        try:
            return self._run_step(model, replay, harmed, lambda: train_function(batches))
        finally:
            self._is_busy = False

    def _run_step(self, step: Any, replay: _Replay | None, harmed: set[int], run: Method) -> Any:
        self._keep(step, replay)
        self._explain(harmed)
        steps_seen = self._optimizers.steps_seen.copy()
        result = run()
        if recorded := self._optimizers.steps_seen - steps_seen:
            if step not in self._channels and len(self._replays) >= _RUNS_KEPT:
                self.finish()
            self._channels.setdefault(step, set()).update(recorded)
            self._keep(step, replay)
        return result

    def _keep(self, step: Any, replay: _Replay | None) -> None:
        if replay:
            self._replays.update(dict.fromkeys(self._channels.get(step, ()), replay))

    def _newly_harmed(self, *, wait: bool = False) -> set[int]:
        new = self._session.harms(wait=wait) - self._explained
        self._explained |= new
        return {channel for channel, _ in new}

    def _explain(self, channels: set[int]) -> None:
        """Runs that share a step share one replay."""
        sharing: dict[int, list[int]] = {}
        for channel in sorted(channels):
            sharing.setdefault(id(self._replays.get(channel)), []).append(channel)
        for group in sharing.values():
            replay = self._replays.get(group[0])
            was_active, self._optimizers.is_active = self._optimizers.is_active, False
            try:
                with self._session.warn.on_failure("explain the step"):
                    from probe._explain import explain

                    found = explain(replay[0], *replay[1]) if replay else [_OUT_OF_REACH]
                    self._save(Findings(found), group)
            finally:
                self._optimizers.is_active = was_active

    def _save(self, findings: Findings, channels: list[int]) -> None:
        if findings:
            logger.error("probe replayed a step:\n%s", findings)
        recorder = self._session.recorder
        with recorder.pacer.lock:
            for channel in channels:
                recorder.channels[channel].save_findings(map(to_fields, findings))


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
