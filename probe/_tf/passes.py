"""Following gradient tapes, to tell which taps belong to a step."""

from __future__ import annotations

import dis
import inspect
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf

from probe._tf.patching import Interceptor
from probe._tf.private import graphs

Method = Callable[..., Any]


class _Step(threading.local):
    """The step that a thread has begun, and not yet recorded."""

    has_raised = False
    frame: FrameType | None = None  # that opened its latest tape


class Passes:
    """An exception that passes through a step abandons it, and then its taps are discarded.

    Python announces no exception, so one is seen where it leaves a tape, where an op raises it, or
    from the function that it ended. The step is given up only if another pass begins: whoever
    catches the exception may still go on to record it.
    """

    def __init__(self, discard_taps: Callable[[], None]) -> None:
        self.has_taps = False
        self.is_recorded = False
        """Whether an update that is applied now belongs to a step that has ended."""
        self._is_applied = False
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
        step = self._step
        if (step.has_raised or _ended_by_raising(step.frame)) and not graphs.tape_is_recording():
            self._forget_step()
            if self.has_taps:
                self._discard_taps()

    def note_update(self) -> None:
        self._is_applied = not self.is_recorded

    def note_record(self) -> None:
        """A loop may call `record` before it applies the update, or after."""
        self.is_recorded, self._is_applied = not self._is_applied, False
        self._forget_step()

    def _forget_step(self) -> None:
        self._step.has_raised, self._step.frame = False, None

    def _enter_tape(self, method: Method, tape: Any) -> Any:
        self.is_recorded = self._is_applied = False
        if (graph := graphs.function_graph()) is not None:
            self._with_own_tape.add(graph)
        elif tf.executing_eagerly() and not graphs.tape_is_recording():
            self.before_pass()
            self._step.frame = _users_frame()
        return method(tape)

    def _exit_tape(self, method: Method, tape: Any, kind: Any, *rest: Any) -> Any:
        self._step.has_raised |= kind is not None and tf.executing_eagerly()
        return method(tape, kind, *rest)

    def _new_op_error(self, method: Method, error: Any, /, *args: Any, **kwargs: Any) -> None:
        self._step.has_raised |= not isinstance(error, tf.errors.OutOfRangeError)  # data ran out
        method(error, *args, **kwargs)


def _users_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("probe._tf."):
        frame = frame.f_back
    return frame


def _ended_by_raising(frame: FrameType | None) -> bool:
    running = inspect.currentframe() if frame else None
    while running is not None and running is not frame:
        running = running.f_back
    if frame is None or running is frame:
        return False
    last = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return not last.startswith(("RETURN", "YIELD", "RESUME"))
