"""A step that is being watched: how to keep its calls, number them, and run one again."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from probe._attach.catching.batches import Borrower, as_arguments
from probe._attach.catching.journal import Entry, Journal
from probe._tf.private import functions, keras_parts
from probe._tf.recorder import Recorder


class FunctionStep:
    """A function or a tf.function of the user's."""

    model = None

    def __init__(self, function: Callable[..., Any], recorder: Recorder) -> None:
        self.journal = Journal()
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

    def to_explain(self, entry: Entry) -> Any:
        return functools.partial(self._function, **entry.kwargs) if entry.kwargs else self._function

    def rerunner(self) -> Callable[[Entry], object]:
        """Only a step with no state but its variables has calls that need running again."""
        return lambda entry: self._function(*entry.args, **entry.kwargs)


class FitStep:
    """A Keras model's train function, which may run several batches in a call."""

    def __init__(self, model: Any, train_function: Callable[[Any], Any]) -> None:
        self.model, self._train_function = model, train_function
        self.journal = Journal(ignored_state=("Iterator",))
        self.is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        self._borrower = Borrower(model)
        self._batches, self._gives_tuples = 0, True

    def entries(self, batches: Iterator[Any]) -> tuple[list[Entry], Iterator[Any]]:
        taken, batches = self._borrower.borrow(batches)
        counts = range(self._batches, self._batches + len(taken))
        self._batches += len(taken)
        self._gives_tuples = not taken or type(taken[0]) is tuple
        pairs = zip(taken, counts, strict=True)
        return [Entry(as_arguments(batch), {}, _always(count)) for batch, count in pairs], batches

    def note_steps(self, launched: collections.Counter[int]) -> None:
        """Each batch is taken to make as many as any other."""

    def steps(self, run: int) -> int:
        return self._batches

    def _packed(self, entry: Entry) -> Any:
        return entry.args if self._gives_tuples else entry.args[0]

    def to_explain(self, entry: Entry) -> Any:
        return self.model

    def rerunner(self) -> Callable[[Entry], object]:
        """By the train function itself, which gives the very same bits, unless that would move
        its random ops on."""
        model = self.model

        def repeat(entry: Entry) -> None:
            with keras_parts.one_step_a_call(model):
                self._train_function(self._borrower.lend([self._packed(entry)]))

        def train(batch: Any) -> Any:
            step = functions.python_body(model.train_step)
            return model.distribute_strategy.run(step, args=(batch,))

        if not self.journal.other_state:
            return repeat
        compiled = tf.function(train, autograph=False, jit_compile=model.jit_compile or None)
        return lambda entry: compiled(self._packed(entry))


def _always(count: int) -> Callable[[int], range]:
    return lambda run: range(count, count + 1)


Step = FunctionStep | FitStep
