"""Seeing the batches that Keras's train function is about to take."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf


class BatchPeeker:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._waiting: collections.deque[Any] = collections.deque()
        self._feed: tf.data.Iterator | None = None
        self._count, self._spec = 0, None

    def peek(self, batches: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
        """The batches of the next call, and an iterator that gives it those same batches."""
        if self._count != 1:  # in Keras 2 it is a variable, and reading that waits for the device
            self._count = int(self._model.steps_per_execution or 1)
        spec = batches.element_spec if isinstance(batches, tf.data.Iterator) else None
        if spec != self._spec:
            self._spec, self._feed = spec, None
        taken = list(itertools.islice(batches, self._count))
        return taken, self.iterator_of(taken) if taken else batches

    def iterator_of(self, taken: list[Any]) -> Iterator[Any]:
        is_keras_3 = not hasattr(self._model, "train_tf_function")
        if self._spec is None or (is_keras_3 and self._count == 1):
            return iter(taken)
        # A traced function takes only tf.data's iterators, and making one is slow.
        if self._feed is None or self._waiting:
            self._waiting = collections.deque()
            self._feed = _feed_from(self._waiting, self._spec)
        self._waiting += taken
        feed = self._feed
        if len(taken) < self._count:
            self._feed = None  # this call reads it to its end
        return feed


def _feed_from(waiting: collections.deque[Any], spec: Any) -> tf.data.Iterator:
    def generate() -> Iterator[Any]:
        while waiting:
            yield waiting.popleft()

    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
    return iter(dataset.with_options(options))


def as_arguments(batch: Any) -> tuple[Any, ...]:
    return batch if type(batch) is tuple else (batch,)
