"""Following gradient tapes, to tell which taps belong to a step."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from probe._core.calls import UsersCall
from probe._core.patching import Interceptor
from probe._tf.private import graphs

Method = Callable[..., Any]


class _Step(threading.local):
    """The step that a thread has begun, and not yet recorded."""

    has_raised = False
    call: UsersCall | None = None  # that opened its latest tape


class _Order:
    """Which of a step's two ends a replica has come to first."""

    is_recorded = is_applied = False


class Passes:
    """An exception that passes through a step abandons it, and then its taps are discarded.

    Python announces no exception, so one is seen where it leaves a tape, where an op raises it, or
    from the call that it ended. The step is given up only if another pass begins: whoever
    catches the exception may still go on to record it.
    """

    def __init__(self, discard_taps: Callable[[], None], on_pass: Callable[[], None]) -> None:
        self._on_pass = on_pass
        self.has_taps = False
        self._orders: dict[int, _Order] = collections.defaultdict(_Order)
        self._discard_taps = discard_taps
        self._step = _Step()
        self._with_own_tape: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def interceptors(self) -> list[tuple[Any, str, Interceptor]]:
        return [
            (tf.GradientTape, "__enter__", self._enter_tape),
            (tf.GradientTape, "__exit__", self._exit_tape),
            (tf.errors.OpError, "__init__", self._new_op_error),
        ]

    def has_own_tape(self, graph: tf.Graph) -> bool:
        return graph in self._with_own_tape

    def before_pass(self) -> None:
        self._on_pass()
        step = self._step
        if not self.has_taps or graphs.tape_is_recording():
            return
        if step.has_raised or (step.call and step.call.has_raised()):
            self._forget_step()
            self._discard_taps()

    @property
    def is_recorded(self) -> bool:
        """Whether an update that is applied now belongs to a step that has ended."""
        return self._order().is_recorded

    def note_update(self) -> None:
        self._order().is_applied = not self.is_recorded

    def note_record(self) -> None:
        """A loop may call `record` before it applies the update, or after."""
        order = self._order()
        order.is_recorded, order.is_applied = not order.is_applied, False
        self._forget_step()

    def _order(self) -> _Order:
        return self._orders[0 if tf.distribute.in_cross_replica_context() else graphs.replica_id()]

    def _forget_step(self) -> None:
        self._step.has_raised, self._step.call = False, None

    def _enter_tape(self, method: Method, tape: Any) -> Any:
        self._order().is_recorded = self._order().is_applied = False
        if (graph := graphs.function_graph()) is not None:
            self._with_own_tape.add(graph)
        elif tf.executing_eagerly() and not graphs.tape_is_recording():
            self.before_pass()
            self._step.has_raised, self._step.call = False, UsersCall.now()
        return method(tape)

    def _exit_tape(self, method: Method, tape: Any, kind: Any, *rest: Any) -> Any:
        self._step.has_raised |= kind is not None and tf.executing_eagerly()
        return method(tape, kind, *rest)

    def _new_op_error(self, method: Method, error: Any, /, *args: Any, **kwargs: Any) -> None:
        self._step.has_raised |= not isinstance(error, tf.errors.OutOfRangeError)  # data ran out
        method(error, *args, **kwargs)
