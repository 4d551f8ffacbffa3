"""Telling whether a call of the user's ended in an exception, without holding its frame.

A call that returns frees its frame at once, while its caller is still at the line of the call.
One that raises does not: the traceback has the frame until the exception is forgotten.
"""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class UsersCall:
    """The innermost call under way that is not probe's."""

    def __init__(self, frame: FrameType) -> None:
        self._was_freed_late = False
        self._frame_id, self._caller = id(frame), _place(frame.f_back)
        # The one slot in which a frame can carry something. Only a debugger uses it.
        frame.f_trace = mark = _Mark(self)
        self._mark = weakref.ref(mark)

    @classmethod
    def now(cls) -> UsersCall | None:
        frame = next((f for f in _stack() if not _is_probes(f)), None)
        if frame is None or frame.f_code.co_flags & _SUSPENDS:
            return None
        if isinstance(frame.f_trace, _Mark):
            return frame.f_trace.call
        return cls(frame) if frame.f_trace is None else None

    def has_raised(self) -> bool:
        if (mark := self._mark()) is None:
            return self._was_freed_late
        if any(frame.f_trace is mark for frame in _stack()):
            return False
        # Something has kept the frame. This is rare, so the search may be slow.
        inner = (each.tb_next for each in gc.get_objects() if type(each) is TracebackType)
        return any(each is not None and each.tb_frame.f_trace is mark for each in inner)

    def note_freed(self, by: FrameType | None) -> None:
        is_running = any(id(frame) == self._frame_id for frame in _stack(by))  # under a debugger
        self._was_freed_late = not is_running and _place(by) != self._caller


class _Mark:
    def __init__(self, call: UsersCall) -> None:
        self.call = call

    def __call__(self, *event: Any) -> None:
        """As a trace function, should tracing begin."""

    def __del__(self, current: Any = inspect.currentframe) -> None:
        if by := current().f_back:  # none while Python exits
            self.call.note_freed(by)


def _stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_probes(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("probe.")


def _place(frame: FrameType | None) -> tuple[int, int] | None:
    return None if frame is None else (id(frame.f_code), frame.f_lineno)
