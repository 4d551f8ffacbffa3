"""Where a stream's chunks go: to its log file, and while that cannot be written, to a backlog."""

from __future__ import annotations

from probe._core.warn import WarnOnce
from probe._storage.log_file import LogFile
from probe._storage.sources import Scratch, Source


class Sink:
    """With no log file, everything stays in the backlog."""

    def __init__(self, log: LogFile | None, warn: WarnOnce) -> None:
        self._log, self._warn = log, warn
        self._backlog = Scratch()
        self._is_writable = self._was_written = False

    @property
    def parts(self) -> list[Source]:
        return [self._log, self._backlog] if self._log and self._was_written else [self._backlog]

    @property
    def is_behind(self) -> bool:
        return self._log is not None and not self._is_writable

    def catch_up(self) -> bool:
        """Mend the log, and move the backlog into it. True if earlier chunks may be gone."""
        was_mended = False
        if self._log:
            try:
                was_mended = self._log.repair()
                self._was_written = True
                if self._backlog.size:
                    self._log.append(self._backlog.read, self._backlog.size)
                    self._backlog = Scratch()
                self._is_writable = True
            except OSError as error:
                self._fall_behind(self._log.name, error)
        return was_mended

    def append(self, data: bytes, steps_so_far: int) -> Source | None:
        """Gives the part that now ends with `data`; None if there is no room anywhere."""
        if self._log and self._is_writable:
            try:
                self._log.append(lambda at, length: data[at : at + length], len(data))
                return self._log
            except OSError as error:
                self._fall_behind(self._log.name, error)
        if self._log:
            self._log.note_steps(steps_so_far)
        try:
            self._backlog.append(data)
        except OSError as error:
            self._fall_behind("a temporary file", error)
            return None
        return self._backlog

    def release(self) -> None:
        if self._log:
            self._log.release()

    def _fall_behind(self, where: str, error: OSError) -> None:
        self._is_writable = False
        self._warn(
            "write",
            f"cannot write to {where} ({error.strerror or error}); training goes on. The steps "
            "are kept while there is temporary space, and written as soon as they can be. Any "
            "that are lost are counted in run.dropped",
        )
