"""A step that is being watched: how to keep its calls, number them, and run one again."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from probe._attach.catching.batches import BatchPeeker, as_arguments
from probe._attach.catching.journal import Entry, Journal
from probe._attach.catching.store import Store
from probe._recording.recorder import Recorder
from probe._tf.private import accesses, functions, keras_state
from probe._tf.private.call_log import CallLog, call_again
from probe._tf.replay import recorded
from probe._tf.replay.apart import capture_apart
from probe._tf.replay.capture import Trace, parameter_names
from probe._tf.replay.explaining import run_recorded


class FunctionStep:
    """A function or a tf.function of the user's."""

    model = None

    def __init__(self, function: Callable[..., Any], recorder: Recorder, store: Store) -> None:
        self.journal = Journal(store)
        self.is_eager = not functions.is_tf_function(function) or tf.config.functions_run_eagerly()
        self._function, self._launched = function, recorder.steps_launched
        self._launched_before = self._launched.copy()
        self._made = collections.Counter[int]()

    def entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        if kwargs:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        before = self._launched - self._launched_before
        made = self._made = collections.Counter[int]()
        return Entry(args, kwargs, lambda run: range(before[run], before[run] + made[run]))

    def note_steps(self, launched: collections.Counter[int]) -> None:
        """Those that the latest call made."""
        self._made.update(launched)

    def steps(self, run: int) -> int:
        """How many of the run's have been counted. The device may find that to be a multiple."""
        return self._launched[run] - self._launched_before[run]

    def named(self, entry: Entry) -> dict[str, Any]:
        return dict(zip(self._names(len(entry.args)), entry.args, strict=True)) | entry.kwargs

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return parameter_names(self._function)

    def _names(self, count: int) -> list[str]:
        return [*self._parameters[:count], *map(str, range(len(self._parameters), count))]

    def trace(self, entry: Entry) -> Trace:
        if trace := recorded.trace_of_call(entry.log, self.named(entry)):
            return trace
        step = functools.partial(self._function, **entry.kwargs) if entry.kwargs else self._function
        trace = capture_apart(step, entry.args, training=True)
        return recorded.with_kept(trace, recorded.kept_of(entry.log))

    def rerun(self, entry: Entry) -> None:
        """Only a step with no state but its variables has calls that need running again."""
        call_again(entry.log, entry.batch)


class FitStep:
    """A Keras model's train function, which may run several batches in a call."""

    def __init__(self, model: Any, train_function: Callable[[Any], Any], store: Store) -> None:
        self.model, self._train_function = model, train_function
        self.journal = Journal(store, ignored_state=("Iterator",))
        self.is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        self._peeker = BatchPeeker(model)
        self._batches, self._gives_tuples = 0, True

    def entries(self, batches: Iterator[Any]) -> tuple[list[Entry], Iterator[Any]]:
        taken, batches = self._peeker.peek(batches)
        first, log = self._batches, CallLog()
        self._batches += len(taken)
        self._gives_tuples = not taken or type(taken[0]) is tuple
        entries = [
            Entry(as_arguments(batch), {}, _always(first + i), log, (i, len(taken)))
            for i, batch in enumerate(taken)
        ]
        return entries, batches

    def note_steps(self, launched: collections.Counter[int]) -> None:
        """Each batch is taken to make as many as any other."""

    def steps(self, run: int) -> int:
        return self._batches

    def named(self, entry: Entry) -> dict[str, Any]:
        names = ["x", "y", "sample_weight", *map(str, range(3, len(entry.args)))]
        return dict(zip(names, entry.args, strict=False))

    def trace(self, entry: Entry) -> Trace:
        compiled = bool(self.model.jit_compile)
        if trace := recorded.trace_of_batch(entry.log, self.named(entry), *entry.place, compiled):
            return trace
        trace = capture_apart(self.model, entry.args, training=True)
        return recorded.with_kept(trace, recorded.kept_of(entry.log, *entry.place))

    def rerun(self, entry: Entry) -> None:
        """By the train function itself, which gives the very same bits, unless that would change
        more than its variables."""
        if self.journal.other_state:
            step, result = run_recorded(self.trace(entry))
            for variable, value in result.state.items():
                accesses.write(step.inputs[variable.parameter], value)
        else:
            packed = entry.args if self._gives_tuples else entry.args[0]
            with keras_state.one_step_a_call(self.model):
                self._train_function(self._peeker.iterator_of([packed]))


def _always(count: int) -> Callable[[int], range]:
    return lambda run: range(count, count + 1)


Step = FunctionStep | FitStep
